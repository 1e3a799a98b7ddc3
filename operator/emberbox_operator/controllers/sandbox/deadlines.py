"""When a sandbox expires: pure functions of its object, its limits, its VM and the time.

A deadline is chosen or a default. Only a default has `renews_for`, and takes the gateway's renewals.
"""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from emberbox_api.deadline import (
    RENEWED_UNTIL_ANNOTATION,
    WOKEN_FOR_DEFAULT_ANNOTATION,
    Deadline,
    ExpiryAction,
    Ttl,
)
from emberbox_api.durations import LONGEST, to_moment, to_timedelta
from emberbox_api.names import EXPIRES_AT_ANNOTATION, WOKEN_AT_ANNOTATION, WOKEN_FOR_ANNOTATION
from emberbox_api.sandbox import Sandbox, State
from emberbox_operator.scheduling.limits import Limits

LONG_PAST = timedelta(minutes=5)
"""A requested deadline that is older than this when first seen was restored from somewhere."""


@dataclass(frozen=True)
class Clock:
    expires_at: datetime | None
    deadline: Deadline | None

    @property
    def expired_at(self) -> datetime | None:
        return self.deadline.expired_at if self.deadline else None


def advance(sandbox: Sandbox, limits: Limits, now: datetime, has_vm: bool | None, is_idle: bool) -> Clock:
    """`has_vm` is None while the node has not said."""
    expires_at, deadline = _take_changes(sandbox, now)
    state, expired_at, woken_for = sandbox.spec.state, deadline.expired_at, deadline.woken_for
    renews_for = _parsed(deadline.renews_for)
    # A sandbox on its way to a pause keeps its deadline, or a hook that fails would let it run for ever.
    is_at_rest = state is State.STOPPED or (state is State.PAUSED and has_vm is False)
    if not expired_at and is_at_rest:
        expires_at = woken_for = renews_for = None
    elif not expired_at:
        if not expires_at and has_vm:
            ttl = sandbox.spec.ttl or Ttl()
            given = _parsed(woken_for) or _parsed(ttl.duration)
            if not (given or ttl.idle):
                renews_for = _parsed(ttl.default_duration) or limits.default_ttl
            if duration := given or renews_for or limits.max_ttl:
                expires_at, woken_for = now + duration, None
        if expires_at:
            expires_at = _whole_second(expires_at) if expires_at > now else expires_at.astimezone(UTC)
            expires_at = min(expires_at, _whole_second(now + (limits.max_ttl or LONGEST)))
        if expires_at and expires_at <= now:
            expired_at = expires_at
        elif is_idle:
            expires_at = expired_at = now.replace(microsecond=0)
            renews_for = None
    span = f"{min(renews_for, limits.max_ttl or LONGEST).total_seconds():.0f}s" if renews_for else None
    deadline = deadline.model_copy(
        update={"expired_at": expired_at, "woken_for": woken_for, "renews_for": span}
    )
    matters = expires_at or deadline.ttl or deadline.requested or deadline.woken or deadline.renewed
    return Clock(expires_at, deadline if matters else None)


def _take_changes(sandbox: Sandbox, now: datetime) -> tuple[datetime | None, Deadline]:
    """Those of the spec and of the annotations, each of which counts once."""
    spec, annotations = sandbox.spec, sandbox.metadata.annotations
    seen = sandbox.status.deadline or Deadline(state=spec.state)
    requested = annotations.get(EXPIRES_AT_ANNOTATION) or seen.requested
    woken = annotations.get(WOKEN_AT_ANNOTATION) or seen.woken
    renewed = annotations.get(RENEWED_UNTIL_ANNOTATION) or seen.renewed
    expires_at, expired_at = sandbox.status.expires_at, seen.expired_at
    woken_for, renews_for = seen.woken_for, seen.renews_for

    if spec.ttl != seen.ttl or (spec.state is State.RUNNING and seen.state != spec.state):
        expires_at = expired_at = woken_for = renews_for = None
    elif seen.state != spec.state:
        expired_at = None
    chosen, default = annotations.get(WOKEN_FOR_ANNOTATION), annotations.get(WOKEN_FOR_DEFAULT_ANNOTATION)
    if woken != seen.woken and (expired_at or chosen or default):
        expires_at = expired_at = None
        woken_for, renews_for = chosen or default, None if chosen else default
    until = to_moment(renewed) if renewed and renewed != seen.renewed else None
    # This also undoes an expiry, since a use may have begun just before it.
    if until and renews_for and expires_at and until > max(expires_at, now):
        expires_at, expired_at = min(until, now + LONGEST), None
    asked = to_moment(requested) if requested and requested != seen.requested else None
    # A pause may be turned into an expiry. Whoever did that had not seen a ttl that came after it.
    is_overtaken = (
        seen.state == State.PAUSED and spec.ttl and spec.ttl != seen.ttl and not spec.ttl.loses_nothing
    )
    if asked and asked > now - LONG_PAST and not ((expired_at or is_overtaken) and asked <= now):
        expires_at = min(asked, now + LONGEST)
        expired_at = woken_for = renews_for = None
    return expires_at, Deadline(
        ttl=spec.ttl,
        state=spec.state,
        requested=requested,
        woken=woken,
        woken_for=woken_for,
        renewed=renewed,
        renews_for=renews_for,
        expired_at=expired_at,
    )


def action(sandbox: Sandbox) -> ExpiryAction:
    """Whoever has asked for a pause loses nothing by its being slow."""
    ttl = sandbox.spec.ttl
    return ttl.action if ttl and sandbox.spec.state is State.RUNNING else ExpiryAction.PAUSE


def deletion_time(sandbox: Sandbox, clock: Clock) -> datetime | None:
    ttl = sandbox.spec.ttl
    if not (clock.expired_at and ttl and sandbox.spec.state is State.RUNNING):
        return None
    if ttl.action is ExpiryAction.DELETE:
        return clock.expired_at
    return clock.expired_at + to_timedelta(ttl.delete_after) if ttl.delete_after else None


def _parsed(duration: str | None) -> timedelta | None:
    with suppress(ValueError):
        return to_timedelta(duration or "")
    return None


def _whole_second(moment: datetime) -> datetime:
    """Rounded up, so that nobody gets less than they asked for."""
    moment = moment.astimezone(UTC)
    return moment + timedelta(microseconds=-moment.microsecond % 1_000_000)
