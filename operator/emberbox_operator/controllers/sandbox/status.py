"""Pure functions from a Sandbox or a Checkpoint, and what is known of it, to its next status."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from emberbox_api.checkpoint import Checkpoint, CheckpointPhase, CheckpointStatus
from emberbox_api.machine import EffectiveResources
from emberbox_api.network import ENTRY_LIMIT
from emberbox_api.sandbox import Hold, Lineage, Parent, Phase, Sandbox, SandboxStatus, State
from emberbox_api.sizes import from_mib, to_mib
from emberbox_api.status import ConditionType, Reason, Status
from emberbox_node.wire import (
    Observed,
    ObservedCheckpoint,
    ObservedSandbox,
    Problem,
    sandbox_id,
)
from emberbox_operator.controllers.conditions import Truth, Verdict, progress, stamped
from emberbox_operator.controllers.sandbox.run_policy import Terms
from emberbox_operator.objects import (
    Object,
    is_too_long,
    lineage_from,
    own_egress,
    requested_size,
    revision_of,
    source_key,
)

_TOO_MANY_RULES = Problem(
    reason=Reason.NETWORK_INVALID,
    message=f"Its network is closed, since with its source's rules a list has more than {ENTRY_LIMIT}"
    " entries. Shorten its own denyOut.",
    stalled=True,
)


@dataclass(frozen=True)
class Findings:
    node: str | None = None
    parent: Object | None = None
    observed: Observed | None = None
    obstacle: Problem | None = None
    """One that the operator met. The agent's own are in `observed`."""
    terms: Terms | None = None
    build_failed: bool = False

    def is_blocked_by(self, reason: Reason) -> bool:
        return self.obstacle is not None and self.obstacle.reason == reason

    def resources(self, obj: Object) -> EffectiveResources | None:
        """A copy has its source's from the start."""
        if isinstance(self.observed, ObservedSandbox | ObservedCheckpoint) and (size := self.observed.size):
            return EffectiveResources(
                cpu=size.cpu, memory=from_mib(size.memory_mib), disk=from_mib(size.disk_mib)
            )
        return (self.parent or obj).status.resources

    def lineage(self, sandbox: Sandbox) -> Lineage | None:
        if self.parent:
            return lineage_from(self.parent)
        lineage, observed, source = sandbox.status.lineage, self.observed, source_key(sandbox)
        if not source or not isinstance(observed, ObservedSandbox) or not observed.network:
            return lineage
        if not lineage:
            # A restore of etcd has lost it. The rules in force take its place, so that nothing opens.
            uid = observed.source.sandbox or observed.source.checkpoint or ""
            parent = Parent.model_validate({"kind": source.kind, "name": source.name, "uid": uid})
            return Lineage(parent=parent, egress=observed.network.egress)
        if observed.revision == revision_of(sandbox) and not own_egress(sandbox):
            # With no rules of its own it has exactly its source's, even if the status never had them.
            return lineage.model_copy(update={"egress": observed.network.egress})
        return lineage


def next_status(obj: Object, found: Findings, now: datetime) -> Status:
    return _of_sandbox(obj, found, now) if isinstance(obj, Sandbox) else _of_checkpoint(obj, found, now)


def _of_sandbox(sandbox: Sandbox, found: Findings, now: datetime) -> SandboxStatus:
    observed = found.observed if isinstance(found.observed, ObservedSandbox) else None
    phase = _sandbox_phase(sandbox, found, observed)
    changes: dict[str, Any] = {
        "phase": phase,
        "id": sandbox_id(sandbox.metadata.uid),
        "source": str(sandbox.spec.source),
        "node_name": found.node,
        "resources": found.resources(sandbox),
        "lineage": found.lineage(sandbox),
    }
    if observed and observed.size:
        changes |= {
            "image_digest": observed.image_digest,
            "restarts": observed.restarts,
            "checkpoint": observed.checkpoint,
            "exit_code": observed.exit_code,
            "network": observed.network or sandbox.status.network,
        }
    if terms := found.terms:
        changes |= {
            "expires_at": terms.clock.expires_at,
            "deadline": terms.clock.deadline,
            "hold": terms.hold,
            "disk_capped_at": terms.disk_capped_at,
        }
        if _is_extension(sandbox, terms.clock.expires_at):
            changes["extensions"] = (sandbox.status.extensions or 0) + 1
        if terms.differ_from_status(sandbox):
            changes["hold_changes"] = (sandbox.status.hold_changes or 0) + 1
        changes["stopped_for_maintenance_at"] = _stopped_for_maintenance_at(sandbox, terms.hold, now)
    verdicts = [*_readiness(sandbox, found, observed, phase), _running(observed, phase)]
    if observed.has_command if observed else sandbox.status.condition(ConditionType.COMPLETED):
        verdicts.append(_completed(observed.exit_code if observed else sandbox.status.exit_code))
    return sandbox.status.model_copy(
        update=changes | stamped(sandbox.metadata, sandbox.status, verdicts, now)
    )


def _is_extension(sandbox: Sandbox, expires_at: datetime | None) -> bool:
    ttl, before = sandbox.spec.ttl, sandbox.status.expires_at
    return bool(ttl and ttl.is_destructive and before and expires_at and expires_at > before)


def _stopped_for_maintenance_at(sandbox: Sandbox, hold: Hold | None, now: datetime) -> datetime | None:
    status = sandbox.status
    begins = hold != status.hold and hold == Hold(reason=Reason.NODE_MAINTENANCE, state=State.STOPPED)
    if begins and status.image_digest and status.phase not in (Phase.STOPPED, Phase.FAILED):
        return now.replace(microsecond=0)
    return None if sandbox.spec.state is State.STOPPED else status.stopped_for_maintenance_at


