"""Sparse files, by the ranges that hold data."""

import ctypes
import errno
import fcntl
import io
import os
import struct
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from emberbox_agent import libc

Range = tuple[int, int]
"""Start and end, in bytes."""

PAGE = 4096

_PUNCH_AND_KEEP_SIZE = 0x3
_FICLONE = 0x40049409
_NO_REFLINKS = {errno.EOPNOTSUPP, errno.EXDEV, errno.EINVAL, errno.ENOTTY}

_FIDEDUPERANGE = 0xC0189436
_DEDUPE = struct.Struct("=QQH6xqQ16x")
_DEDUPED_AT_ONCE = 16 << 20

_FIEMAP = 0xC020660B
_FIEMAP_SYNC = 0x1
_FIEMAP_HEAD = struct.Struct("=QQIII4x")
_FIEMAP_EXTENT = struct.Struct("=QQQ16xI12x")
_FIEMAP_BATCH = 512
_EXTENT_LAST = 0x1
_EXTENT_SHARED = 0x2000


def data_ranges(fd: int, length: int) -> Iterator[Range]:
    end = 0
    while end < length:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        if start >= length:
            return
        end = min(os.lseek(fd, start, os.SEEK_HOLE), length)
        yield start, end


def copy_ranges(source: int, target: int, ranges: Iterable[Range]) -> None:
    """The kernel shares the blocks where it can, and copies them otherwise."""
    for start, end in ranges:
        while start < end:
            copied = os.copy_file_range(source, target, end - start, start, start)
            if not copied:
                raise OSError(errno.EIO, "a file became shorter while it was copied")
            start += copied


def clone(source: int, target: int) -> None:
    if not _reflink(source, target):
        length = os.fstat(source).st_size
        os.ftruncate(target, length)
        copy_ranges(source, target, data_ranges(source, length))


def deduplicate(source: int, target: int, source_at: int, target_at: int, length: int) -> None:
    """Make the target use the source's blocks, where the kernel finds that the bytes are the same."""
    # In pieces, since whoever reads the source waits for each.
    for done in range(0, length, _DEDUPED_AT_ONCE):
        request = _DEDUPE.pack(
            source_at + done, min(length - done, _DEDUPED_AT_ONCE), 1, target, target_at + done
        )
        fcntl.ioctl(source, _FIDEDUPERANGE, request)


def changed_ranges(old: int, new: int) -> list[Range]:
    """Where two files of one length may differ: wherever either has data in blocks that the other lacks."""
    length = os.fstat(new).st_size
    edges = [edge for fd in (old, new) for span in data_ranges(fd, length) for edge in _edges(span, 1)]
    edges += [edge for span in _shared_ranges(old, new) for edge in _edges(span, -2)]
    changed, depth, start = [], 0, 0
    for edge, step in sorted(edges):
        if depth > 0 and edge > start:
            changed.append((start, edge))
        depth, start = depth + step, edge
    return changed


def punch(fd: int, ranges: Iterable[Range]) -> None:
    """Turn the ranges into holes."""
    for start, end in ranges:
        offset, length = ctypes.c_int64(start), ctypes.c_int64(end - start)
        libc.call("fallocate", fd, _PUNCH_AND_KEEP_SIZE, offset, length, to="punch a hole")


def has_reflinks(directory: Path) -> bool:
    with _nameless(directory) as source, _nameless(directory) as target:
        source.write(bytes(PAGE))
        return _reflink(source.fileno(), target.fileno())


def has_exact_holes(directory: Path) -> bool:
    """In a Diff a hole means "unchanged" and zeros mean zero, so the two must stay apart by page."""
    with _nameless(directory) as file:
        fd = file.fileno()
        os.ftruncate(fd, 1024 * PAGE)
        os.pwrite(fd, b"x" * PAGE, PAGE)
        os.pwrite(fd, bytes(PAGE), 3 * PAGE)
        os.fsync(fd)
        return list(data_ranges(fd, 1024 * PAGE)) == [(PAGE, 2 * PAGE), (3 * PAGE, 4 * PAGE)]


def _nameless(directory: Path) -> io.FileIO:
    return tempfile.TemporaryFile(dir=directory, buffering=0)


def _reflink(source: int, target: int) -> bool:
    try:
        fcntl.ioctl(target, _FICLONE, source)
    except OSError as error:
        if error.errno in _NO_REFLINKS:
            return False
        raise
    return True


def _edges(span: Range, weight: int) -> list[tuple[int, int]]:
    return [(span[0], weight), (span[1], -weight)]


def _shared_ranges(one: int, other: int) -> Iterator[Range]:
    ones, others = shared_extents(one), shared_extents(other)
    while ones and others:
        (start, end, shift), (other_start, other_end, other_shift) = ones[-1], others[-1]
        if shift == other_shift and max(start, other_start) < min(end, other_end):
            yield max(start, other_start), min(end, other_end)
        (ones if start >= other_start else others).pop()


def shared_extents(fd: int) -> list[tuple[int, int, int]]:
    """Start, end and distance to the place on the device, of each plain extent that has been reflinked."""
    found, position = [], 0
    while True:
        head = _FIEMAP_HEAD.pack(position, 2**63 - position, _FIEMAP_SYNC, 0, _FIEMAP_BATCH)
        answer = bytearray(head + bytes(_FIEMAP_BATCH * _FIEMAP_EXTENT.size))
        try:
            fcntl.ioctl(fd, _FIEMAP, answer)
        except OSError as error:
            if error.errno in (errno.EOPNOTSUPP, errno.ENOTTY):
                return []
            raise
        count = _FIEMAP_HEAD.unpack_from(answer)[3]
        extents = answer[_FIEMAP_HEAD.size :][: count * _FIEMAP_EXTENT.size]
        for start, physical, length, flags in _FIEMAP_EXTENT.iter_unpack(extents):
            if flags & ~_EXTENT_LAST == _EXTENT_SHARED:
                found.append((start, start + length, physical - start))
            position = start + length
        if count < _FIEMAP_BATCH:
            return found
