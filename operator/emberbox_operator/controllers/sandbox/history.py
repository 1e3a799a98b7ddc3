"""A sandbox's points: making one when its node says that one is due, listing them, and deleting old ones."""

from datetime import UTC, datetime, timedelta

from emberbox_api.checkpoint import Checkpoint
from emberbox_api.durability import Durability
from emberbox_api.durations import to_timedelta
from emberbox_api.history import Point, PointCause, RewindStep
from emberbox_api.kube import Json
from emberbox_api.names import POINT_LABEL, Kind
from emberbox_api.sandbox import Phase, Sandbox
from emberbox_api.schema import NAME_LIMIT
from emberbox_api.status import ConditionType, Reason
from emberbox_node.wire import ObservedSandbox
from emberbox_operator.controllers.common.conditions import WARNING_REASONS
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.controllers.common.desired import digest
from emberbox_operator.controllers.common.objects import is_rewinding
from emberbox_operator.controllers.sandbox import branch
from emberbox_operator.runtime.keys import Key, key_of

_NEARLY = 0.75
"""Of an interval, since one capture takes longer than another."""


def points_of(ctx: Context, sandbox: Sandbox) -> list[Checkpoint]:
    """The oldest first, and last those that have yet to be taken."""
    owned = map(Checkpoint.model_validate, ctx.cache.owned_by(sandbox.metadata.uid, Kind.CHECKPOINT).values())
    points = (each for each in owned if each.point_cause and not each.metadata.deletion_timestamp)
    return sorted(points, key=branch.by_age)


def listed(points: list[Checkpoint]) -> list[Point] | None:
    return [
        Point(
            id=each.metadata.name,
            cause=cause,
            taken_at=moment.replace(microsecond=0),
            durable=bool(each.status.durable_at) or None,
        )
        for each in points
        if (cause := each.point_cause) and (moment := each.status.captured_at)
    ] or None


def taken_by_interval(points: list[Checkpoint]) -> list[Checkpoint]:
    return [each for each in points if each.point_cause is PointCause.INTERVAL and each.status.captured_at]


def why_behind(points: list[Checkpoint]) -> str:
    for each in _pending(points):
        ready = each.status.condition(ConditionType.READY)
        if ready and ready.reason in WARNING_REASONS - {Reason.SOURCE_NOT_READY}:
            return f"Its history gets no new point: {ready.reason}: {ready.message}"
    return ""


def name_for(sandbox: Sandbox, occasion: str) -> str:
    suffix = f"-{digest({sandbox.metadata.uid: occasion})[:8]}"
    return sandbox.metadata.name[: NAME_LIMIT - len(suffix)].rstrip(".") + suffix


def name_for_undo(sandbox: Sandbox) -> str | None:
    """While a rewind is being prepared, the point that is to get the present state."""
    rewind = sandbox.status.rewind
    is_preparing = rewind and rewind.step is RewindStep.PREPARING
    return (
        name_for(sandbox, f"{rewind.request} {sandbox.status.hold_changes}")
        if rewind and is_preparing
        else None
    )


def surplus(sandbox: Sandbox, points: list[Checkpoint], has_vm: bool) -> list[Checkpoint]:
    """What a loss of its VM or its node would need stays. The oldest goes early if the next has no room."""
    history, rewind, taken = sandbox.spec.history, sandbox.status.rewind, taken_by_interval(points)
    kept: list[Checkpoint] = []
    if history:
        conditions = (each.status.condition(ConditionType.READY) for each in _pending(points))
        lacks_room = any(each and each.reason == Reason.QUOTA_EXCEEDED for each in conditions)
        spaced = _spaced(taken, to_timedelta(history.every))
        count = max(min(history.keep, len(spaced) - lacks_room), 1)
        fallbacks = branch.fallbacks(sandbox, points)
        kept = [
            *spaced[-count:],
            *fallbacks[-1:],
            *[each for each in fallbacks if each.status.durable_at][-1:],
            *(each for each in _pending(points) if has_vm and not branch.is_abandoned(sandbox, each)),
        ]
    names = {each.metadata.name for each in kept} | {name_for_undo(sandbox), rewind and rewind.undo}
    if rewind and rewind.is_under_way:
        names |= {
            rewind.target,
            *(each.metadata.name for each in points if each.metadata.uid == rewind.undo_uid),
        }
    return [each for each in points if each.metadata.name not in names]


async def tend(ctx: Context, sandbox: Sandbox, observed: ObservedSandbox | None) -> None:
    points = points_of(ctx, sandbox)
    owned = ctx.cache.owned_by(sandbox.metadata.uid, Kind.CHECKPOINT)
    # One at a time while a point waits, since each that goes may make the room.
    if not (_pending(points) and len(owned) > len(points)):
        for each in surplus(sandbox, points, bool(observed and observed.has_vm)):
            await ctx.writer.delete(key_of(each), uid=each.metadata.uid)
    due = observed.wants_point if observed and sandbox.spec.history and not _pending(points) else None
    # The end of a rewind abandons the points that there are, so the next one waits for that.
    if due and not is_rewinding(sandbox) and (name := name_for(sandbox, due.isoformat())) not in owned:
        await create(ctx, sandbox, name, PointCause.INTERVAL)


async def create(ctx: Context, sandbox: Sandbox, name: str, cause: PointCause) -> None:
    key = Key(Kind.CHECKPOINT, sandbox.metadata.namespace, name)
    spec: Json = {"source": {"sandbox": sandbox.metadata.name}}
    status = sandbox.status
    if cause is PointCause.REWIND and (
        status.phase is Phase.FAILED or (status.rewind and status.rewind.after_loss)
    ):
        # No hook could drop anything from a disk that a crash has left.
        spec["durability"] = Durability.NODE
    await ctx.writer.create(key, sandbox, spec, labels={POINT_LABEL: cause})


def _pending(points: list[Checkpoint]) -> list[Checkpoint]:
    return [
        each for each in points if each.point_cause is PointCause.INTERVAL and not each.status.captured_at
    ]


def _spaced(taken: list[Checkpoint], every: timedelta) -> list[Checkpoint]:
    """Leave out the early points that boots and rewinds cause, so that a guest cannot flush its history."""
    spaced, due = [], datetime.min.replace(tzinfo=UTC)
    for each in taken:
        if (moment := each.status.captured_at) and moment >= due:
            spaced.append(each)
            due = moment + every * _NEARLY
    return spaced
