"""The conditions of every kind, as kstatus reads them."""

from datetime import datetime
from typing import Any, Literal

from emberbox_api.status import Condition, ConditionType, Metadata, Reason, Status
from emberbox_node.wire import Problem

Truth = Literal["True", "False", "Unknown"]
Verdict = tuple[ConditionType, Truth, str, str]

OBSTACLES = frozenset(Reason) - {
    Reason.PROBE_PENDING,
    Reason.EXPIRED,
    Reason.BUILDING,
    Reason.CHILDREN_PENDING,
}
"""The reasons that tell of something in the way, and not of the usual course."""


def progress(problem: Problem | None, stage: str, settled: bool, remarks: str) -> list[Verdict]:
    """Ready alone, or not Ready and exactly one of Reconciling and Stalled."""
    if settled and not problem:
        return [(ConditionType.READY, "True", stage, remarks)]
    reason, message = (problem.reason, problem.message) if problem else (stage, remarks)
    ready: Truth = "Unknown" if reason == Reason.NODE_UNREACHABLE else "False"
    abnormal = ConditionType.STALLED if problem and problem.stalled else ConditionType.RECONCILING
    return [(ConditionType.READY, ready, reason, message), (abnormal, "True", reason, message)]


def stamped(metadata: Metadata, status: Status, verdicts: list[Verdict], now: datetime) -> dict[str, Any]:
    """The fields that make `status` say so."""
    conditions = []
    for type, truth, reason, message in verdicts:
        before = status.condition(type)
        since = before.last_transition_time if before and before.status == truth else now
        conditions.append(
            Condition(
                type=type,
                status=truth,
                reason=reason,
                message=message,
                observed_generation=metadata.generation,
                last_transition_time=since.replace(microsecond=0),
            )
        )
    return {"conditions": conditions, "observed_generation": metadata.generation}
