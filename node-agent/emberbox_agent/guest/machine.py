"""What is done to a guest as a whole: before its first command after a boot or restore, and at its end."""

import logging
import os
import time
from contextlib import suppress

from emberbox_agent.guest import files, protocol
from emberbox_agent.guest.channel import Channel, RefusedError
from emberbox_agent.guest.protocol import Op

log = logging.getLogger(__name__)

HOSTNAME_ADDRESS = "127.0.1.1"
_OUR_MARK = b"# emberbox"


async def renew(channel: Channel, hostname: str, within: float) -> None:
    """Set the clock and the hostname, and reseed the kernel so that no two copies draw the same bytes."""

    def request() -> bytes:
        return protocol.RENEW.pack(time.time_ns(), os.urandom(64)) + protocol.strings(hostname)

    await channel.call(Op.RENEW, request, within=within)


async def write_name(channel: Channel, name: str, id: str, index: int, is_new: bool) -> bool:
    """Say whether it could. A guest whose disk is full must still start, or nobody could mend it."""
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
        log.warning("%s: cannot write its name: %s", name, refusal)
        return False
    return True


async def write_resolver(channel: Channel, address: str) -> None:
    """An image's own file names a resolver of the machine that built it. Edits below our mark stay."""
    with suppress(RefusedError):
        if _OUR_MARK not in await files.read_start(channel, "/etc/resolv.conf"):
            await files.write(
                channel, "/etc/resolv.conf", b"%s\nnameserver %s\n" % (_OUR_MARK, address.encode())
            )


def hosts_naming(name: str, hosts: bytes) -> bytes:
    """Replace our lines, and keep those of the image and the user."""
    ours = ["127.0.0.1 localhost", "::1 localhost ip6-localhost", f"{HOSTNAME_ADDRESS} {name}"]
    lines = [line.encode() + b" " + _OUR_MARK for line in ours]
    lines += [line for line in hosts.splitlines() if not line.endswith(_OUR_MARK)]
    return b"\n".join(lines) + b"\n"


async def shut_down(channel: Channel, grace_seconds: float) -> None:
    await channel.call(Op.SHUTDOWN, protocol.U32.pack(int(grace_seconds * 1000)))
