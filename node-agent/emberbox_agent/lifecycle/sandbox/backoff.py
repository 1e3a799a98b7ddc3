"""How long a command that has ended waits for its restart."""

import time
from collections.abc import Callable

_FIRST_SECONDS, _LONGEST_SECONDS = 1, 300
_HEALTHY_SECONDS = 600
"""After a run of this length, the waits begin anew."""


class Backoff:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._wait, self._started_at = 0, clock()
        self._due_at: float | None = None

    def seconds_left(self) -> float:
        """The first call after a start begins the wait."""
        now = self._clock()
        if self._due_at is None:
            was_healthy = now - self._started_at >= _HEALTHY_SECONDS
            self._wait = (
                min(2 * self._wait, _LONGEST_SECONDS) if self._wait and not was_healthy else _FIRST_SECONDS
            )
            self._due_at = now + self._wait
        return max(self._due_at - now, 0)

    def started(self) -> None:
        self._started_at, self._due_at = self._clock(), None
