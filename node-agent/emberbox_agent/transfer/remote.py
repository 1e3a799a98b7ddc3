"""What transfers have in common. They block, so their users run them through `in_thread`."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

from emberbox_agent.errors import AgentError
from emberbox_agent.store.chunks import ChunkSource
from emberbox_api.status import Reason

T = TypeVar("T")

Older = Callable[[int], bytes | None]
"""Gives this node's older version of a chunk, if it has one."""


class Transfer:
    def __init__(self) -> None:
        self._cancelled = threading.Event()

    async def in_thread(self, work: Callable[[], T]) -> T:
        """If this is cancelled, it returns only when `work` has stopped touching files."""
        working = asyncio.ensure_future(asyncio.to_thread(work))
        try:
            return await asyncio.shield(working)
        except asyncio.CancelledError:
            self.cancel()
            await asyncio.gather(working, return_exceptions=True)
            raise

    def cancel(self) -> None:
        self._cancelled.set()

    def require_open(self) -> None:
        if self._cancelled.is_set():
            raise AgentError(Reason.TRANSFER_FAILED, "The transfer was cancelled.")


class Remote(Transfer, ABC):
    """A checkpoint's files, on a peer or in the bucket. Its reader verifies all that it gives."""

    name: str
    """Where they are, in words that follow "from"."""

    @abstractmethod
    def small_file(self, name: str) -> bytes: ...

    @abstractmethod
    def file(self, name: str, older: Older = lambda _: None) -> ChunkSource: ...

    def blob(self, name: str, sha256: str) -> ChunkSource:
        return self.file(name)

    @abstractmethod
    def close(self) -> None: ...
