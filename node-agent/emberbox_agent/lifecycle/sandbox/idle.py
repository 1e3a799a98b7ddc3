"""Whether anyone has been using a sandbox, for `ttl.idle`."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class IdleTimer:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.is_idle = False
        self.uses = 0
        self._on_change = on_change
        self._streams = 0
        self._limit: float | None = None
        self._timer: asyncio.TimerHandle | None = None

    def restart(self, limit: float | None) -> None:
        """With no limit it never becomes idle."""
        self._limit = limit
        if self._timer:
            self._timer.cancel()
        self._set(False)
        if limit and not self._streams:
            self._timer = asyncio.get_running_loop().call_later(limit, self._set, True)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._streams += 1
        self.uses += 1
        self.restart(self._limit)
        try:
            yield
        finally:
            self._streams -= 1
            self.restart(self._limit)

    def _set(self, is_idle: bool) -> None:
        if is_idle != self.is_idle:
            self.is_idle = is_idle
            self._on_change()
