"""The work queue of keys, which watch events, agents' reports and timers all feed.

A key is in the queue once, and is never worked on twice at a time. One that is added while it is being
worked on runs again afterwards. One whose work fails comes back after a delay that doubles.

Keys that probably need no work, such as all of them when an operator takes over, wait in a backlog.
"""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from datetime import UTC, datetime
from typing import Generic, TypeVar

from emberbox_operator.runtime.errors import RetryError

log = logging.getLogger(__name__)

_LONGEST_SLEEP = 600
"""Timers do not follow the wall clock, which may be set, or go on while the machine sleeps."""
_FED_AT_ONCE, _FEED_SECONDS = 4, 0.02
"""How the backlog advances while other work waits."""

K = TypeVar("K", bound=Hashable)


class WorkQueue(Generic[K]):
    def __init__(self, first_delay: float = 0.05, longest_delay: float = 30) -> None:
        self._first_delay = first_delay
        self._longest_delay = longest_delay
        self._ready: asyncio.Queue[K] = asyncio.Queue()
        self._backlog: OrderedDict[K, None] = OrderedDict()
        self._has_backlog = asyncio.Event()
        self._dirty: set[K] = set()
        self._processing: set[K] = set()
        self._retries: dict[K, tuple[float, asyncio.TimerHandle]] = {}
        self._timers: dict[K, asyncio.TimerHandle] = {}
        self._reminders: dict[K, asyncio.TimerHandle] = {}

    def depth(self) -> int:
        return self._ready.qsize() + len(self._backlog)

    def add(self, key: K) -> None:
        if key not in self._dirty:
            self._dirty.add(key)
            if key not in self._processing:
                self._ready.put_nowait(key)

    def add_to_backlog(self, key: K) -> None:
        self._backlog[key] = None
        self._has_backlog.set()

    def add_at(self, key: K, moment: datetime | None) -> None:
        """Set the key's one timer, or cancel it. It may fire early, and the work must then set it again."""
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if moment:
            delay = min((moment - datetime.now(UTC)).total_seconds(), _LONGEST_SLEEP)
            self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)

    def add_within(self, key: K, seconds: float) -> None:
        """Work on the key again by then. This is apart from its timer, and cannot be cancelled."""
        loop = asyncio.get_running_loop()
        if earlier := self._reminders.get(key):
            if earlier.when() <= loop.time() + seconds:
                return
            earlier.cancel()
        self._reminders[key] = loop.call_later(seconds, self._remind, key)

    def _remind(self, key: K) -> None:
        del self._reminders[key]
        self.add(key)

    async def run(self, work: Callable[[K], Awaitable[None]], workers: int) -> None:
        await asyncio.gather(self._feed(), *(self._serve(work) for _ in range(workers)))

    async def _feed(self) -> None:
        """A few at a time, since a reconcile that never waits holds up the whole loop."""
        while await self._has_backlog.wait():
            for _ in range(min(_FED_AT_ONCE, len(self._backlog))):
                self.add(self._backlog.popitem(last=False)[0])
            if not self._backlog:
                self._has_backlog.clear()
            await asyncio.sleep(_FEED_SECONDS if self._ready.qsize() > _FED_AT_ONCE else 0)

    async def _serve(self, work: Callable[[K], Awaitable[None]]) -> None:
        while True:
            key = await self._ready.get()
            self._dirty.remove(key)
            self._backlog.pop(key, None)
            self._processing.add(key)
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
            self._processing.remove(key)
            if key in self._dirty:
                self._ready.put_nowait(key)
