"""When a sandbox's history needs a new point. The operator then asks for it, as for any Checkpoint."""

import asyncio
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from emberbox_agent.guest.channel import GuestError, GuestTimeoutError
from emberbox_agent.workload.runner import Runner

_ASK_SECONDS = 60


class PointTimer:
    def __init__(self, on_due: Callable[[], None]) -> None:
        self.wanted_at: datetime | None = None
        self._on_due = on_due
        self._activity: object = None
        """What the guest had done when the last point was asked for."""
        self._idle_at: datetime | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def check(self, seconds: float, last_point: datetime | None, runner: Runner, uses: int) -> None:
        """Ask for a point if one is due, and a stream was opened or a process has run since the last."""
        now, interval = datetime.now(UTC), timedelta(seconds=seconds)
        since = max(filter(None, (last_point, self._idle_at)), default=now - interval)
        if not self.wanted_at and now - since >= interval:
            try:
                activity: object = uses, await runner.tool_output(_ASK_SECONDS, "activity")
            except GuestTimeoutError:
                # A point of a guest that hangs would only push out a good one.
                activity = self._activity
            except GuestError:
                activity = object()
            if activity == self._activity:
                since = self._idle_at = now
            else:
                self._activity, self.wanted_at = activity, now
        if self._timer:
            self._timer.cancel()
        if not self.wanted_at:
            delay = (since + interval - now).total_seconds()
            self._timer = asyncio.get_running_loop().call_later(delay, self._on_due)

    def reset(self) -> None:
        """For when the VM has ended."""
        if self._timer:
            self._timer.cancel()
        self.wanted_at = self._activity = self._idle_at = None
