"""Whether a sandbox may run: pure functions of its deadline and its node's maintenance."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from emberbox_api.deadline import annotations, expiry
from emberbox_api.deadline.expiry import Clock
from emberbox_api.names import MAINTENANCE_ANNOTATION, Maintenance
from emberbox_api.sandbox import Hold, Phase, Sandbox, State
from emberbox_api.status import Reason
from emberbox_api.ttl import ExpiryAction
from emberbox_node.wire import ObservedSandbox
from emberbox_operator.controllers.common.objects import revision_of
from emberbox_operator.scheduling.limits import Limits

_OVERDUE_RETRY = timedelta(seconds=5)


@dataclass(frozen=True)
class RunPolicy:
    clock: Clock
    hold: Hold | None = None
    message: str = ""
    """What the sandbox's owner is told, if the hold makes a difference."""
    disk_capped_at: str | None = None

    def changes_request(self, sandbox: Sandbox) -> bool:
        """Whether the agent must be told something other than what the status says."""
        return (self.hold, self.disk_capped_at) != (sandbox.status.hold, sandbox.status.disk_capped_at)


def decide(
    sandbox: Sandbox,
    observed: ObservedSandbox | None,
    limits: Limits,
    maintenance: Maintenance | None,
    now: datetime,
) -> RunPolicy:
    """Advance the sandbox's deadline, and hold it if it has expired or its node is in maintenance."""
    current = is_current(sandbox, observed)
    has_vm = observed.has_vm if observed and (observed.has_vm or current) else None
    if sandbox.status.parked:
        has_vm = False
    clock = expiry.advance(sandbox, limits, now, has_vm, is_idle=bool(observed and current and observed.idle))
    if sandbox.spec.state is State.STOPPED:
        return RunPolicy(clock)
    if _stays_off(sandbox, observed):
        message = "Its guest has powered off. `kubectl sandbox resume` boots it."
        return RunPolicy(clock, Hold(reason=Reason.POWERED_OFF, state=State.STOPPED), message)
    action = expiry.action(sandbox)
    if clock.expired_at and action is not ExpiryAction.DELETE and maintenance is not Maintenance.STOP:
        # To stop a paused sandbox would take a start, which maintenance rules out.
        stops = action is ExpiryAction.STOP and not maintenance
        hold = Hold(reason=Reason.EXPIRED, state=State.STOPPED if stops else State.PAUSED)
        message = f"It expired at {clock.expired_at:%Y-%m-%dT%H:%M:%SZ}. `kubectl sandbox resume` wakes it."
        if deletion := expiry.deletion_time(sandbox, clock):
            message += f" Otherwise it is deleted at {deletion:%Y-%m-%dT%H:%M:%SZ}."
        return RunPolicy(clock, hold, message)
    if maintenance:
        stops = maintenance is Maintenance.STOP
        hold = Hold(reason=Reason.NODE_MAINTENANCE, state=State.STOPPED if stops else State.PAUSED)
        message = f"Its node has the annotation {MAINTENANCE_ANNOTATION}. It goes on when that is removed."
        return RunPolicy(clock, hold, message + " Its disk is kept, and its memory is not." * stops)
    return RunPolicy(clock)


def _stays_off(sandbox: Sandbox, observed: ObservedSandbox | None) -> bool:
    status = sandbox.status
    if observed and observed.powered_off_at not in (None, status.powered_off_at):
        return True
    return (
        status.is_powered_off and not annotations.pending(sandbox.metadata.annotations, status.deadline).woken
    )


def requeue_at(sandbox: Sandbox, clock: Clock, now: datetime) -> datetime | None:
    """When the sandbox expires or, once it has, when it is to be deleted."""
    due = expiry.deletion_time(sandbox, clock) if clock.expired_at else clock.expires_at
    # A deletion that is overdue may be waiting for the node.
    return now + _OVERDUE_RETRY if due and due <= now else due


def is_due_for_deletion(sandbox: Sandbox, limits: Limits, now: datetime) -> bool:
    """Never before the status shows the expiry, so that there is always an Event for it."""
    if not (sandbox.status.deadline and sandbox.status.deadline.expired_at):
        return False
    due = expiry.deletion_time(sandbox, expiry.advance(sandbox, limits, now, None, False))
    return due is not None and due <= now


def is_current(sandbox: Sandbox, observed: ObservedSandbox | None) -> bool:
    """Whether the agent's report is about the latest desired state."""
    return observed is not None and observed.revision == revision_of(sandbox)


def wants_vm(sandbox: Sandbox, observed: ObservedSandbox | None) -> bool:
    """Whether it needs a VM to reach its spec. One that runs only to be stopped does not count."""
    if sandbox.spec.state is not State.PAUSED:
        return sandbox.spec.state is State.RUNNING
    if observed:
        return observed.phase is not Phase.PAUSED or observed.held_back
    return not sandbox.status.checkpoint
