"""What peers say to each other. Each request has a ticket's token as its bearer token.

GET  /v1/files/NAME   a small file, whole
POST /v1/files/NAME   the body is a list of WANT. The answer is a zstd stream, with a MASK and pages for each

A reader that has an older version of a chunk sends the CRC of each page, and gets only the pages that differ.
The CRCs only save bytes: the reader still checks the chunk's SHA-256.
"""

import struct
import zlib
from collections.abc import Callable, Sequence

from emberbox_agent.store.chunks import CHUNK
from emberbox_agent.store.extents import PAGE

FILES = "/v1/files/"
RECORD = "record.json"
"""The file that has a leaving sandbox's record."""
SMALL_FILE_LIMIT = 24 << 20
WANT_LIMIT = 1024
"""The most chunks in one request."""

_PAGES = range(0, CHUNK, PAGE)
WANT = struct.Struct(f"<I?{len(_PAGES)}I")
"""A chunk's index, whether the reader has an older version, and that version's CRCs."""
_MASK = struct.Struct("<H")
_ALL = (1 << len(_PAGES)) - 1


def want(index: int, older: bytes | None) -> bytes:
    return WANT.pack(index, bool(older), *(_sums(older) if older else [0] * len(_PAGES)))


def answer(chunk: bytes, older_sums: Sequence[int] | None) -> bytes:
    """A file's last chunk is filled up with zeros."""
    chunk = chunk.ljust(CHUNK, b"\0")
    if not older_sums:
        return _MASK.pack(_ALL) + chunk
    changed = [n for n, (new, old) in enumerate(zip(_sums(chunk), older_sums, strict=True)) if new != old]
    pages = (chunk[n * PAGE : (n + 1) * PAGE] for n in changed)
    return b"".join([_MASK.pack(sum(1 << n for n in changed)), *pages])


def read_answer(read: Callable[[int], bytes], older: Callable[[], bytes | None]) -> bytes:
    (mask,) = _MASK.unpack(read(_MASK.size))
    if mask == _ALL:
        return read(CHUNK)
    chunk, pages = bytearray(older() or bytes(CHUNK)), read(mask.bit_count() * PAGE)
    changed = (start for n, start in enumerate(_PAGES) if mask >> n & 1)
    for number, start in enumerate(changed):
        chunk[start : start + PAGE] = pages[number * PAGE : (number + 1) * PAGE]
    return bytes(chunk)


def _sums(chunk: bytes) -> list[int]:
    view = memoryview(chunk)
    return [zlib.crc32(view[start : start + PAGE]) for start in _PAGES]
