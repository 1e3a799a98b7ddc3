"""The chunks of a partial image. None is written unless it matches the table."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress

from emberbox_agent.errors import CorruptError
from emberbox_agent.store import durable
from emberbox_agent.store.chunks import CHUNK, ChunkSource, LocalFile
from emberbox_agent.store.shared import DIGEST_BYTES, INDEX, SharedImage

_WANTS_AT_ONCE = 1024


class PartialImage:
    def __init__(self, shared: SharedImage) -> None:
        self._shared, self._table = shared, shared.table()
        self._present = bytearray(durable.read(shared.present))
        with ExitStack() as held:
            self._data, self._marks, self.wants, self._arrivals = (
                held.enter_context(durable.opened(path, os.O_RDWR))
                for path in (shared.data, shared.present, shared.wants, shared.arrivals)
            )
            self.close = held.pop_all().close

    @property
    def share(self) -> float:
        return self._present.count(1) / len(self._present)

    def lacking(self, indexes: Iterable[int] | None = None) -> list[int]:
        among = range(len(self._present)) if indexes is None else dict.fromkeys(indexes)
        return [index for index in among if not self._present[index]]

    def wanted(self) -> list[int]:
        """What the reader has asked for since the last call."""
        with suppress(BlockingIOError):
            return self.lacking(self._shared.indexes_in(os.read(self.wants, _WANTS_AT_ONCE * INDEX.size)))
        return []

    def fetch(self, indexes: Sequence[int], source: ChunkSource, name: str) -> None:
        """`name` says where the source is."""
        try:
            for index, chunk in zip(indexes, source.read(indexes), strict=True):
                if not self._matches(
                    index, chunk := chunk[: self._shared.image.rootfs.length - index * CHUNK]
                ):
                    raise CorruptError(
                        f"The image from {name} does not match its digest at byte {index * CHUNK}."
                    )
                if os.pwrite(self._data, chunk, index * CHUNK) != len(chunk):
                    raise OSError("a chunk of the image was written only in part")
                self._mark(index, True)
        finally:
            with suppress(BlockingIOError):
                os.write(self._arrivals, b"\1")

    def forget_damage(self) -> bool:
        """Return whether there was any. Nothing here is flushed, so a power cut can leave some."""
        marked = [index for index, is_present in enumerate(self._present) if is_present]
        chunks = zip(marked, LocalFile(self._data).read(marked), strict=True)
        damaged = [index for index, chunk in chunks if not self._matches(index, chunk)]
        for index in damaged:
            self._mark(index, False)
        return bool(damaged)

    def _matches(self, index: int, chunk: bytes) -> bool:
        return self._table.startswith(hashlib.sha256(chunk).digest(), index * DIGEST_BYTES)

    def _mark(self, index: int, is_present: bool) -> None:
        os.pwrite(self._marks, bytes([is_present]), index)
        self._present[index] = is_present
