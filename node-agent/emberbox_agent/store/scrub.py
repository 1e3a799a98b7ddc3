"""Reading stored files again, slowly, to find rot that left no trace in their times."""

import hashlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from emberbox_agent.store import chunks, durable
from emberbox_agent.store.blobs import Artifact
from emberbox_agent.store.checkpoints import Checkpoint
from emberbox_agent.store.verified import VerifiedFiles


class Scrubber:
    """It takes no lock, so a restore never waits for it. A wrong file is hashed again at its next use."""

    def __init__(self, verified: VerifiedFiles, bytes_per_second: int) -> None:
        self._verified = verified
        self._seconds_per_chunk = chunks.CHUNK / bytes_per_second

    def checkpoint(self, checkpoint: Checkpoint) -> None:
        for name, artifact in checkpoint.whole_files.items():
            self.whole(checkpoint.directory / name, artifact)
        for name in checkpoint.chunked_files:
            self._chunked(checkpoint.directory / name, checkpoint.table(name))

    def whole(self, path: Path, artifact: Artifact) -> None:
        def is_sound(fd: int) -> bool:
            digest = hashlib.sha256()
            for index in self._paced(range(-(-artifact.length // chunks.CHUNK))):
                digest.update(os.pread(fd, chunks.CHUNK, index * chunks.CHUNK))
            return digest.hexdigest() == artifact.sha256

        self._check(path, is_sound)

    def _chunked(self, path: Path, table: chunks.Table) -> None:
        def is_sound(fd: int) -> bool:
            indexes = self._paced(sorted(table.keys() | chunks.allocated(fd)))
            return all(chunks.digest(fd, index) == table.get(index) for index in indexes)

        self._check(path, is_sound)

    def _check(self, path: Path, is_sound: Callable[[int], bool]) -> None:
        try:
            with durable.opened(path) as fd:
                # The disk is what is in question, not the page cache.
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
                sound = is_sound(fd)
        except OSError:
            sound = False
        if not sound:
            self._verified.forget(path)

    def _paced(self, indexes: Iterable[int]) -> Iterator[int]:
        for index in indexes:
            yield index
            time.sleep(self._seconds_per_chunk)
