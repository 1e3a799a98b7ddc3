"""Mutual TLS between the control plane and the agents.

An identity is a directory with `tls.crt`, `tls.key` and `ca.crt`, as a mounted Secret has them. An
agent's certificate is valid only for serving, so one node cannot command another.
"""

import logging
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

log = logging.getLogger(__name__)

ANY_AGENT = "agent.emberbox.internal"
"""The name in a certificate that all agents share."""


def agent_hostname(node: str) -> str:
    return f"{node}.{ANY_AGENT}"


class Renewing(ssl.SSLContext):
    """A TLS context that reloads its files when they change, so a rotation needs no restart."""

    def __new__(cls, *_: object, **__: object) -> Self:
        return super().__new__(cls, ssl.PROTOCOL_TLS_CLIENT)

    def __init__(self, directory: Path, load: Callable[[], ssl.SSLContext], peer: str | None = None) -> None:
        """`peer` is the name to verify in the server's certificate, in place of the one that was dialled."""
        self._directory, self._load, self._peer = directory, load, peer
        self._versions, self._current = self._file_versions(), load()

    def wrap_bio(self, *buffers: Any, **options: Any) -> ssl.SSLObject:
        try:
            if (versions := self._file_versions()) != self._versions:
                self._versions, self._current = versions, self._load()
        except OSError as error:
            log.warning("keeping the earlier certificate, since %s is unusable: %s", self._directory, error)
        if self._peer:
            options["server_hostname"] = self._peer
        return self._current.wrap_bio(*buffers, **options)

    def _file_versions(self) -> list[tuple[int, int]]:
        files = (self._directory / name for name in ("tls.crt", "tls.key", "ca.crt"))
        return [(stat.st_ino, stat.st_mtime_ns) for stat in map(Path.stat, filter(Path.exists, files))]


def client_context(identity: Path) -> ssl.SSLContext:
    return _context(ssl.Purpose.SERVER_AUTH, identity)


def renewing_client_context(identity: Path, agents_share_certificate: bool) -> ssl.SSLContext:
    return Renewing(
        identity, lambda: client_context(identity), ANY_AGENT if agents_share_certificate else None
    )


def server_context(identity: Path) -> ssl.SSLContext:
    return Renewing(identity, lambda: _context(ssl.Purpose.CLIENT_AUTH, identity))


def peer_server_context(identity: Path) -> ssl.SSLContext:
    """Asks for no certificate, since agents have none for that. A peer shows a ticket instead."""

    def load() -> ssl.SSLContext:
        context = _context(ssl.Purpose.CLIENT_AUTH, identity)
        context.verify_mode = ssl.CERT_NONE
        return context

    return Renewing(identity, load)


def common_name(peer_certificate: dict[str, Any] | None) -> str | None:
    subject = (peer_certificate or {}).get("subject", ())
    return next((value for part in subject for key, value in part if key == "commonName"), None)


def _context(purpose: ssl.Purpose, identity: Path) -> ssl.SSLContext:
    context = ssl.create_default_context(purpose, cafile=identity / "ca.crt")
    context.load_cert_chain(identity / "tls.crt", identity / "tls.key")
    context.verify_mode = ssl.CERT_REQUIRED
    # An administrator's own authority may be an intermediate.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    return context
