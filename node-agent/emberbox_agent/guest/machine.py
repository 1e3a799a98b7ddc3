"""Prepares a guest after a boot or restore (clock, entropy, name and resolver), and shuts it down."""

import errno
import logging
import os
import time
from contextlib import suppress
from dataclasses import dataclass

from emberbox_agent.guest import files, protocol
from emberbox_agent.guest.channel import Channel, RefusedError, Request
from emberbox_agent.guest.protocol import Op

log = logging.getLogger(__name__)

HOSTNAME_ADDRESS = "127.0.1.1"
_HOSTS, _MARKER = "/etc/hosts", b"# emberbox"


@dataclass(frozen=True)
class Identity:
    id: str
    index: int
    is_new: bool
    """If so, the files that have the guest's host name are written too."""


async def renew(channel: Channel, name: str, identity: Identity | None, timeout: float) -> bool:
    """Set the clock and the hostname, and reseed the kernel so that no two copies draw the same bytes.

    Return whether the identity is written. A guest whose disk is full must start, so that it can be freed."""
    naming = []
    if identity:
        text = f"name={name}\nid={identity.id}\nindex={identity.index}\n"
        naming.append(files.to_write("/run/emberbox/identity", text.encode()))
    if identity and identity.is_new:
        naming += [files.to_write("/etc/hostname", f"{name}\n".encode()), files.to_read(_HOSTS)]

    def requests() -> list[Request]:
        return [
            (Op.RENEW, protocol.RENEW.pack(time.time_ns(), os.urandom(64)) + protocol.strings(name)),
            *naming,
        ]

    renewed, *replies = await channel.call_all(requests, timeout, is_first=True)
    if isinstance(renewed, RefusedError):
        raise renewed
    if identity and identity.is_new:
        replies[-1] = await _write_hosts(channel, name, replies[-1])
    if refusal := next((each for each in replies if isinstance(each, RefusedError)), None):
        log.warning("%s: cannot write its name into the guest: %s", name, refusal)
    return not refusal


async def _write_hosts(channel: Channel, name: str, present: bytes | RefusedError) -> bytes | RefusedError:
    if isinstance(present, RefusedError):
        if present.errno != errno.ENOENT:
            return present
        present = b""
    if len(present) >= protocol.CHUNK_LIMIT:
        return b""
    request = files.to_write(_HOSTS, hosts_naming(name, present))
    return (await channel.call_all(lambda: [request]))[0]


async def write_resolver(channel: Channel, address: str) -> None:
    """Replace the image's resolv.conf, which names its builder's resolver. A file with our marker is kept."""
    with suppress(RefusedError):
        if _MARKER not in await files.read_start(channel, "/etc/resolv.conf"):
            await files.write(
                channel, "/etc/resolv.conf", b"%s\nnameserver %s\n" % (_MARKER, address.encode())
            )


def hosts_naming(name: str, hosts: bytes) -> bytes:
    """Return /etc/hosts with our lines replaced, and those of the image and the user kept."""
    ours = ["127.0.0.1 localhost", "::1 localhost ip6-localhost", f"{HOSTNAME_ADDRESS} {name}"]
    lines = [line.encode() + b" " + _MARKER for line in ours]
    lines += [line for line in hosts.splitlines() if not line.endswith(_MARKER)]
    return b"\n".join(lines) + b"\n"


async def shut_down(channel: Channel, grace_seconds: float, because: str) -> None:
    await channel.call_last(Op.SHUTDOWN, protocol.U32.pack(int(grace_seconds * 1000)), because)
