"""Reading stored files again, slowly, to find damage that left no trace in their timestamps."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from emberbox_agent.store import chunks, durable
from emberbox_agent.store.blobs import Artifact
from emberbox_agent.store.checkpoint import Checkpoint
from emberbox_agent.store.chunks import ChunkSource
from emberbox_agent.store.verified import VerifiedFiles


@dataclass(frozen=True)
class _Throttled:
    source: ChunkSource
    bytes_per_second: int

    def read(self, indexes: Sequence[int]) -> Iterator[bytes]:
        for chunk in self.source.read(indexes):
            yield chunk
            time.sleep(chunks.CHUNK / self.bytes_per_second)


class Scrubber:
    """It takes no lock, so a restore never waits for it. A wrong file is hashed again at its next use."""

    def __init__(self, verified: VerifiedFiles, bytes_per_second: int) -> None:
        self._verified = verified
        self._rate = bytes_per_second

    def checkpoint(self, checkpoint: Checkpoint) -> None:
        for name, artifact in checkpoint.whole_files.items():
            self.whole(checkpoint.directory / name, artifact)
        for name in checkpoint.chunked_files:
            self._chunked(checkpoint.directory / name, checkpoint.table(name))

    def whole(self, path: Path, artifact: Artifact) -> None:
        def is_intact(fd: int) -> bool:
            digest = hashlib.sha256()
            for chunk in self._source(fd).read(range(-(-artifact.length // chunks.CHUNK))):
                digest.update(chunk)
            return digest.hexdigest() == artifact.sha256

        self._check(path, is_intact)

    def _chunked(self, path: Path, table: chunks.Table) -> None:
        def is_intact(fd: int) -> bool:
            return chunks.first_wrong(table, self._source(fd), table.keys() | chunks.allocated(fd)) is None

        self._check(path, is_intact)

    def _source(self, fd: int) -> ChunkSource:
        return _Throttled(chunks.LocalFile(fd), self._rate)

    def _check(self, path: Path, is_intact: Callable[[int], bool]) -> None:
        try:
            with durable.opened(path) as fd:
                # The disk is what is in question, not the page cache.
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
                intact = is_intact(fd)
        except OSError:
            intact = False
        if not intact:
            self._verified.forget(path)
