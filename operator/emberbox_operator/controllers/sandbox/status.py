"""Derives a Sandbox's status and Events from what a reconcile has seen. All of it is pure."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from emberbox_api.deadline import expiry
from emberbox_api.history import RewindStep
from emberbox_api.network import ENTRY_LIMIT
from emberbox_api.sandbox import Hold, Lineage, Phase, Sandbox, SandboxStatus, State
from emberbox_api.sizes import from_mib, to_mib
from emberbox_api.status import ConditionType, Reason
from emberbox_node.wire import ObservedSandbox, Problem, sandbox_id
from emberbox_operator.controllers.common import conditions, inheritance, parking, source
from emberbox_operator.controllers.common.conditions import ConditionStatus, ConditionUpdate
from emberbox_operator.controllers.common.objects import is_rewinding, starts_from_point
from emberbox_operator.controllers.common.observation import Observation
from emberbox_operator.controllers.sandbox import rewind_plan
from emberbox_operator.controllers.sandbox.run_policy import RunPolicy, is_current
from emberbox_operator.runtime.events import Event
from emberbox_operator.scheduling.sizes import requested_size

Seen = Observation[ObservedSandbox]

_TOO_MANY_RULES = Problem(
    reason=Reason.NETWORK_INVALID,
    message=f"Its network is closed, since with its source's rules a list has more than {ENTRY_LIMIT}"
    " entries. Shorten its own denyOut.",
    stalled=True,
)
_READY_HOLDS = (Reason.EXPIRED, Reason.POWERED_OFF)
_IN_A_HANDOVER = (Phase.PAUSING, Phase.PAUSED, Phase.STOPPING, Phase.STOPPED)
_PHASE_BY_REASON: dict[str, Phase] = {
    Reason.NODE_UNREACHABLE: Phase.UNKNOWN,
    Reason.RECORD_UNREADABLE: Phase.UNKNOWN,
    Reason.VM_LOST: Phase.FAILED,
    Reason.NODE_LOST: Phase.FAILED,
}


def next_status(sandbox: Sandbox, seen: Seen, policy: RunPolicy | None, now: datetime) -> SandboxStatus:
    """With no policy, the deadline and the hold stay as they are."""
    observed, phase = seen.observed, _phase(sandbox, seen)
    fields: dict[str, Any] = {
        "phase": phase,
        "id": sandbox_id(sandbox.metadata.uid),
        "source": str(sandbox.spec.source),
        "node_name": seen.node,
        "resources": seen.resources(sandbox),
        "lineage": _lineage(sandbox, seen),
    }
    if observed and observed.size:
        fields |= {
            "image_digest": observed.image_digest,
            "restarts": observed.restarts,
            "checkpoint": observed.checkpoint,
            "exit_code": observed.exit_code,
            "command_restarts": observed.command_restarts or None,
            "network": observed.network or sandbox.status.network,
        }
    if policy:
        fields |= _policy_fields(sandbox, policy, now)
        fields["powered_off_at"] = (observed and observed.powered_off_at) or sandbox.status.powered_off_at
    updates = [*_readiness(sandbox, seen, policy, phase), _running(observed, phase)]
    if observed.has_command if observed else sandbox.status.condition(ConditionType.COMPLETED):
        updates.append(_completed(observed, sandbox.status))
    updates += [seen.moving] if seen.moving else []
    bucket_fields, durable = seen.bucket_fields(sandbox)
    fields, updates = fields | bucket_fields, updates + durable
    return sandbox.status.model_copy(update=fields | conditions.status_fields(sandbox, updates, now))


def must_precede_dispatch(sandbox: Sandbox, seen: Seen, policy: RunPolicy | None, has_quota: bool) -> bool:
    """Whether the status has to be written before the agent is sent the desired state.

    That state takes its hold and inherited rules from the status. And a new operator charges a sandbox for a
    spec only if the status has seen that spec, and takes one that is Durable not to have run since.
    """
    is_unseen = sandbox.status.observed_generation != sandbox.metadata.generation
    return (
        (policy is not None and policy.changes_request(sandbox))
        or _lineage(sandbox, seen) != sandbox.status.lineage
        or (has_quota and is_unseen)
        or _is_in_bucket(sandbox, seen)
    )


def _is_in_bucket(sandbox: Sandbox, seen: Seen) -> bool:
    """Whether the status says so, and the agent could start the sandbox."""
    says_so = sandbox.status.parked or sandbox.status.holds(ConditionType.DURABLE)
    return bool(says_so and seen.observed and seen.observed.has_content)


def can_be_deferred(before: SandboxStatus, after: SandboxStatus) -> bool:
    """Whether a change halfway through a creation can wait for the write at its end."""
    urgent = ("conditions", "node_name", "expires_at", "deadline", "hold_changes", "lineage", "history")
    return before.phase is Phase.CREATING and all(getattr(before, f) == getattr(after, f) for f in urgent)


def events(before: Sandbox, after: Sandbox) -> Iterator[Event]:
    if (after.status.restarts or 0) > (before.status.restarts or 0):
        message = "Its memory was lost. Booting from its disk, as onMemoryLoss allows."
        yield Event("Warning", "MemoryLost", message)
    if after.status.went_back_to and after.status.went_back_to != before.status.went_back_to:
        yield Event("Warning", "WentBack", _went_back(after))
    if (rewind := after.status.rewind) and is_rewinding(before) and rewind.step is RewindStep.DONE:
        yield Event("Normal", "Rewound", f"It went back to {rewind.target}.")
    if after.status.parked and not before.status.parked:
        yield Event("Normal", "Parked", parking.PARKED)
    if after.status.exit_code and after.status.exit_code != before.status.exit_code:
        yield Event("Warning", "CommandFailed", f"The command exited with {after.status.exit_code}.")
    was, now = (each.status.deadline and each.status.deadline.expired_at for each in (before, after))
    if now and not was:
        yield Event("Normal", Reason.EXPIRED, f"Its time is up. The action is {expiry.action(after)}.")


def _phase(sandbox: Sandbox, seen: Seen) -> Phase:
    observed, problem = seen.observed, seen.problem
    if sandbox.metadata.deletion_timestamp:
        return Phase.TERMINATING
    if problem and problem.reason in _PHASE_BY_REASON:
        return _PHASE_BY_REASON[problem.reason]
    if sandbox.status.parked and not (observed and observed.has_content):
        at_rest = Phase.PAUSED if sandbox.status.checkpoint else Phase.STOPPED
        return Phase.RESUMING if seen.node and _is_meant_to_run(sandbox) else at_rest
    if not observed:
        return Phase.PENDING if problem else Phase.CREATING
    if sandbox.status.is_between_nodes and _is_meant_to_run(sandbox) and observed.phase in _IN_A_HANDOVER:
        return Phase.RESUMING
    lacks_secrets = problem and observed.needs and observed.phase is Phase.CREATING
    return Phase.PENDING if lacks_secrets else observed.phase


def _is_meant_to_run(sandbox: Sandbox) -> bool:
    return sandbox.spec.state is State.RUNNING and not sandbox.status.hold


def _lineage(sandbox: Sandbox, seen: Seen) -> Lineage | None:
    if starts_from_point(sandbox):
        return sandbox.status.lineage
    if seen.parent:
        return inheritance.lineage_from(seen.parent)
    key = source.key_of(sandbox)
    return inheritance.repaired_lineage(sandbox, key, seen.observed) if key else sandbox.status.lineage


def _policy_fields(sandbox: Sandbox, policy: RunPolicy, now: datetime) -> dict[str, Any]:
    status, ttl, expires_at = sandbox.status, sandbox.spec.ttl, policy.clock.expires_at
    fields: dict[str, Any] = {
        "expires_at": expires_at,
        "deadline": policy.clock.deadline,
        "hold": policy.hold,
        "disk_capped_at": policy.disk_capped_at,
        "stopped_for_maintenance_at": _stopped_for_maintenance_at(sandbox, policy.hold, now),
    }
    if ttl and ttl.is_destructive and status.expires_at and expires_at and expires_at > status.expires_at:
        fields["extensions"] = (status.extensions or 0) + 1
    if policy.changes_request(sandbox):
        fields["hold_changes"] = (status.hold_changes or 0) + 1
    return fields


def _stopped_for_maintenance_at(sandbox: Sandbox, hold: Hold | None, now: datetime) -> datetime | None:
    status = sandbox.status
    begins = hold != status.hold and hold == Hold(reason=Reason.NODE_MAINTENANCE, state=State.STOPPED)
    if begins and status.image_digest and status.phase not in (Phase.STOPPED, Phase.FAILED):
        return now.replace(microsecond=0)
    return None if sandbox.spec.state is State.STOPPED else status.stopped_for_maintenance_at


def _readiness(sandbox: Sandbox, seen: Seen, policy: RunPolicy | None, phase: Phase) -> list[ConditionUpdate]:
    if seen.problem:
        return conditions.not_ready(seen.problem)
    if policy and (problem := rewind_plan.problem_of(sandbox)):
        at_node = seen.observed.problem if seen.observed and is_rewinding(sandbox) else None
        return conditions.not_ready(at_node if at_node and starts_from_point(sandbox) else problem)
    if sandbox.status.parked and policy and not seen.node:
        hold = policy.hold if policy.hold and policy.hold.reason in _READY_HOLDS else None
        reason = hold.reason if hold and sandbox.spec.state.value != phase else None
        sentences = [policy.message if reason else "", parking.PARKED, _went_back(sandbox)]
        return conditions.ready(reason or phase, " ".join(filter(None, sentences)))
    if not (observed := seen.observed):
        return conditions.reconciling(phase)
    if (move := sandbox.status.move) and move.is_between_nodes:
        return conditions.reconciling(Reason.MOVING, f"It is moving from {move.from_node} to {move.to_node}.")
    if policy and (policy.changes_request(sandbox) or not is_current(sandbox, observed)):
        return conditions.reconciling("Updating")
    if not policy or not observed.settled:
        return conditions.not_ready(observed.problem or Problem(reason=phase, message=observed.progress))
    if phase is Phase.RUNNING and inheritance.has_too_many_rules(inheritance.own_egress(sandbox)):
        return conditions.not_ready(_TOO_MANY_RULES)
    if observed.held_back and not policy.hold:
        return conditions.reconciling("Updating")
    notices = f"{_notices(sandbox, observed)} {seen.notice}".strip()
    # A hold matters only if the sandbox would be somewhere else without it.
    if not policy.hold or not (observed.held_back or policy.hold.state is State.STOPPED):
        if observed.is_being_captured:
            return conditions.ready(Reason.CAPTURING, f"It is being captured for a copy. {notices}".strip())
        return conditions.ready(phase, notices)
    if policy.hold.reason in _READY_HOLDS:
        return conditions.ready(policy.hold.reason, f"{policy.message} {notices}".strip())
    return conditions.reconciling(policy.hold.reason, policy.message)


def _notices(sandbox: Sandbox, observed: ObservedSandbox) -> str:
    """What the owner of a Ready sandbox should still be told."""
    requested, size, notices = requested_size(sandbox), observed.size, []
    at_boot = requested.at_boot(size, from_image=bool(sandbox.spec.source.image))
    if size and (capped_at := sandbox.status.disk_capped_at):
        at_boot = at_boot.model_copy(update={"disk_mib": to_mib(capped_at)})
        notices.append(f"The disk cannot grow past {capped_at} until this namespace's max-disk has room.")
    deferred = ["resources"] if size and at_boot != size else []
    if fields := ", ".join(f"spec.{name}" for name in (*deferred, *observed.deferred)):
        notices.append(f"Waiting for the next cold boot: {fields}. Set spec.state to Stopped, then Running.")
    if size and requested.disk_mib and requested.disk_mib < size.disk_mib:
        disk = from_mib(size.disk_mib)
        notices.append(f"The disk stays at its source's {disk}, since a disk can only grow.")
    if moment := sandbox.status.stopped_for_maintenance_at:
        notices.append(f"Its memory was given up for node maintenance at {moment:%Y-%m-%dT%H:%M:%SZ}.")
    if observed.restarts:
        notices.append(f"Cold boots after losing its memory, as onMemoryLoss allows: {observed.restarts}.")
    return " ".join(filter(None, [*notices, _went_back(sandbox)]))


def _went_back(sandbox: Sandbox) -> str:
    if not (moment := sandbox.status.went_back_to):
        return ""
    return (
        f"It was recovered as it was at {moment:%Y-%m-%dT%H:%M:%SZ}. Whatever it had done after that is lost."
    )


def _running(observed: ObservedSandbox | None, phase: Phase) -> ConditionUpdate:
    if phase is Phase.RUNNING and observed:
        if observed.frozen:
            message = "It is frozen until it can be paused."
            return ConditionUpdate(ConditionType.RUNNING, "False", Reason.EXPIRED, message)
        if observed.problem and observed.problem.reason in (Reason.GUEST_UNRESPONSIVE, Reason.STORE_FULL):
            return ConditionUpdate(ConditionType.RUNNING, "False", observed.problem.reason)
    by_phase: dict[Phase, ConditionStatus] = {Phase.RUNNING: "True", Phase.UNKNOWN: "Unknown"}
    return ConditionUpdate(ConditionType.RUNNING, by_phase.get(phase, "False"), phase)


def _completed(observed: ObservedSandbox | None, status: SandboxStatus) -> ConditionUpdate:
    if (exit_code := (observed or status).exit_code) is None:
        return ConditionUpdate(ConditionType.COMPLETED, "False", "NotEnded")
    if observed and observed.awaits_restart:
        return ConditionUpdate(ConditionType.COMPLETED, "False", Reason.RESTARTING)
    reason = "Failed" if exit_code else "Succeeded"
    return ConditionUpdate(ConditionType.COMPLETED, "True", reason, f"The command exited with {exit_code}.")
