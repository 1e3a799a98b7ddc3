"""A gzip file, read from start to end."""

import hashlib
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from emberbox_agent.images.conversion.errors import ConversionError

_PIECE = 256 << 10
_HEADER_LIMIT = 1 << 20
_GZIP = 16 + zlib.MAX_WBITS


class Stream:
    """`read`, `seek` and `tell` are for `tarfile`, which reads only headers through them."""

    def __init__(self, file: BinaryIO) -> None:
        self._pieces, self._piece, self._at = _inflate(file), memoryview(b""), 0
        self.last_read = b""

    def tell(self) -> int:
        return self._at

    def seek(self, at: int) -> None:
        for _ in self.take(at - self._at):
            pass
        self._at = at

    def read(self, length: int) -> bytes:
        """Zeros follow the end, since some builders leave out an archive's padding."""
        if length > _HEADER_LIMIT:
            raise ConversionError("a layer has an oversized header")
        end = self._at + length
        self.last_read = b"".join(self.take(length)).ljust(length, b"\0")
        self._at = end
        return self.last_read

    def take(self, length: int) -> Iterator[memoryview]:
        """The next bytes, or fewer at the end."""
        if length < 0:
            raise ConversionError("a layer has entries that overlap")
        while length:
            if not self._piece:
                self._piece = memoryview(next(self._pieces, b""))
            if not (taken := self._piece[:length]):
                return
            self._piece = self._piece[len(taken) :]
            self._at += len(taken)
            length -= len(taken)
            yield taken


class HashedStream(Stream):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self._hash, self._pieces = hashlib.sha256(), map(self._hashed, self._pieces)

    def digest(self) -> bytes:
        """Read to the end, and return the SHA-256 of it all."""
        for _ in self._pieces:
            pass
        return self._hash.digest()

    def _hashed(self, piece: bytes) -> bytes:
        self._hash.update(piece)
        return piece


def _inflate(file: BinaryIO) -> Iterator[bytes]:
    inflater, packed = zlib.decompressobj(_GZIP), b""
    while packed := packed or file.read(_PIECE):
        # eStargz has a gzip member for each file.
        if inflater.eof:
            inflater = zlib.decompressobj(_GZIP)
        try:
            piece = inflater.decompress(packed, _PIECE)
        except zlib.error as error:
            raise ConversionError(f"a layer is not valid gzip: {error}") from error
        packed = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        if piece:
            yield piece
    if not inflater.eof:
        raise ConversionError("a layer is cut short")
