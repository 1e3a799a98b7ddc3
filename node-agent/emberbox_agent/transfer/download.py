"""Fills a staging directory with a remote checkpoint's files, and verifies all that it writes.

What an earlier attempt left there is hashed and kept, so a transfer that was cut goes on where it was.
"""

import hashlib
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from emberbox_agent.errors import CorruptError
from emberbox_agent.store import chunks, durable, extents
from emberbox_agent.store.blobs import Artifact, Blob
from emberbox_agent.store.checkpoint import Checkpoint, table_name
from emberbox_agent.store.chunks import CHUNK, ChunkSource, LocalFile, Table, TableFile
from emberbox_agent.transfer.remote import Remote

_WINDOW = 8192
"""How many entries of a table are in memory at once."""
_SAMPLES = 32


class Download:
    def __init__(self, remote: Remote, staged: Path, on_progress: Callable[[int], None]) -> None:
        """`on_progress` is told of each further number of bytes that are in place."""
        self._remote = remote
        self._staged = staged
        self._on_progress = on_progress

    def whole(self, name: str, artifact: Artifact) -> Path:
        """Get a file that has a single digest."""
        path, digest, remote = self._staged / name, hashlib.sha256(), self._remote
        source = remote.blob(name, artifact.sha256) if isinstance(artifact, Blob) else remote.file(name)
        with durable.opened(path, os.O_RDWR | os.O_CREAT) as fd:
            kept = min(os.fstat(fd).st_size, artifact.length) // CHUNK
            for chunk in LocalFile(fd).read(range(kept)):
                digest.update(chunk)
                self._advance(CHUNK)
            os.ftruncate(fd, kept * CHUNK)
            missing = range(kept, -(-artifact.length // CHUNK))
            for index, chunk in zip(missing, source.read(missing), strict=True):
                digest.update(content := chunk[: artifact.length - index * CHUNK])
                _write(fd, index, content)
                self._advance(len(content))
            if digest.hexdigest() == artifact.sha256:
                os.fsync(fd)
                return path
        path.unlink()
        # A power cut can leave a wrong start behind, which is no fault of the sender's.
        if kept:
            return self.whole(name, artifact)
        raise CorruptError(f"The {name} from {self._remote.name} does not match its digest.")

    def chunked(self, name: str, length: int, relatives: Iterable[Checkpoint]) -> None:
        """Get a file whose table is staged. Chunks that the closest relative has are shared with that."""
        with ExitStack() as files:
            target = files.enter_context(durable.opened(self._staged / name, os.O_RDWR | os.O_CREAT))
            table = TableFile(files.enter_context(durable.opened(self._staged / table_name(name))))
            is_resumed = bool(os.fstat(target).st_blocks)
            os.ftruncate(target, length)
            base, base_table = _open_closest(table, name, relatives, files) or (None, None)
            last = -1
            for position in range(0, len(table), _WINDOW):
                wanted = table.slice(position, _WINDOW)
                indexes = [last, *wanted, length // CHUNK]
                if indexes != sorted(set(indexes)) or len(wanted) != min(_WINDOW, len(table) - position):
                    raise CorruptError(f"The table of the {name} from {self._remote.name} is out of order.")
                last = indexes[-2]
                known = _entries_for(wanted, TableFile(base_table)) if base_table else {}
                self._fill(name, target, wanted, base, known, is_resumed)
            os.fsync(target)

    def _fill(
        self, name: str, target: int, wanted: Table, base: int | None, known: Table, is_resumed: bool
    ) -> None:
        def older(index: int) -> bytes | None:
            return os.pread(base, CHUNK, index * CHUNK) if base and index in known else None

        shared = {index for index, digest in known.items() if wanted[index] == digest}
        if base:
            extents.copy_ranges(base, target, chunks.ranges_of(shared))
            self._advance(len(shared) * CHUNK)
        missing = sorted(wanted.keys() - shared)
        if is_resumed:
            missing = self._take(missing, wanted, LocalFile(target), None)
        missing = self._take(missing, wanted, self._remote.file(name, older), target)
        # Two pages can have the same CRC, so a patched chunk gets a second chance, whole.
        if missing := self._take(missing, wanted, self._remote.file(name), target):
            where = f"in the chunk at byte {missing[0] * CHUNK}"
            raise CorruptError(f"The {name} from {self._remote.name} does not match its digest {where}.")

    def _take(self, indexes: list[int], wanted: Table, source: ChunkSource, target: int | None) -> list[int]:
        """Write the chunks that match their digests, and return the indexes of the others."""
        wrong = []
        for index, chunk in zip(indexes, source.read(indexes), strict=True):
            is_right = hashlib.sha256(chunk).digest() == wanted[index]
            if not is_right:
                wrong.append(index)
            elif target:
                _write(target, index, chunk)
            self._advance(CHUNK * is_right)
        return wrong

    def _advance(self, count: int) -> None:
        self._remote.require_open()
        self._on_progress(count)


def _write(fd: int, index: int, content: bytes) -> None:
    written = 0
    while written < len(content):
        written += os.pwrite(fd, content[written:], index * CHUNK + written)


def _entries_for(wanted: Table, table: TableFile) -> Table:
    """The table's entries for the indexes that are wanted."""
    found: Table = {}
    for first in range(min(wanted), max(wanted) + 1, _WINDOW):
        part = table.between(first, first + _WINDOW - 1)
        found |= {index: part[index] for index in part.keys() & wanted.keys()}
    return found


def _open_closest(
    table: TableFile, name: str, relatives: Iterable[Checkpoint], files: ExitStack
) -> list[int] | None:
    """The file and table of the relative that has the most of a sample. Of equals, the first."""
    samples = [table[position] for position in range(0, len(table), len(table) // _SAMPLES + 1)]

    def likeness(relative: Checkpoint) -> int:
        with suppress(OSError), durable.opened(relative.directory / table_name(name)) as fd:
            return sum(TableFile(fd).between(index, index).get(index) == digest for index, digest in samples)
        return 0

    scored = [(likeness(each), each) for each in relatives if name in each.chunked_files]
    for score, relative in sorted(scored, key=lambda each: -each[0]):
        # Nothing holds a relative, so it can be removed at any moment.
        with suppress(CorruptError, FileNotFoundError):
            if score:
                paths = map(relative.verified_path, (name, table_name(name)))
                return [files.enter_context(durable.opened(path)) for path in paths]
    return None
