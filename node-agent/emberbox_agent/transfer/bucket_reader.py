"""Reads a checkpoint or an image from the bucket, in ranges of its packs."""

import hashlib
import itertools
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass

from emberbox_agent import metrics
from emberbox_agent.store import chunks
from emberbox_agent.store.checkpoint import CHUNKED_FILES, table_name
from emberbox_agent.store.chunks import CHUNK, ChunkSource, LocalFile
from emberbox_agent.transfer import protocol
from emberbox_agent.transfer.bucket_index import Area, Index, Place
from emberbox_agent.transfer.remote import Older, Remote
from emberbox_node.bucket import layout
from emberbox_node.tickets import BucketCopy

_BATCH = 64
"""The chunks that are asked for together."""
_BATCHES_AHEAD = 3
_REQUESTS_AT_ONCE = 8
_LONGEST_SCAN = 256
"""Of entries. A search of the index is quicker than a longer one."""
_TABLES = {table_name(each): each for each in CHUNKED_FILES}


class PackReader(Remote):
    name = "the bucket"

    def __init__(self, area: Area) -> None:
        super().__init__()
        self._area = area
        self._opened = ExitStack()
        self._indexes: dict[str, Index] = {}
        self._requests = ThreadPoolExecutor(_REQUESTS_AT_ONCE)

    def close(self) -> None:
        self._requests.shutdown(wait=False, cancel_futures=True)
        self._opened.close()

    def read(self, places: Iterator[Place]) -> Iterator[bytes]:
        ahead: deque[list[Future[list[tuple[int, bytes]]]]] = deque()
        while (batch := list(itertools.islice(places, _BATCH))) or ahead:
            if batch:
                ahead.append([self._requests.submit(self._fetch, run) for run in _runs(batch)])
            if not batch or len(ahead) >= _BATCHES_AHEAD:
                found = sorted(each for request in ahead.popleft() for each in request.result())
                yield from (content for _, content in found)

    def _fetch(self, run: list[Place]) -> list[tuple[int, bytes]]:
        self.require_open()
        sealer, start = self._area.sealer(layout.PACKS, run[0].pack.name), run[0].offset
        sealed = self._area.bucket.get_range(sealer.path, start, _end(run[-1]) - start)
        metrics.BUCKET_BYTES.labels("received").inc(len(sealed))
        return [
            (each.chunk, sealer.open(sealed[each.offset - start : _end(each) - start], CHUNK)) for each in run
        ]

    def _index(self, name: str) -> Index:
        if name not in self._indexes:
            self._indexes[name] = self._opened.enter_context(closing(Index(self._area, name)))
        return self._indexes[name]

    def _file(self, index: str, name: str) -> ChunkSource:
        return _File(self, self._index(index), name)


class BucketReader(PackReader):
    def __init__(self, area: Area, stored: BucketCopy) -> None:
        super().__init__(area)
        self._stored = stored

    def small_file(self, name: str) -> bytes:
        index = self._index(self._stored.index)
        length = next((each.length for each in index.header.files if each.name == name), 0)
        if not 0 < length <= protocol.SMALL_FILE_LIMIT:
            raise index.damage(f"gives {length} bytes for the {name}")
        content = b"".join(self.file(name).read(range(-(-length // CHUNK))))
        if name == protocol.RECORD and hashlib.sha256(content).hexdigest() != self._stored.record:
            raise index.damage("has another record than the one that was committed")
        return content

    def file(self, name: str, older: Older = lambda _: None) -> ChunkSource:
        index = self._stored.index
        return self._table(self._index(index), _TABLES[name]) if name in _TABLES else self._file(index, name)

    def blob(self, name: str, sha256: str) -> ChunkSource:
        if sha256 not in self._stored.blobs:
            raise self._index(self._stored.index).damage(f"was committed without its {name}")
        return self._file(self._stored.blobs[sha256], sha256)

    def _table(self, index: Index, name: str) -> ChunkSource:
        """A table is not stored, since the index has all that is in it."""
        table = self._opened.enter_context(tempfile.TemporaryFile(dir=self._area.scratch))  # noqa: SIM115
        table.writelines(chunks.ENTRY.pack(each.chunk, each.digest) for each in index.places(name))
        table.flush()
        return LocalFile(table.fileno())


@dataclass(frozen=True)
class _File:
    reader: PackReader
    index: Index
    name: str

    def read(self, indexes: Sequence[int]) -> Iterator[bytes]:
        return self.reader.read(self._places(indexes))

    def _places(self, indexes: Sequence[int]) -> Iterator[Place]:
        """The indexes must be in order."""
        places: Iterator[Place] = iter(())
        for last, chunk in itertools.pairwise(itertools.chain([-_LONGEST_SCAN], indexes)):
            if chunk - last >= _LONGEST_SCAN:
                places = self.index.places(self.name, chunk)
            place = next((each for each in places if each.chunk >= chunk), None)
            if not place or place.chunk != chunk:
                raise self.index.damage(f"lacks a chunk of the {self.name}")
            yield place


def _runs(places: Iterable[Place]) -> list[list[Place]]:
    """Group the chunks that are so close together in a pack that one request should get them."""
    runs: list[list[Place]] = []
    for place in sorted(places, key=lambda each: (each.pack.name, each.offset)):
        if runs and (last := runs[-1][-1]).pack == place.pack and 0 <= place.offset - _end(last) <= CHUNK:
            runs[-1].append(place)
        else:
            runs.append([place])
    return runs


def _end(place: Place) -> int:
    return place.offset + place.length
