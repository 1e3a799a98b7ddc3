"""Reads and writes small files inside a guest."""

import errno

from emberbox_agent.guest import protocol
from emberbox_agent.guest.channel import Channel, RefusedError, Request
from emberbox_agent.guest.protocol import Op

SIZE_LIMIT = 1_000_000
_PAST_ANY_END = 1 << 40


async def read_start(channel: Channel, path: str) -> bytes:
    """Return a file's first `CHUNK_LIMIT` bytes, which are empty if it does not exist."""
    return await _read(channel, path, 0) or b""


async def read(channel: Channel, path: str) -> bytes | None:
    """Return a whole file, or None if it does not exist. One that is past `SIZE_LIMIT` is cut soon after."""
    content = chunk = await _read(channel, path, 0)
    while content and chunk and len(chunk) == protocol.CHUNK_LIMIT and len(content) <= SIZE_LIMIT:
        content += (chunk := await _read(channel, path, len(content))) or b""
    return content


async def exists(channel: Channel, path: str) -> bool:
    return await _read(channel, path, _PAST_ANY_END) is not None


async def write(
    channel: Channel,
    path: str,
    content: bytes,
    mode: int = 0o644,
    owner: tuple[int, int] = (0, 0),
    durable: bool = False,
) -> None:
    await channel.call(*to_write(path, content, mode, owner, durable))


def to_write(
    path: str, content: bytes, mode: int = 0o644, owner: tuple[int, int] = (0, 0), durable: bool = False
) -> Request:
    return Op.WRITE_FILE, protocol.WRITE_FILE.pack(mode, *owner, durable) + protocol.strings(path) + content


def to_read(path: str, offset: int = 0) -> Request:
    return Op.READ_FILE, protocol.U64.pack(offset) + protocol.strings(path)


async def _read(channel: Channel, path: str, offset: int) -> bytes | None:
    try:
        return await channel.call(*to_read(path, offset))
    except RefusedError as refusal:
        if refusal.errno in (errno.ENOENT, errno.ENOTDIR):
            return None
        raise
