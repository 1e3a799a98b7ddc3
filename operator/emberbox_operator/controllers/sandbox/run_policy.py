"""The terms on which a sandbox may run: its deadline, its node's maintenance, and its namespace's caps."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from emberbox_api.deadline import expiry
from emberbox_api.deadline.expiry import Clock
from emberbox_api.machine import EffectiveResources
from emberbox_api.names import MAINTENANCE_ANNOTATION, Maintenance
from emberbox_api.sandbox import Hold, Phase, Sandbox, State
from emberbox_api.sizes import from_mib
from emberbox_api.status import Reason
from emberbox_api.ttl import ExpiryAction
from emberbox_node.wire import ObservedSandbox
from emberbox_operator.agents.registry import Fleet
from emberbox_operator.objects import key_of, largest_size, revision_of
from emberbox_operator.runtime.cache import View, namespace_key, node_key
from emberbox_operator.runtime.index import Key
from emberbox_operator.scheduling.disk_quota import DiskCaps
from emberbox_operator.scheduling.limits import Limits
from emberbox_operator.scheduling.quota import Caps

_OVERDUE_LOOK = timedelta(seconds=5)


@dataclass(frozen=True)
class Terms:
    clock: Clock
    hold: Hold | None = None
    why: str = ""
    """What the sandbox's owner is told, if the hold makes a difference."""
    disk_capped_at: str | None = None

    def differ_from_status(self, sandbox: Sandbox) -> bool:
        """In what the node is told."""
        return (self.hold, self.disk_capped_at) != (sandbox.status.hold, sandbox.status.disk_capped_at)


class Warden:
    def __init__(
        self, view: View, fleet: Fleet, limits: Limits, remind: Callable[[Key, datetime | None], None]
    ) -> None:
        self._caps = Caps(view)
        self._disks = DiskCaps(view)
        self._view = view
        self._fleet = fleet
        self._limits = limits
        self._remind = remind

    def limits(self, sandbox: Sandbox) -> Limits:
        namespace = namespace_key(sandbox.metadata.namespace)
        self._view.depend(key_of(sandbox), on=namespace)
        return self._limits.within(self._view.get(namespace))

    def is_due_for_deletion(self, sandbox: Sandbox) -> bool:
        """Only once its status, and so an Event, has told of the expiry."""
        if not (sandbox.status.deadline and sandbox.status.deadline.expired_at):
            return False
        clock = expiry.advance(sandbox, self.limits(sandbox), now := datetime.now(UTC), None, False)
        return (expiry.deletion_time(sandbox, clock) or datetime.max.replace(tzinfo=UTC)) <= now

    def why_over_cap(self, sandbox: Sandbox) -> str | None:
        """For one that has no node yet."""
        limits = self.limits(sandbox)
        if not limits.has_caps or sandbox.spec.state is State.STOPPED:
            return None
        return self._caps.why_not(sandbox, largest_size(sandbox, None), limits)

    def why_no_disk(self, sandbox: Sandbox, resources: EffectiveResources | None) -> str | None:
        """For one that is about to get a node. If there is room, it is charged."""
        cap, mib = self.limits(sandbox).max_disk, largest_size(sandbox, resources).disk_mib
        if cap is None or self._disks.charge(sandbox, mib, cap) >= mib:
            return None
        if mib > cap:
            return f"Its disk is {from_mib(mib)}, and this namespace's max-disk is {from_mib(cap)} in all."
        return (
            f"It needs {from_mib(mib)} of the {from_mib(cap)} of disk that this namespace may have, and less"
            " is free. It starts when other sandboxes are deleted."
        )

    def release(self, namespace: str, uid: str) -> None:
        self._caps.release(namespace, uid)
        self._disks.release(namespace, uid)

    def review(
        self,
        sandbox: Sandbox,
        node: str | None,
        observed: ObservedSandbox | None,
        resources: EffectiveResources | None,
    ) -> Terms:
        """It also charges the sandbox to its namespace, and has it reconciled when its time is up."""
        limits = self.limits(sandbox)
        terms = self._terms_of_running(sandbox, limits, node, observed, resources)
        if limits.max_disk is None:
            self._disks.stop_counting(sandbox.metadata.namespace)
        elif not node:
            self._disks.release(sandbox.metadata.namespace, sandbox.metadata.uid)
        else:
            wanted = largest_size(sandbox, resources).disk_mib
            if 0 < (charged := self._disks.charge(sandbox, wanted, limits.max_disk)) < wanted:
                return replace(terms, disk_capped_at=from_mib(charged))
        return terms

    def _terms_of_running(
        self,
        sandbox: Sandbox,
        limits: Limits,
        node: str | None,
        observed: ObservedSandbox | None,
        resources: EffectiveResources | None,
    ) -> Terms:
        is_current = observed is not None and observed.revision == revision_of(sandbox)
        has_vm = observed.has_vm if observed and (observed.has_vm or is_current) else None
        is_idle = bool(observed and is_current and observed.idle)
        clock = expiry.advance(sandbox, limits, now := datetime.now(UTC), has_vm, is_idle)
        due = expiry.deletion_time(sandbox, clock) if clock.expired_at else clock.expires_at
        # A deletion that is overdue may be waiting for the node.
        self._remind(key_of(sandbox), now + _OVERDUE_LOOK if due and due <= now else due)

        if node:
            self._view.depend(key_of(sandbox), on=node_key(node))
        terms = _terms_of_rest(sandbox, clock, self._fleet.maintenance(node) if node else None)
        if not limits.has_caps:
            self._caps.stop_counting(sandbox.metadata.namespace)
            return terms
        if node and not terms.hold and _wants_vm(sandbox, observed):
            size = largest_size(sandbox, resources)
            if not (why := self._caps.why_not(sandbox, size, limits)):
                self._caps.charge(sandbox, size)
                return terms
            terms = Terms(clock, Hold(reason=Reason.QUOTA_EXCEEDED), why)
        if observed and observed.has_vm and observed.size:
            self._caps.lower(sandbox, observed.size)
        elif not node or (is_current and terms.hold == sandbox.status.hold):
            self._caps.release(sandbox.metadata.namespace, sandbox.metadata.uid)
        return terms


