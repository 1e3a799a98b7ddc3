"""The conditions that every kind has, as kstatus reads them, and the Events that go with them."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, Literal, NamedTuple

from emberbox_api.status import Condition, ConditionType, Reason
from emberbox_node.wire import Problem
from emberbox_operator.runtime.events import Event
from emberbox_operator.runtime.keys import Resource

ConditionStatus = Literal["True", "False", "Unknown"]

WARNING_REASONS = frozenset(Reason) - {
    Reason.PROBE_PENDING,
    Reason.RESTARTING,
    Reason.CAPTURING,
    Reason.EXPIRED,
    Reason.POWERED_OFF,
    Reason.REWINDING,
    Reason.VOLUME_NOT_READY,
    Reason.BUILDING,
    Reason.CHILDREN_PENDING,
    Reason.TRANSFERRING,
    Reason.MOVING,
    Reason.QUEUED,
    Reason.PARKING,
}
"""The reasons that mean something is in the way. The others belong to the usual course."""


class ConditionUpdate(NamedTuple):
    type: ConditionType
    status: ConditionStatus
    reason: str
    message: str = ""


def ready(reason: str, message: str) -> list[ConditionUpdate]:
    return [ConditionUpdate(ConditionType.READY, "True", reason, message)]


def reconciling(reason: str, message: str = "") -> list[ConditionUpdate]:
    return not_ready(Problem(reason=reason, message=message))


def not_ready(problem: Problem) -> list[ConditionUpdate]:
    """Return Ready, and exactly one of Reconciling and Stalled."""
    status: ConditionStatus = "Unknown" if problem.reason == Reason.NODE_UNREACHABLE else "False"
    abnormal = ConditionType.STALLED if problem.stalled else ConditionType.RECONCILING
    return [
        ConditionUpdate(ConditionType.READY, status, problem.reason, problem.message),
        ConditionUpdate(abnormal, "True", problem.reason, problem.message),
    ]


def cannot_move(problem: Problem) -> ConditionUpdate:
    return ConditionUpdate(ConditionType.MOVING, "False", problem.reason, problem.message)


def status_fields(obj: Resource, updates: list[ConditionUpdate], now: datetime) -> dict[str, Any]:
    """Return `conditions` and `observed_generation`. A condition keeps its time while its status stays."""
    generation, conditions = obj.metadata.generation, []
    for update in updates:
        before = obj.status.condition(update.type)
        since = before.last_transition_time if before and before.status == update.status else now
        since = since.replace(microsecond=0)
        conditions.append(
            Condition(**update._asdict(), observed_generation=generation, last_transition_time=since)
        )
    return {"conditions": conditions, "observed_generation": generation}


def ready_events(before: Resource, after: Resource) -> Iterator[Event]:
    was, now = before.status.condition(ConditionType.READY), after.status.condition(ConditionType.READY)
    if not now or (was and (was.status, was.reason) == (now.status, now.reason)):
        return
    if now.reason == Reason.POWERED_OFF:
        yield Event("Normal", now.reason, now.message)
    elif now.status == "True" and now.reason != Reason.EXPIRED:
        message = f"The {after.kind.lower()} is {now.reason.lower()}. {now.message}"
        yield Event("Normal", now.reason, message.strip())
    elif now.reason in WARNING_REASONS:
        yield Event("Warning", now.reason, now.message)
