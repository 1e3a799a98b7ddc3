"""The format of a transfer: a file or a tree as one stream. `node-agent/guest/tools` is the other end.

An entry is a `_HEADER` (kind, mode, length of the name, time of modification in seconds) and then its name.
A file or symlink goes on with its content or target, in pieces that each begin with their length, and ends
with an empty piece. A directory goes on with its entries, and ends with one of the kind END.

In an upload, the name of the first entry is what to call it if the destination is a directory. If it is
empty, the destination must not be one, and the file gets the guest's present time. In a download it is empty.
"""

import os
import stat
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from struct import Struct
from typing import NamedTuple

from emberbox.errors import TransferError

PIECE_LIMIT = 128 << 10
DEPTH_LIMIT = 128
_NAME_LIMIT = 255
_TARGET_LIMIT = 4095
_HEADER = Struct("<BHHq")
_LENGTH = Struct("<I")
_TIME_LIMIT = 1 << 33
# Without setuid and setgid, so that a file from a guest grants no rights on this machine.
_SAFE_MODE = 0o1777

Count = Callable[[int], None]
"""Called with the size of each piece of content."""


class Kind(IntEnum):
    FILE = 1
    DIRECTORY = 2
    SYMLINK = 3
    END = 4


class Entry(NamedTuple):
    kind: int
    name: bytes
    mode: int = 0
    modified: int = 0

    def pack(self) -> bytes:
        return _HEADER.pack(self.kind, self.mode, len(self.name), self.modified) + self.name


def pack_piece(piece: bytes) -> bytes:
    return _LENGTH.pack(len(piece)) + piece


def pack_pieces(pieces: Iterable[bytes], count: Count) -> Iterator[bytes]:
    for piece in pieces:
        yield pack_piece(piece)
        count(len(piece))
    yield pack_piece(b"")


def pack(
    path: bytes, name: bytes, count: Count, warn: Callable[[str], None], depth: int = 0
) -> Iterator[bytes]:
    """Yield the stream for a file or a tree. Only a symlink at the top is followed."""
    info = os.stat(path, follow_symlinks=not depth)
    mode, modified = stat.S_IMODE(info.st_mode), int(info.st_mtime)
    if stat.S_ISLNK(info.st_mode):
        yield Entry(Kind.SYMLINK, name, mode, modified).pack()
        yield from pack_pieces([os.readlink(path)], lambda _: None)
    elif stat.S_ISDIR(info.st_mode):
        if depth >= DEPTH_LIMIT:
            raise TransferError(f"{os.fsdecode(path)} is more than {DEPTH_LIMIT} directories deep")
        yield Entry(Kind.DIRECTORY, name, mode, modified).pack()
        for child in os.listdir(path):
            yield from pack(os.path.join(path, child), child, count, warn, depth + 1)
        yield Entry(Kind.END, b"").pack()
    elif stat.S_ISREG(info.st_mode) or not depth:
        with open(path, "rb", buffering=0) as file:
            yield Entry(Kind.FILE, name, mode, modified).pack()
            yield from pack_pieces(iter(lambda: file.read(PIECE_LIMIT), b""), count)
    else:
        warn(f"{os.fsdecode(path)}: left out: not a file, a directory or a symlink")


class Unpacker:
    """Reads a hostile guest's stream. Each name is one path component, created in a directory of ours."""

    def __init__(self, read: Callable[[int], Awaitable[bytes]], count: Count = lambda _: None) -> None:
        self._read = read
        self._count = count

    async def top(self) -> Entry:
        entry = await self._entry()
        _require(entry.kind in (Kind.FILE, Kind.DIRECTORY))
        return entry

    async def piece(self) -> bytes:
        (length,) = _LENGTH.unpack(await self._read(_LENGTH.size))
        _require(length <= PIECE_LIMIT)
        return await self._read(length)

    async def unpack(self, entry: Entry, parent: int, name: bytes, depth: int = 0) -> None:
        if entry.kind == Kind.SYMLINK:
            target = await self.piece()
            _require(0 < len(target) <= _TARGET_LIMIT and b"\0" not in target and not await self.piece())
            os.symlink(target, name, dir_fd=parent)
        elif entry.kind == Kind.FILE:
            with _finishing(
                entry, os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
            ) as fd:
                while piece := await self.piece():
                    self._count(len(piece))
                    while piece:
                        piece = piece[os.write(fd, piece) :]
        else:
            _require(entry.kind == Kind.DIRECTORY and depth <= DEPTH_LIMIT)
            os.mkdir(name, 0o700, dir_fd=parent)
            with _finishing(entry, os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=parent)) as fd:
                while (child := await self._entry()).kind != Kind.END:
                    _require(child.name not in (b"", b".", b"..") and not {*b"/\0"} & {*child.name})
                    await self.unpack(child, fd, child.name, depth + 1)

    async def _entry(self) -> Entry:
        kind, mode, length, modified = _HEADER.unpack(await self._read(_HEADER.size))
        _require(length <= _NAME_LIMIT)
        return Entry(kind, await self._read(length), mode, modified)


@contextmanager
def _finishing(entry: Entry, fd: int) -> Iterator[int]:
    """Close the file after the block. If the block succeeds, set its mode and time first."""
    try:
        yield fd
        os.fchmod(fd, entry.mode & _SAFE_MODE)
        os.utime(fd, (min(max(entry.modified, 0), _TIME_LIMIT),) * 2)
    finally:
        os.close(fd)


def _require(is_well_formed: bool) -> None:
    if not is_well_formed:
        raise TransferError("the guest sent a malformed tree of files")
