"""Derives a SandboxSet's status from its children's. All of it is pure."""

from dataclasses import dataclass
from datetime import datetime

from emberbox_api.kube import Json
from emberbox_api.names import SET_LABEL
from emberbox_api.sandbox_set import Failure, SandboxSet, SandboxSetStatus
from emberbox_api.status import ConditionType, Reason
from emberbox_node.wire import Problem
from emberbox_operator.controllers.common import conditions

PENDING = Problem(reason="Pending", message="")
_MESSAGE_LIMIT = 300
_RETRIED_FAILURES = {
    Reason.IMAGE_PULL_FAILED,
    Reason.START_FAILED,
    Reason.HOOK_FAILED,
    Reason.CAPTURE_FAILED,
    Reason.GUEST_UNRESPONSIVE,
    Reason.NODE_ERROR,
    Reason.REFUSED,
}
"""A child with one of these has failed, although it is not stalled."""


@dataclass(frozen=True)
class Children:
    existing: int
    updated: int
    problems: dict[str, Problem]
    """By name, why each child that is wanted and not ready is not."""
    source_problem: Problem | None = None
    """Why the missing children cannot be created."""
    checkpoint: str | None = None
    """The set's own capture of its source."""


def next_status(sandbox_set: SandboxSet, children: Children, now: datetime) -> SandboxSetStatus:
    wanted, problems = sandbox_set.spec.replicas, children.problems
    failed = {
        name: each for name, each in problems.items() if each.stalled or each.reason in _RETRIED_FAILURES
    }
    summary = f"{wanted - len(problems)} of {wanted} are ready."
    if failed:
        message = f"{summary} Failed: {len(failed)}. {_example(failed)}"
        stalled = any(each.stalled for each in failed.values())
        updates = conditions.not_ready(
            Problem(reason=Reason.CHILDREN_FAILED, message=message, stalled=stalled)
        )
    elif children.source_problem:
        updates = conditions.not_ready(children.source_problem)
    elif problems or children.existing > wanted:
        blocked = {name: each for name, each in problems.items() if each.reason in conditions.WARNING_REASONS}
        message = f"{summary} {_example(blocked)}" if blocked else summary
        updates = conditions.reconciling(Reason.CHILDREN_PENDING, message)
    else:
        updates = conditions.ready("Ready", summary)
    failures = [
        Failure(name=name, reason=each.reason, message=each.message[:_MESSAGE_LIMIT])
        for name, each in failed.items()
    ]
    return SandboxSetStatus(
        **conditions.status_fields(sandbox_set, updates, now),
        replicas=children.existing,
        updated_replicas=children.updated,
        ready_replicas=wanted - len(problems),
        failed_replicas=len(failed),
        failures=failures or None,
        selector=f"{SET_LABEL}={sandbox_set.metadata.name}",
        source=str(sandbox_set.spec.template.spec.source),
        checkpoint=children.checkpoint,
    )


def why_not_ready(body: Json) -> Problem | None:
    """Read the Ready condition of a Sandbox or a Checkpoint. It stays plain JSON, since a set has many."""
    metadata, status = body["metadata"], body["status"]
    if "deletionTimestamp" in metadata:
        return Problem(reason="Terminating", message="")
    by_type = {each["type"]: each for each in status.get("conditions", ())}
    if status["observedGeneration"] != metadata["generation"] or ConditionType.READY not in by_type:
        return PENDING
    if (ready := by_type[ConditionType.READY])["status"] == "True":
        return None
    return Problem(reason=ready["reason"], message=ready["message"], stalled=ConditionType.STALLED in by_type)


def waiting_for(checkpoint: str, problem: Problem | None) -> Problem | None:
    """Turn the problem of the Checkpoint that the children start from into the set's."""
    return problem and Problem(
        reason=problem.reason if problem.reason == Reason.SOURCE_NOT_FOUND else Reason.SOURCE_NOT_READY,
        message=f"Waiting for Checkpoint {checkpoint}: {problem.reason}. {problem.message}".strip(),
        stalled=problem.stalled,
    )


def _example(problems: dict[str, Problem]) -> str:
    name, problem = next(iter(problems.items()))
    return f"{name}: {problem.reason}: {problem.message}"
