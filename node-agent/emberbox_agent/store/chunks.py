"""SHA-256 digests of a file by chunk, so that holes and unchanged chunks cost nothing to hash.

A table maps a chunk's index to its digest, and leaves out chunks that are all zero.
"""

import bisect
import hashlib
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from emberbox_agent.store.extents import Range, data_ranges

CHUNK = 64 << 10

Table = dict[int, bytes]

ENTRY = struct.Struct("<I32s")
_ZEROS = bytes(CHUNK)


class ChunkSource(Protocol):
    """Where the chunks of one file come from. A source is not trusted: its reader checks each digest."""

    def read(self, indexes: Sequence[int]) -> Iterator[bytes]:
        """Yield these chunks in order. They are asked for together, so that a remote source can batch."""


@dataclass(frozen=True)
class LocalFile:
    fd: int

    def read(self, indexes: Sequence[int]) -> Iterator[bytes]:
        return (os.pread(self.fd, CHUNK, index * CHUNK) for index in indexes)


@dataclass(frozen=True)
class TableFile:
    """A table that is read in parts, so that its size costs no memory."""

    fd: int

    def __len__(self) -> int:
        return os.fstat(self.fd).st_size // ENTRY.size

    def __getitem__(self, position: int) -> tuple[int, bytes]:
        return ENTRY.unpack(os.pread(self.fd, ENTRY.size, position * ENTRY.size))

    def slice(self, position: int, count: int) -> Table:
        return decode(os.pread(self.fd, count * ENTRY.size, position * ENTRY.size))

    def between(self, first: int, last: int) -> Table:
        """The entries from one index to another, both included."""
        start, end = (bisect.bisect_left(self, (index, b"")) for index in (first, last + 1))
        return self.slice(start, end - start)


def encode(table: Table) -> bytes:
    return b"".join(ENTRY.pack(index, table[index]) for index in sorted(table))


def decode(content: bytes) -> Table:
    return dict(ENTRY.iter_unpack(content))


def touched_by(ranges: Iterable[Range]) -> set[int]:
    return {index for start, end in ranges for index in range(start // CHUNK, -(-end // CHUNK))}


def ranges_of(indexes: Iterable[int]) -> list[Range]:
    """The bytes of these chunks, with neighbours joined."""
    ranges: list[Range] = []
    for index in sorted(indexes):
        start = ranges.pop()[0] if ranges and ranges[-1][1] == index * CHUNK else index * CHUNK
        ranges.append((start, (index + 1) * CHUNK))
    return ranges


def covered_by(ranges: Iterable[Range]) -> set[int]:
    return {index for start, end in ranges for index in range(-(-start // CHUNK), end // CHUNK)}


def rehashed(table: Table, source: ChunkSource, indexes: Iterable[int]) -> Table:
    """A copy of the table, with new digests for these chunks."""
    table = dict(table)
    for index, digest in _digests(source, indexes):
        if digest:
            table[index] = digest
        else:
            table.pop(index, None)
    return table


def first_wrong(table: Table, source: ChunkSource, indexes: Iterable[int]) -> int | None:
    """The offset of the first of these chunks that does not match the table."""
    wrong = (index for index, digest in _digests(source, indexes) if digest != table.get(index))
    return next((index * CHUNK for index in wrong), None)


def allocated(fd: int) -> set[int]:
    return touched_by(data_ranges(fd, os.fstat(fd).st_size))


def nonzero_ranges(fd: int, length: int) -> Iterator[Range]:
    for start in range(0, length, CHUNK):
        if not _ZEROS.startswith(os.pread(fd, CHUNK, start)):
            yield start, min(start + CHUNK, length)


def _digests(source: ChunkSource, indexes: Iterable[int]) -> Iterator[tuple[int, bytes | None]]:
    ordered = sorted(indexes)
    for index, chunk in zip(ordered, source.read(ordered), strict=True):
        yield index, None if _ZEROS.startswith(chunk) else hashlib.sha256(chunk).digest()
