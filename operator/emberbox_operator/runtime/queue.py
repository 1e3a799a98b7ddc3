"""One queue of keys, which every kind of event feeds.

A key is in the queue once, and is never worked on twice at a time. One that is added while it is being
worked on runs again afterwards. One whose work fails comes back after a delay that doubles.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable
from datetime import UTC, datetime
from typing import Generic, TypeVar

log = logging.getLogger(__name__)

_LONGEST_SLEEP = 600
"""Timers do not follow the wall clock, which may be set, or go on while the machine sleeps."""

K = TypeVar("K", bound=Hashable)


class RetryError(Exception):
    """An expected failure, which needs no traceback."""


class WorkQueue(Generic[K]):
    def __init__(self, first_delay: float = 0.05, longest_delay: float = 30) -> None:
        self._first_delay = first_delay
        self._longest_delay = longest_delay
        self._ready: asyncio.Queue[K] = asyncio.Queue()
        self._wanted: set[K] = set()
        self._working: set[K] = set()
        self._retries: dict[K, tuple[float, asyncio.TimerHandle]] = {}
        self._reminders: dict[K, asyncio.TimerHandle] = {}

    def depth(self) -> int:
        return self._ready.qsize()

    def add(self, key: K) -> None:
        if key not in self._wanted:
            self._wanted.add(key)
            if key not in self._working:
                self._ready.put_nowait(key)

    def add_at(self, key: K, moment: datetime | None) -> None:
        """In place of any earlier such request. The key may come sooner, and must then ask again."""
        if timer := self._reminders.pop(key, None):
            timer.cancel()
        if moment:
            delay = min((moment - datetime.now(UTC)).total_seconds(), _LONGEST_SLEEP)
            self._reminders[key] = asyncio.get_running_loop().call_later(delay, self.add, key)

    async def run(self, work: Callable[[K], Awaitable[None]], workers: int) -> None:
        await asyncio.gather(*(self._serve(work) for _ in range(workers)))

    async def _serve(self, work: Callable[[K], Awaitable[None]]) -> None:
        while True:
            key = await self._ready.get()
            self._wanted.remove(key)
            self._working.add(key)
            delay, timer = self._retries.pop(key, (0, None))
            if timer:
                timer.cancel()
            try:
                await work(key)
            except Exception as error:
                delay = min(2 * delay or self._first_delay, self._longest_delay)
                traceback = None if isinstance(error, RetryError) else error
                log.warning("%s: %s; again in %g s", key, error, delay, exc_info=traceback)
                self._retries[key] = delay, asyncio.get_running_loop().call_later(delay, self.add, key)
            self._working.remove(key)
            if key in self._wanted:
                self._ready.put_nowait(key)
