"""The annotations that carry out a request to `sandboxes/deadline`."""

from datetime import datetime, timedelta
from typing import Annotated, Self

from pydantic import ConfigDict, Field, model_validator

from emberbox_api.deadline import annotations
from emberbox_api.deadline.annotations import Patch
from emberbox_api.durations import LONGEST, to_moment
from emberbox_api.sandbox import Phase, Sandbox, State
from emberbox_api.schema import Model

_Seconds = Annotated[float, Field(ge=0, le=LONGEST.total_seconds())]
_CLOCK_SKEW = timedelta(minutes=1)
"""How far the operator's clock may be behind the gateway's."""


class NotRunningError(Exception):
    """The sandbox has no deadline that this request could move."""


class DeadlineRequest(Model):
    """Exactly one of the first four fields. Seconds count from now, by the gateway's clock."""

    model_config = ConfigDict(extra="forbid")

    seconds: _Seconds | None = None
    """Replace the deadline. A future one wakes an expired sandbox."""
    at_least_seconds: _Seconds | None = None
    """Put off the deadline of a running sandbox, if it is sooner."""
    wake: bool = False
    """Restart the `ttl` of an expired sandbox, and boot one whose guest has powered off."""
    wake_for_seconds: Annotated[_Seconds, Field(ge=1)] | None = None
    """Restart the clock of any sandbox, with this duration. It runs from when the VM is up."""
    is_default: bool = False
    """Nobody chose `wakeForSeconds`, so use renews that deadline."""
    uid: str | None = None
    """Refuse if the sandbox of this name has another UID."""

    @model_validator(mode="after")
    def _has_one_action(self) -> Self:
        numbers = self.seconds, self.at_least_seconds, self.wake_for_seconds
        if sum(each is not None for each in numbers) + self.wake != 1:
            raise ValueError("give exactly one of seconds, atLeastSeconds, wake and wakeForSeconds")
        if self.is_default and not self.wake_for_seconds:
            raise ValueError("isDefault goes only with wakeForSeconds")
        return self


def patch_for(request: DeadlineRequest, sandbox: Sandbox, now: datetime) -> Patch:
    """Return the annotations to write. There are none if the request would change nothing."""
    if (state := sandbox.spec.state) is not State.RUNNING:
        raise NotRunningError(
            f"Sandbox {sandbox.metadata.name} is {state}, so it has no deadline. Resume it first."
        )
    if request.wake:
        is_asleep = sandbox.status.has_expired or sandbox.status.is_powered_off
        return annotations.wake(now) if is_asleep and not _pending(sandbox).woken else {}
    if request.wake_for_seconds:
        return annotations.wake(now, request.wake_for_seconds, request.is_default)
    if request.seconds is not None:
        return annotations.expire_at(now + timedelta(seconds=request.seconds))
    return _refresh(sandbox, now + timedelta(seconds=request.at_least_seconds or 0))


def expire_paused(sandbox: Sandbox, now: datetime) -> Patch:
    """Return the annotations that turn a pause into an expiry, which use can wake.

    Write them together with `state: Running`. There are none if use would not wake the sandbox, or if an
    expiry would lose its memory.
    """
    ttl = sandbox.spec.ttl
    if (
        sandbox.spec.state is State.PAUSED
        and sandbox.ingress.auto_resume
        and not (ttl and ttl.is_destructive)
    ):
        return annotations.expire_at(now - _CLOCK_SKEW)
    return {}


def expected_deadline(sandbox: Sandbox) -> datetime | None:
    """Return the deadline as it will be once the operator has applied a pending request or renewal."""
    pending, current = _pending(sandbox), sandbox.status.expires_at
    if requested := to_moment(pending.requested):
        return requested
    renewed = to_moment(pending.renewed) if sandbox.status.has_default_deadline else None
    return max(current, renewed) if current and renewed else current


def _refresh(sandbox: Sandbox, until: datetime) -> Patch:
    status = sandbox.status
    if status.has_expired or status.phase is not Phase.RUNNING:
        state = "has expired" if status.has_expired else f"is {status.phase or Phase.PENDING}"
        raise NotRunningError(
            f"Sandbox {sandbox.metadata.name} {state}, and only a running one can be refreshed."
        )
    if not (current := expected_deadline(sandbox)) or current >= until:
        return {}
    # A refresh leaves a default a default, unless a pending change is about to replace that deadline.
    pending, last = _pending(sandbox), status.deadline
    is_changing = pending.requested or pending.woken or (last and last.ttl != sandbox.spec.ttl)
    stays_default = status.has_default_deadline and not is_changing
    return annotations.renew_until(until) if stays_default else annotations.expire_at(until)


def _pending(sandbox: Sandbox) -> annotations.Pending:
    return annotations.pending(sandbox.metadata.annotations, sandbox.status.deadline)
