"""An index says where in the packs each chunk of some files is. It needs no other index.

It is a row of sealed frames, each after its length. The first is the header, and the others have the entries.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import Annotated

from pydantic import Field, NonNegativeInt, ValidationError

from emberbox_api.schema import Model
from emberbox_node.bucket import layout
from emberbox_node.bucket.client import Bucket, DamageError
from emberbox_node.bucket.sealing import Sealer
from emberbox_node.tickets import RandomName

ENTRY = struct.Struct("<I32sIII")
"""A chunk's number and SHA-256, and then its pack's number, its offset in that and its sealed length."""
FRAME_LIMIT = 8 << 20
_LENGTH = struct.Struct("<I")


class File(Model):
    name: str
    length: NonNegativeInt
    entries: NonNegativeInt
    """How many it has. They follow those of the file before it, in the order of their chunks."""


class Pack(Model):
    name: RandomName
    length: NonNegativeInt


class Header(Model):
    files: Annotated[list[File], Field(max_length=64)]
    packs: list[Pack]


def frame(sealer: Sealer, content: bytes) -> bytes:
    sealed = sealer.seal(content)
    return _LENGTH.pack(len(sealed)) + sealed


def frames(sealer: Sealer, stream: Iterable[bytes]) -> Iterator[bytes]:
    """Open the frames of an index as its bytes come."""
    buffer = bytearray()
    for piece in stream:
        buffer += piece
        while len(buffer) >= _LENGTH.size and len(buffer) >= (end := _end_of_frame(sealer, buffer)):
            yield sealer.open(bytes(buffer[_LENGTH.size : end]), FRAME_LIMIT)
            del buffer[:end]
    if buffer:
        raise DamageError(sealer.path, "is truncated")


def parse_header(sealer: Sealer, content: bytes) -> Header:
    try:
        return Header.model_validate_json(content)
    except ValidationError as error:
        raise DamageError(sealer.path, "has no valid header") from error


def read_header(bucket: Bucket, key: bytes, namespace: str, name: str) -> Header:
    sealer = Sealer(key, layout.path(namespace, layout.INDEXES, name))
    end = _end_of_frame(sealer, bucket.get_range(sealer.path, 0, _LENGTH.size))
    sealed = bucket.get_range(sealer.path, _LENGTH.size, end - _LENGTH.size)
    return parse_header(sealer, sealer.open(sealed, FRAME_LIMIT))


def _end_of_frame(sealer: Sealer, start: bytearray | memoryview) -> int:
    (length,) = _LENGTH.unpack_from(start)
    if not 0 < length <= FRAME_LIMIT:
        raise DamageError(sealer.path, f"is damaged: it has a frame of {length} bytes")
    return _LENGTH.size + int(length)
