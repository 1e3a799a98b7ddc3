"""How use renews a deadline: any default one, and with `autoResume` a chosen one too.

The deadline ends up one duration after the last use. However busy the sandbox is, that takes about three
writes in each duration.
"""

from datetime import datetime, timedelta

from emberbox_api.deadline import DEFAULT_SECONDS, LONGEST_CHECK_SECONDS, RENEWALS_PER_DURATION, annotations
from emberbox_api.deadline.requests import expected_deadline
from emberbox_api.durations import to_timedelta
from emberbox_api.sandbox import Phase, Sandbox, State

_LONGEST_CHECK = timedelta(seconds=LONGEST_CHECK_SECONDS)
_SECOND = timedelta(seconds=1)


class Usage:
    """The uses of one sandbox through one gateway.

    At each `check_at`, until `is_settled`, the caller reads the sandbox, writes `patch` and calls `checked`.
    """

    def __init__(self, sandbox: Sandbox, now: datetime) -> None:
        self.check_at = min(_due_at(sandbox, now), _next_check(sandbox, now))
        self._sandbox = sandbox
        self._users = 0
        self._ended_at = now
        self._ended_on_default = False
        self._is_checked = False

    def begin(self, sandbox: Sandbox, now: datetime) -> None:
        """Count a new use. It may bring `check_at` forward, if someone has shortened the deadline."""
        self._users += 1
        self._sandbox, self._is_checked = sandbox, False
        self.check_at = min(self.check_at, _next_check(sandbox, now))

    def end(self, now: datetime) -> None:
        self._users -= 1
        self._ended_at, self._ended_on_default = now, self._sandbox.status.has_default_deadline

    def patch(self, sandbox: Sandbox, now: datetime) -> annotations.Patch:
        """Return the annotations to write on this version of the sandbox, if any are due."""
        if not (earned := self._earned(sandbox, now)) or _due_at(sandbox, now) > now:
            return {}
        is_default = sandbox.status.has_default_deadline
        return annotations.renew_until(earned) if is_default else annotations.expire_at(earned)

    def checked(self, sandbox: Sandbox, now: datetime) -> None:
        self._sandbox, self._is_checked = sandbox, True
        self.check_at = _next_check(sandbox, now)

    def is_settled(self, now: datetime) -> bool:
        return self._is_checked and not self.needs_renewal(now)

    def needs_renewal(self, now: datetime) -> bool:
        """Whether it may, as far as the last version seen of the sandbox shows."""
        return bool(self._users or self._earned(self._sandbox, now))

    def _earned(self, sandbox: Sandbox, now: datetime) -> datetime | None:
        """Return the deadline that the uses have earned, if it is later than the sandbox's."""
        status, duration, current = sandbox.status, _duration(sandbox), expected_deadline(sandbox)
        if not (duration and current):
            return None
        if not status.has_default_deadline:
            # A new chosen deadline would wake the sandbox, or undo a `timeout` that came after the use.
            came_after_use = self._ended_on_default and not self._users
            if status.has_expired or status.phase is not Phase.RUNNING or came_after_use:
                return None
        earned = (now if self._users else self._ended_at) + duration
        return earned if earned > max(current, now) else None


def _duration(sandbox: Sandbox) -> timedelta | None:
    """Return how far ahead use keeps the deadline, or None if use does not renew it."""
    ttl, last = sandbox.spec.ttl, sandbox.status.deadline
    if sandbox.spec.state is not State.RUNNING or not sandbox.status.expires_at:
        return None
    durations = [last.renews_for] if last and last.renews_for else []
    if sandbox.wakes_on_use:
        durations.append((ttl and ttl.duration) or f"{DEFAULT_SECONDS}s")
    return max(map(to_timedelta, durations), default=None)


def _due_at(sandbox: Sandbox, now: datetime) -> datetime:
    """Return when a renewal is due: at once if chosen, and for a default when a third of it has passed."""
    duration, current = _duration(sandbox), expected_deadline(sandbox)
    if not (duration and current):
        return now + _LONGEST_CHECK
    return (
        current - duration + duration / RENEWALS_PER_DURATION if sandbox.status.has_default_deadline else now
    )


def _next_check(sandbox: Sandbox, now: datetime) -> datetime:
    duration, expires_at = _duration(sandbox), sandbox.status.expires_at
    if not (duration and expires_at):
        return now + _LONGEST_CHECK
    # The namespace's max-ttl can keep the deadline nearer than the duration.
    check_at = now + max(min(duration, expires_at - now), _SECOND) / RENEWALS_PER_DURATION
    if sandbox.status.has_default_deadline:
        check_at = min(check_at, now + _LONGEST_CHECK)
    return due_at if now < (due_at := _due_at(sandbox, now)) < check_at else check_at
