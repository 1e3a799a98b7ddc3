"""Writes a filesystem whose placement is known."""

import os
from collections.abc import Iterable
from io import FileIO
from itertools import groupby
from pathlib import Path

from emberbox_agent.images.conversion import erofs, origins
from emberbox_agent.images.conversion.erofs import BLOCK
from emberbox_agent.images.conversion.errors import ConversionError
from emberbox_agent.images.conversion.inode import Inode
from emberbox_agent.images.conversion.placement import Place, Placement
from emberbox_agent.images.conversion.stream import Stream
from emberbox_agent.store import extents

_FREED_AT_ONCE = 16 << 20


class _Consumed(FileIO):
    """A file that gives back its room as it is read."""

    _freed = 0

    def read(self, size: int | None = -1, /) -> bytes:
        if self.tell() >= self._freed + _FREED_AT_ONCE:
            extents.punch(self.fileno(), [(self._freed, self._freed + _FREED_AT_ONCE)])
            self._freed += _FREED_AT_ONCE
        return super().read(size)


def write_metadata(fd: int, placement: Placement) -> None:
    os.ftruncate(fd, placement.blocks * BLOCK)
    root = next(iter(placement.places.values()))
    _write(fd, erofs.superblock(root.inode_at, len(placement.places), placement.blocks), erofs.SUPERBLOCK_AT)
    for number, (inode, place) in enumerate(placement.places.items(), 1):
        packed = erofs.pack_inode(inode, number, place.size, place.first_block, bool(place.tail_at))
        _write(fd, packed, place.inode_at)
        _write_content(fd, place, 0, placement.own_content(inode))


def write_origins(fd: int, placement: Placement, layers: list[bytes]) -> None:
    pointer, table = origins.pack(origins.runs_of(placement, layers), placement.blocks)
    _write(fd, pointer, 0)
    _write(fd, table, placement.blocks * BLOCK)


def write_files(fd: int, placement: Placement, layers: list[Path]) -> None:
    """This uses up the layers."""
    grouped = groupby(placement.files, lambda each: each.content and each.content.layer)
    files = {layer: list(group) for layer, group in grouped}
    for layer, path in enumerate(layers):
        # An image can have one layer twice.
        is_last_use = path not in layers[layer + 1 :]
        with (_Consumed if is_last_use else FileIO)(path, "r+") as file:
            _copy(fd, placement, files.get(layer, ()), Stream(file))
        if is_last_use:
            path.unlink()


def _copy(fd: int, placement: Placement, files: Iterable[Inode], stream: Stream) -> None:
    for inode in files:
        assert inode.content
        stream.seek(inode.content.offset)
        for at, length in [(0, inode.size)] if inode.content.ranges is None else inode.content.ranges:
            end = at + length
            for piece in stream.take(length):
                _write_content(fd, placement.places[inode], at, piece)
                at += len(piece)
            if at < end:
                raise ConversionError("a layer is cut short")


def _write_content(fd: int, place: Place, at: int, data: bytes | memoryview) -> None:
    in_blocks = place.blocks * BLOCK
    split = max(in_blocks - at, 0)
    _write(fd, data[:split], place.first_block * BLOCK + at)
    _write(fd, data[split:], place.tail_at + max(at - in_blocks, 0))


def _write(fd: int, data: bytes | memoryview, at: int) -> None:
    while data:
        written = os.pwrite(fd, data, at)
        data, at = data[written:], at + written
