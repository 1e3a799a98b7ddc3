"""Prepares a guest after a boot or restore (clock, entropy, name and resolver), and shuts it down."""

import logging
import os
import time
from contextlib import suppress

from emberbox_agent.guest import files, protocol
from emberbox_agent.guest.channel import Channel, RefusedError
from emberbox_agent.guest.protocol import Op

log = logging.getLogger(__name__)

HOSTNAME_ADDRESS = "127.0.1.1"
_MARKER = b"# emberbox"


async def renew(channel: Channel, hostname: str, timeout: float) -> None:
    """Set the clock and the hostname, and reseed the kernel so that no two copies draw the same bytes."""

    def request() -> bytes:
        return protocol.RENEW.pack(time.time_ns(), os.urandom(64)) + protocol.strings(hostname)

    await channel.call(Op.RENEW, request, timeout=timeout)


async def write_identity(channel: Channel, name: str, id: str, index: int, is_new: bool) -> bool:
    """Write the identity and host name files, and return whether that worked.

    A guest whose disk is full must still start, or nobody could free the space."""
    identity = f"name={name}\nid={id}\nindex={index}\n"
    try:
        await files.write(channel, "/run/emberbox/identity", identity.encode())
        if not is_new:
            return True
        await files.write(channel, "/etc/hostname", f"{name}\n".encode())
        hosts = await files.read_start(channel, "/etc/hosts")
        if len(hosts) < protocol.CHUNK_LIMIT:
            await files.write(channel, "/etc/hosts", hosts_naming(name, hosts))
    except RefusedError as refusal:
        log.warning("%s: cannot write its name into the guest: %s", name, refusal)
        return False
    return True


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


async def shut_down(channel: Channel, grace_seconds: float) -> None:
    await channel.call(Op.SHUTDOWN, protocol.U32.pack(int(grace_seconds * 1000)))
