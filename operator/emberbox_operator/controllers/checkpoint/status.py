"""Derives a Checkpoint's status from what a reconcile has seen. All of it is pure."""

from datetime import datetime
from typing import Any

from emberbox_api.checkpoint import Checkpoint, CheckpointPhase, CheckpointStatus
from emberbox_api.sandbox import Phase
from emberbox_node.wire import ObservedCheckpoint, Problem, sandbox_id
from emberbox_operator.controllers.checkpoint import build
from emberbox_operator.controllers.common import conditions, parking
from emberbox_operator.controllers.common.objects import other_nodes_of
from emberbox_operator.controllers.common.observation import Observation

Seen = Observation[ObservedCheckpoint]


def next_status(checkpoint: Checkpoint, seen: Seen, now: datetime) -> CheckpointStatus:
    before, observed = checkpoint.status, seen.observed
    problem = seen.problem or (observed.problem if observed else None)
    phase = _phase(checkpoint, seen, problem)
    others = other_nodes_of(checkpoint) if seen.replicas is None else seen.replicas
    fields: dict[str, Any] = {
        "phase": phase,
        "id": sandbox_id(checkpoint.metadata.uid),
        "source": str(checkpoint.spec.source),
        "nodes": [seen.node, *others] if seen.node else None,
        "build_failed": isinstance(seen.error, build.BuildFailedError) or before.build_failed,
    }
    if seen.parent and not checkpoint.spec.volume:
        fields["credentials"] = seen.parent.credentials or None
    if observed and (stored := observed.stored):
        fields |= {
            "bytes": before.bytes or stored.bytes,
            "digests": stored.digests,
            "compatibility": stored.compatibility,
            "resources": seen.resources(checkpoint),
            "network": observed.network,
            # Points are ordered by this, and a rewind can cause two within a second.
            "captured_at": before.captured_at
            or (now if checkpoint.point_cause else now.replace(microsecond=0)),
        }
    progress = observed.progress if observed else parking.PARKED if before.parked and not seen.node else ""
    reason = Phase.TERMINATING if checkpoint.metadata.deletion_timestamp else phase
    if problem or reason is not CheckpointPhase.READY:
        updates = conditions.not_ready(problem or Problem(reason=reason, message=progress))
    else:
        why = before.rebuilt_because
        updates = conditions.ready(reason, f"Built again, because {why}." if why else progress)
    updates += [seen.moving] if seen.moving else []
    bucket_fields, durable = seen.bucket_fields(checkpoint)
    fields, updates = fields | bucket_fields, updates + durable
    return before.model_copy(update=fields | conditions.status_fields(checkpoint, updates, now))


def status_for_rebuild(checkpoint: Checkpoint, why: str, now: datetime) -> CheckpointStatus:
    """Return the status of a template that is built again. Nothing of the last build is kept but counts."""
    before = checkpoint.status
    blank = CheckpointStatus(
        conditions=before.conditions,
        rebuilds=(before.rebuilds or 0) + 1,
        rebuilt_because=why,
        lost_builds=(before.lost_builds or 0) + 1 if why == build.VM_WAS_LOST else None,
    )
    anew = checkpoint.model_copy(update={"status": blank})
    return next_status(anew, Observation(error=build.building(anew)), now)


def _phase(checkpoint: Checkpoint, seen: Seen, problem: Problem | None) -> CheckpointPhase:
    if problem and problem.stalled:
        return CheckpointPhase.FAILED
    if seen.observed:
        return seen.observed.phase
    if checkpoint.status.digests:
        return CheckpointPhase.READY
    return CheckpointPhase.PENDING if problem else CheckpointPhase.CAPTURING
