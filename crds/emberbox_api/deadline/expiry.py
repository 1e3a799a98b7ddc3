"""When a sandbox expires, and what happens then. The operator calls `advance` on each reconcile."""

from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Protocol

from emberbox_api.deadline import annotations
from emberbox_api.durations import LONGEST, to_moment, to_timedelta
from emberbox_api.sandbox import Sandbox, SandboxSpec, State
from emberbox_api.ttl import Deadline, ExpiryAction, Ttl

_STALE_AFTER = timedelta(minutes=5)
"""A requested deadline that is older than this when first seen comes from a backup or from Git."""


class TtlLimits(Protocol):
    """What an administrator has set for the namespace."""

    @property
    def default_ttl(self) -> timedelta | None: ...
    @property
    def max_ttl(self) -> timedelta | None: ...


@dataclass(frozen=True)
class Clock:
    """The two fields of a Sandbox's status that hold its deadline."""

    expires_at: datetime | None
    deadline: Deadline | None

    @property
    def expired_at(self) -> datetime | None:
        return self.deadline.expired_at if self.deadline else None


@dataclass(frozen=True)
class _Timer:
    """What the steps of `advance` pass on, named as in the status. An empty one has not started."""

    expires_at: datetime | None = None
    expired_at: datetime | None = None
    woken_for: str | None = None
    renews_for: timedelta | None = None


def advance(sandbox: Sandbox, limits: TtlLimits, now: datetime, has_vm: bool | None, is_idle: bool) -> Clock:
    """Apply what has changed since the status was written. `has_vm` is None until the node has reported."""
    spec, longest = sandbox.spec, limits.max_ttl or LONGEST
    last = sandbox.status.deadline or Deadline(state=spec.state)
    new = annotations.pending(sandbox.metadata.annotations, last)

    timer = _Timer(sandbox.status.expires_at, last.expired_at, last.woken_for, _parse(last.renews_for))
    timer = _apply_spec(timer, spec, last)
    if new.woken:
        timer = _apply_wake(timer, *annotations.wake_duration(sandbox.metadata.annotations))
    if until := to_moment(new.renewed):
        timer = _apply_renewal(timer, until, now)
    if requested := to_moment(new.requested):
        timer = _apply_request(timer, requested, now, _paused_ttl_turned_destructive(spec, last))

    # A sandbox that is still pausing keeps its deadline. Otherwise a failing hook would let it run for ever.
    is_at_rest = spec.state is State.STOPPED or (spec.state is State.PAUSED and has_vm is False)
    if not timer.expired_at:
        if has_vm and not timer.expires_at:
            timer = _start(timer, spec.ttl or Ttl(), limits, now)
        timer = _Timer() if is_at_rest else _tick(timer, longest, now, is_idle)

    deadline = Deadline(
        ttl=spec.ttl,
        state=spec.state,
        requested=new.requested or last.requested,
        woken=new.woken or last.woken,
        woken_for=timer.woken_for,
        renewed=new.renewed or last.renewed,
        renews_for=f"{min(timer.renews_for, longest).total_seconds():.0f}s" if timer.renews_for else None,
        expired_at=timer.expired_at,
    )
    is_needed = timer.expires_at or deadline.ttl or deadline.requested or deadline.woken or deadline.renewed
    return Clock(timer.expires_at, deadline if is_needed else None)


def action(sandbox: Sandbox) -> ExpiryAction:
    """Return what an expiry does. One that overtakes a slow pause only pauses, whatever `ttl` says."""
    ttl = sandbox.spec.ttl
    return ttl.action if ttl and sandbox.spec.state is State.RUNNING else ExpiryAction.PAUSE


def deletion_time(sandbox: Sandbox, clock: Clock) -> datetime | None:
    ttl = sandbox.spec.ttl
    if not (clock.expired_at and ttl and sandbox.spec.state is State.RUNNING):
        return None
    if ttl.action is ExpiryAction.DELETE:
        return clock.expired_at
    return clock.expired_at + to_timedelta(ttl.delete_after) if ttl.delete_after else None


def restart(sandbox: Sandbox) -> Clock:
    """Drop the deadline and any pending request for one. After a restore of etcd, both are out of date."""
    if not (last := sandbox.status.deadline):
        return Clock(sandbox.status.expires_at, None)
    requested = annotations.pending(sandbox.metadata.annotations, None).requested
    return Clock(None, last.model_copy(update={"expired_at": None, "requested": requested}))


def _apply_spec(timer: _Timer, spec: SandboxSpec, last: Deadline) -> _Timer:
    """A new `ttl` or a resume restarts the clock. A pause or a stop takes the place of an expiry."""
    if spec.ttl != last.ttl or (spec.state is State.RUNNING and last.state != spec.state):
        return _Timer()
    return timer if last.state == spec.state else replace(timer, expired_at=None)


def _apply_wake(timer: _Timer, duration: str | None, is_default: bool) -> _Timer:
    if not (timer.expired_at or duration):
        return timer
    return _Timer(woken_for=duration, renews_for=_parse(duration) if is_default else None)


def _apply_renewal(timer: _Timer, until: datetime, now: datetime) -> _Timer:
    if not (timer.renews_for and timer.expires_at and until > max(timer.expires_at, now)):
        return timer
    # This also undoes an expiry, because the use may have begun just before it.
    return replace(timer, expires_at=min(until, now + LONGEST), expired_at=None)


def _apply_request(timer: _Timer, requested: datetime, now: datetime, must_not_expire: bool) -> _Timer:
    if requested <= now - _STALE_AFTER or (requested <= now and (timer.expired_at or must_not_expire)):
        return timer
    return _Timer(expires_at=min(requested, now + LONGEST))


def _paused_ttl_turned_destructive(spec: SandboxSpec, last: Deadline) -> bool:
    """E2B's pause ends in an expiry. It must not set off a Stop or Delete that was added in the meantime."""
    return bool(last.state == State.PAUSED and spec.ttl != last.ttl and spec.ttl and spec.ttl.is_destructive)


def _start(timer: _Timer, ttl: Ttl, limits: TtlLimits, now: datetime) -> _Timer:
    duration, renews_for = _parse(timer.woken_for) or _parse(ttl.duration), timer.renews_for
    if not (duration or ttl.idle):
        renews_for = _parse(ttl.default_duration) or limits.default_ttl
    if duration := duration or renews_for or limits.max_ttl:
        return _Timer(expires_at=now + duration, renews_for=renews_for)
    return replace(timer, renews_for=None)


def _tick(timer: _Timer, longest: timedelta, now: datetime, is_idle: bool) -> _Timer:
    """Cap the deadline, and expire the sandbox if it is due or idle."""
    if expires_at := timer.expires_at:
        if expires_at <= now:
            return replace(timer, expires_at=(past := expires_at.astimezone(UTC)), expired_at=past)
        timer = replace(timer, expires_at=_round_up(min(expires_at, now + longest)))
    if is_idle:
        second = now.replace(microsecond=0)
        return replace(timer, expires_at=second, expired_at=second, renews_for=None)
    return timer


def _parse(duration: str | None) -> timedelta | None:
    with suppress(ValueError):
        return to_timedelta(duration or "")
    return None


def _round_up(moment: datetime) -> datetime:
    """To a whole second, so that nobody gets less than they asked for."""
    moment = moment.astimezone(UTC)
    return moment + timedelta(microseconds=-moment.microsecond % 1_000_000)
