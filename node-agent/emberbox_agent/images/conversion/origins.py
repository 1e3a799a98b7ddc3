"""A table in each image that says which of its blocks came from where in which layer.

It follows the filesystem, and the first bytes of the image, which EROFS leaves unused, point to it.
"""

import os
from collections.abc import Sequence
from struct import Struct
from typing import NamedTuple

from emberbox_agent.images.conversion.erofs import BLOCK
from emberbox_agent.images.conversion.placement import Placement

_MAGIC = b"emberbox-origins"
_POINTER, _RUN = Struct("<16sII"), Struct("<32sQII")
_RUN_LIMIT = 1 << 16


class Run(NamedTuple):
    layer: bytes
    """The SHA-256 of its tar archive."""
    position: int
    """Among the whole blocks of all of that layer's files."""
    block: int
    blocks: int


def runs_of(placement: Placement, layers: Sequence[bytes]) -> list[Run]:
    runs: list[Run] = []
    for inode in placement.files:
        assert inode.content
        block = placement.places[inode].first_block
        run = Run(layers[inode.content.layer], inode.content.position, block, inode.size // BLOCK)
        last = runs[-1] if runs else None
        if last and run[:3] == (last.layer, last.position + last.blocks, last.block + last.blocks):
            runs[-1] = last._replace(blocks=last.blocks + run.blocks)
        elif run.blocks:
            runs.append(run)
    return runs[:_RUN_LIMIT]


def pack(runs: Sequence[Run], first_block: int) -> tuple[bytes, bytes]:
    """The pointer, and the table in whole blocks."""
    table = b"".join(_RUN.pack(*run) for run in runs)
    return _POINTER.pack(_MAGIC, first_block, len(runs)), table + bytes(-len(table) % BLOCK)


def read(fd: int) -> list[Run]:
    """Empty for an image that has no table. One from another node may say anything."""
    magic, block, count = _POINTER.unpack(os.pread(fd, _POINTER.size, 0).ljust(_POINTER.size, b"\0"))
    table = os.pread(fd, min(count, _RUN_LIMIT) * _RUN.size, block * BLOCK) if magic == _MAGIC else b""
    return [] if len(table) % _RUN.size else list(map(Run._make, _RUN.iter_unpack(table)))
