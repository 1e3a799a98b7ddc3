"""The local cluster's certificate authorities."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from emberbox_node import certificates
from emberbox_node.certificates import Credential

LOOPBACK = "127.0.0.1"

_LIFETIME = timedelta(days=3650)


def write_secret(path: Path, content: bytes) -> None:
    path.touch(mode=0o600)
    path.write_bytes(content)


class Authority:
    """A certificate authority in a directory. It is created on first use."""

    def __init__(self, directory: Path) -> None:
        self.certificate = directory / "ca.crt"
        self._directory = directory
        if not self.certificate.exists():
            directory.mkdir(parents=True, exist_ok=True)
            _save(
                certificates.authority(f"emberbox {directory.name} CA", datetime.now(UTC), _LIFETIME),
                self.certificate,
            )
        self._own = Credential.read(self.certificate.read_bytes(), (directory / "ca.key").read_bytes())

    def client(self, name: str, group: str | None = None) -> Path:
        return self._identity(name, lambda now: certificates.client(self._own, name, now, _LIFETIME, group))

    def server(self, name: str, hosts: Sequence[str], is_client_too: bool = False) -> Path:
        return self._identity(
            name, lambda now: certificates.server(self._own, name, now, _LIFETIME, hosts, is_client_too)
        )

    def _identity(self, name: str, issue: Callable[[datetime], Credential]) -> Path:
        """Return a directory with `tls.crt`, `tls.key` and `ca.crt`."""
        identity = self._directory / name
        if not (identity / "tls.crt").exists():
            identity.mkdir(exist_ok=True)
            (identity / "ca.crt").write_bytes(self._own.text)
            _save(issue(datetime.now(UTC)), identity / "tls.crt")
        return identity


def _save(credential: Credential, path: Path) -> None:
    """Write the key and then the certificate, whose presence means that both are complete."""
    write_secret(path.with_suffix(".key"), certificates.key_text(credential.key))
    staged = path.with_suffix(".new")
    staged.write_bytes(credential.text)
    staged.rename(path)