def _readiness(
    sandbox: Sandbox, found: Findings, observed: ObservedSandbox | None, phase: Phase
) -> list[Verdict]:
    if found.obstacle or not observed:
        return progress(found.obstacle, phase, False, "")
    if not (terms := found.terms):
        return progress(observed.problem, phase, False, observed.progress)
    # The node is speaking of what it was asked for before.
    if observed.revision != revision_of(sandbox) or terms.differ_from_status(sandbox):
        return progress(None, "Updating", False, "")
    if not observed.settled:
        return progress(observed.problem, phase, False, observed.progress)
    if is_too_long(own_egress(sandbox)) and phase is Phase.RUNNING:
        return progress(_TOO_MANY_RULES, phase, False, "")
    if not terms.hold or not (observed.held_back or terms.hold.state is State.STOPPED):
        return progress(None, phase, True, _remarks(sandbox, observed))
    if terms.hold.reason is Reason.EXPIRED:
        return progress(None, Reason.EXPIRED, True, f"{terms.why} {_remarks(sandbox, observed)}".strip())
    return progress(Problem(reason=terms.hold.reason, message=terms.why), phase, False, "")


def _sandbox_phase(sandbox: Sandbox, found: Findings, observed: ObservedSandbox | None) -> Phase:
    if sandbox.metadata.deletion_timestamp:
        return Phase.TERMINATING
    if found.is_blocked_by(Reason.NODE_UNREACHABLE) or found.is_blocked_by(Reason.RECORD_UNREADABLE):
        return Phase.UNKNOWN
    if found.is_blocked_by(Reason.VM_LOST):
        return Phase.FAILED
    if observed and not (observed.needs and found.obstacle and observed.phase is Phase.CREATING):
        return observed.phase
    return Phase.PENDING if found.obstacle else Phase.CREATING


def _remarks(sandbox: Sandbox, observed: ObservedSandbox) -> str:
    """What a Ready sandbox's owner should still be told."""
    asked, size, remarks = requested_size(sandbox), observed.size, []
    at_boot = asked.at_boot(size, from_image=bool(sandbox.spec.source.image))
    if size and (capped_at := sandbox.status.disk_capped_at):
        at_boot = at_boot.model_copy(update={"disk_mib": to_mib(capped_at)})
        remarks.append(f"The disk cannot grow past {capped_at} until this namespace's max-disk has room.")
    deferred = ["resources"] if size and at_boot != size else []
    if fields := ", ".join(f"spec.{name}" for name in (*deferred, *observed.deferred)):
        remarks.append(f"Waiting for the next cold boot: {fields}. Set spec.state to Stopped, then Running.")
    if size and asked.disk_mib and asked.disk_mib < size.disk_mib:
        remarks.append(
            f"The disk stays at its source's {from_mib(size.disk_mib)}, since a disk can only grow."
        )
    if moment := sandbox.status.stopped_for_maintenance_at:
        remarks.append(f"Its memory was given up for node maintenance at {moment:%Y-%m-%dT%H:%M:%SZ}.")
    if observed.restarts:
        remarks.append(f"Cold boots after losing its memory, as onMemoryLoss allows: {observed.restarts}.")
    return " ".join(remarks)


def _of_checkpoint(checkpoint: Checkpoint, found: Findings, now: datetime) -> CheckpointStatus:
    observed = found.observed if isinstance(found.observed, ObservedCheckpoint) else None
    problem = found.obstacle or (observed.problem if observed else None)
    before = checkpoint.status
    if problem and problem.stalled:
        phase = CheckpointPhase.FAILED
    elif observed:
        phase = observed.phase
    elif before.digests:
        phase = CheckpointPhase.READY
    else:
        phase = CheckpointPhase.PENDING if found.obstacle else CheckpointPhase.CAPTURING
    changes: dict[str, Any] = {
        "phase": phase,
        "source": str(checkpoint.spec.source),
        "nodes": [found.node] if found.node else None,
        "build_failed": found.build_failed or before.build_failed,
    }
    if observed and (stored := observed.stored):
        changes |= {"bytes": stored.bytes, "digests": stored.digests, "compatibility": stored.compatibility}
        changes |= {
            "resources": found.resources(checkpoint),
            "network": observed.network,
            "captured_at": before.captured_at or now.replace(microsecond=0),
        }
    reason = Phase.TERMINATING if checkpoint.metadata.deletion_timestamp else phase
    settled = reason is CheckpointPhase.READY
    remarks = f"Built again, because {before.rebuilt_because}." if settled and before.rebuilt_because else ""
    verdicts = progress(problem, reason, settled, remarks or (observed.progress if observed else ""))
    return before.model_copy(update=changes | stamped(checkpoint.metadata, before, verdicts, now))


def _running(observed: ObservedSandbox | None, phase: Phase) -> Verdict:
    if phase is Phase.RUNNING and observed and observed.frozen:
        return ConditionType.RUNNING, "False", Reason.EXPIRED, "It is frozen until it can be paused."
    problem = observed.problem if observed else None
    if (
        phase is Phase.RUNNING
        and problem
        and problem.reason in (Reason.GUEST_UNRESPONSIVE, Reason.STORE_FULL)
    ):
        return ConditionType.RUNNING, "False", problem.reason, ""
    truths: dict[Phase, Truth] = {Phase.RUNNING: "True", Phase.UNKNOWN: "Unknown"}
    return ConditionType.RUNNING, truths.get(phase, "False"), phase, ""


def _completed(exit_code: int | None) -> Verdict:
    if exit_code is None:
        return ConditionType.COMPLETED, "False", "NotEnded", ""
    reason = "Failed" if exit_code else "Succeeded"
    return ConditionType.COMPLETED, "True", reason, f"The command exited with {exit_code}."
