"""An index from the bucket. Its entries are kept in a file, so that its size costs no memory."""

import bisect
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from emberbox_agent import metrics
from emberbox_node.bucket import index, layout
from emberbox_node.bucket.client import Bucket, DamageError
from emberbox_node.bucket.index import ENTRY, Pack
from emberbox_node.bucket.sealing import Sealer

PACK_LIMIT = 8 << 20

_ENTRY_LIMIT = 1 << 26
_WINDOW = 4096


@dataclass(frozen=True)
class Area:
    """One namespace's packs and indexes."""

    bucket: Bucket
    namespace: str
    key: bytes
    scratch: Path

    def path(self, kind: str, name: str) -> str:
        return layout.path(self.namespace, kind, name)

    def sealer(self, kind: str, name: str) -> Sealer:
        return Sealer(self.key, self.path(kind, name))


class Place(NamedTuple):
    chunk: int
    digest: bytes
    pack: Pack
    offset: int
    length: int


class Index:
    def __init__(self, area: Area, name: str) -> None:
        self._sealer = area.sealer(layout.INDEXES, name)
        self._file = tempfile.TemporaryFile(dir=area.scratch)  # noqa: SIM115
        self._positions: dict[str, range] = {}
        try:
            self._download(area.bucket)
        except BaseException:
            self.close()
            raise

    def places(self, name: str, first: int = 0) -> Iterator[Place]:
        """Yield where the file's chunks are, in order, from this chunk on."""
        positions, fd = self._positions.get(name, range(0)), self._file.fileno()
        skipped = bisect.bisect_left(
            positions, first, key=lambda each: ENTRY.unpack(os.pread(fd, ENTRY.size, each * ENTRY.size))[0]
        )
        for start in positions[skipped::_WINDOW]:
            entries = os.pread(fd, min(_WINDOW, positions.stop - start) * ENTRY.size, start * ENTRY.size)
            for chunk, digest, pack, offset, length in ENTRY.iter_unpack(entries):
                if pack >= len(self.header.packs) or not offset < offset + length <= PACK_LIMIT:
                    raise self.damage("names a place that cannot be")
                yield Place(chunk, digest, self.header.packs[pack], offset, length)

    def damage(self, how: str) -> DamageError:
        return DamageError(self._sealer.path, how)

    def close(self) -> None:
        self._file.close()

    def _download(self, bucket: Bucket) -> None:
        frames = index.frames(self._sealer, map(_counted, bucket.stream(self._sealer.path)))
        self.header, count = index.parse_header(self._sealer, next(frames, b"")), 0
        for file in self.header.files:
            self._positions[file.name] = range(count, count := count + file.entries)
        for entries in frames:
            if self._file.tell() + len(entries) > min(count, _ENTRY_LIMIT) * ENTRY.size:
                raise self.damage("has too many entries")
            self._file.write(entries)
        if self._file.tell() != count * ENTRY.size:
            raise self.damage("is truncated")
        self._file.flush()


def _counted(piece: bytes) -> bytes:
    metrics.BUCKET_BYTES.labels("received").inc(len(piece))
    return piece