def _terms_of_rest(sandbox: Sandbox, clock: Clock, maintenance: Maintenance | None) -> Terms:
    if sandbox.spec.state is State.STOPPED:
        return Terms(clock)
    action = expiry.action(sandbox)
    if clock.expired_at and action is not ExpiryAction.DELETE and maintenance is not Maintenance.STOP:
        # To stop one that is paused would take a start, which maintenance rules out.
        stops = action is ExpiryAction.STOP and not maintenance
        hold = Hold(reason=Reason.EXPIRED, state=State.STOPPED if stops else State.PAUSED)
        why = f"It expired at {_written(clock.expired_at)}. `kubectl sandbox resume` wakes it."
        if deletion := expiry.deletion_time(sandbox, clock):
            why += f" Otherwise it is deleted at {_written(deletion)}."
        return Terms(clock, hold, why)
    if maintenance:
        stops = maintenance is Maintenance.STOP
        hold = Hold(reason=Reason.NODE_MAINTENANCE, state=State.STOPPED if stops else State.PAUSED)
        why = f"Its node has the annotation {MAINTENANCE_ANNOTATION}. It goes on when that is removed."
        return Terms(clock, hold, why + " Its disk is kept, and its memory is not." * stops)
    return Terms(clock)


def _wants_vm(sandbox: Sandbox, observed: ObservedSandbox | None) -> bool:
    """One that runs only to be shut down is not kept waiting."""
    if sandbox.spec.state is not State.PAUSED:
        return sandbox.spec.state is State.RUNNING
    if observed:
        return observed.phase is not Phase.PAUSED or observed.held_back
    return not sandbox.status.checkpoint


def _written(moment: datetime) -> str:
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ")
