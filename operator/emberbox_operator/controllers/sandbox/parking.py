"""When a sandbox is left to the bucket, and what becomes of one whose node is lost.

The condition Durable is cleared before a node is told anything. So while it holds, the sandbox has not run
since the bucket's moment, and can be brought back from there without asking anyone.
"""

from datetime import datetime

from emberbox_api.checkpoint import Checkpoint
from emberbox_api.durations import in_words
from emberbox_api.move import MoveCause, MoveStep
from emberbox_api.names import RECOVER_ANNOTATION
from emberbox_api.sandbox import Hold, OnMemoryLoss, Phase, Sandbox, SandboxStatus, State
from emberbox_api.status import ConditionType, Reason
from emberbox_node.wire import ObservedSandbox
from emberbox_operator.bucket.heads import Head
from emberbox_operator.controllers.common import inheritance, parking
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.controllers.common.objects import epoch_of, has_data, starts_from_point
from emberbox_operator.controllers.sandbox import branch, history, move_plan, rewind_plan
from emberbox_operator.runtime.errors import StallError


def unassigned(sandbox: Sandbox, now: datetime) -> SandboxStatus:
    """The next epoch may be that of a move's target, so this takes the one after."""
    move = sandbox.status.move
    if move and move.is_under_way:
        ended = {"step": MoveStep.FAILED, "ended_at": now, "reason": Reason.NODE_LOST}
        move = move.model_copy(update=ended | {"message": "One of its nodes was lost."})
    return sandbox.status.model_copy(update={"node_name": None, "epoch": epoch_of(sandbox) + 2, "move": move})


def parked(sandbox: Sandbox, head: Head, now: datetime, discards_memory: bool = False) -> SandboxStatus:
    described = {"exit_code": None, "checkpoint": head.summary if head.phase is Phase.PAUSED else None}
    fields = described | parking.parked_fields(sandbox, head, discards_memory)
    return unassigned(sandbox, now).model_copy(update=fields)


def status_by_head(ctx: Context, sandbox: Sandbox, now: datetime) -> SandboxStatus:
    """Return the status, corrected if the bucket knows of a later placement, as after a restore of etcd."""
    status = sandbox.status
    if not (head := ctx.catalog and ctx.catalog.head(sandbox.metadata.uid)):
        return status
    if head.epoch <= epoch_of(sandbox) and (status.node_name or status.parked or starts_from_point(sandbox)):
        return status
    if not head.node:
        return parked(sandbox, head, now).model_copy(update={"epoch": max(head.epoch, epoch_of(sandbox))})
    kept = [each for each in status.conditions if each.type != ConditionType.DURABLE]
    fields = parking.parked_fields(sandbox, head) | {"parked": None, "conditions": kept}
    fields |= {"node_name": head.node, "epoch": max(head.epoch, epoch_of(sandbox))}
    return unassigned(sandbox, now).model_copy(update=fields)


def status_while_parked(ctx: Context, sandbox: Sandbox, now: datetime) -> SandboxStatus:
    """Correct where a parked sandbox is to come from, or go to."""
    status, catalog, uid = sandbox.status, ctx.catalog, sandbox.metadata.uid
    if not status.parked or (catalog and not (catalog.is_loaded or catalog.problem)):
        return status
    copies, head = ctx.nodes.copies(uid), catalog.sound_head(uid) if catalog else None
    if node := status.node_name:
        if node in copies and copies[node].has_content:
            return status
        if ctx.is_draining(node):
            return unassigned(sandbox, now)
    elif not (catalog and catalog.is_usable and head and head.rested_at == status.durable_at):
        # A node that has yet to drop its copy can stand in for the bucket.
        same = (
            name for name, each in copies.items() if each.rested_at and each.rested_at == status.durable_at
        )
        if not status.parked.discards_memory and (node := next(same, None)):
            return status.model_copy(update={"node_name": node, "epoch": epoch_of(sandbox) + 1})
    if not head or head.rested_at == status.durable_at:
        return status
    # A commit was still under way when it was parked.
    if not status.durable_at or head.rested_at > status.durable_at:
        later = parked(sandbox, head, now, bool(status.parked.discards_memory))
        return later.model_copy(update={"went_back_to": status.went_back_to and head.rested_at})
    if not _is_asked(sandbox):
        raise _stall(sandbox, "The bucket has gone back in time, and has it", head.rested_at, now)
    return parked(sandbox, head, now).model_copy(update={"went_back_to": head.rested_at})


async def status_after_loss(ctx: Context, sandbox: Sandbox, now: datetime) -> SandboxStatus:
    """Take the sandbox from a node that is lost. Stall if that would lose work that nobody has given up."""
    status = sandbox.status
    if not (why := await parking.why_lost(ctx, sandbox)):
        return status
    if status.parked or not (has_data(sandbox) or status.recovered_from):
        return unassigned(sandbox, now)
    head = parking.head_if_any(ctx, sandbox)
    if head and status.holds(ConditionType.DURABLE) and status.durable_at == head.rested_at:
        return parked(sandbox, head, now)
    is_asked = _is_asked(sandbox)
    rewinds = sandbox.spec.on_memory_loss is OnMemoryLoss.REWIND
    if (former := _former_node(ctx, sandbox)) and status.move:
        moment = status.move.paused_at or status.move.started_at
        if not (is_asked or rewinds):
            raise _stall(sandbox, f"{why}. {former} has it", moment, now)
        if not (rewinds and branch.is_left_behind(sandbox, moment)):
            return unassigned(sandbox, now).model_copy(update={"node_name": former, "went_back_to": moment})
    known = branch.with_origin(ctx, sandbox, history.points_of(ctx, sandbox)) if rewinds else []
    is_undone = head and branch.is_left_behind(sandbox, head.rested_at)
    if point := _newest_in_bucket(branch.fallbacks(sandbox, known), None if is_undone else head):
        return rewind_plan.after_lost_node(unassigned(sandbox, now), point)
    if rewinds and (is_undone or not head):
        point = _newest_in_bucket(history.taken_by_interval(known), head)
        left_at = point.status.durable_at if point else head.rested_at if head else None
        if left_at and not is_asked:
            raise _stall(sandbox, f"{why}. The bucket has it only from before its rewind,", left_at, now)
        if point:
            return rewind_plan.after_lost_node(unassigned(sandbox, now), point)
    if not head:
        return status
    if not is_asked and sandbox.spec.on_memory_loss is OnMemoryLoss.STALL:
        raise _stall(sandbox, f"{why}. The bucket has it", head.rested_at, now)
    went_back = parked(sandbox, head, now, discards_memory=not (is_asked or rewinds))
    return went_back.model_copy(
        update={"went_back_to": head.rested_at, "branch": None if is_undone else status.branch}
    )


def can_stay_parked(sandbox: Sandbox, hold: Hold | None) -> bool:
    """Whether it is as it should be with no node."""
    status = sandbox.status
    is_to_move = move_plan.cause_to_move(sandbox, None, False) is MoveCause.REQUEST
    if (
        is_to_move
        or sandbox.metadata.deletion_timestamp
        or (status.rewind and status.rewind.is_under_way)
        or (status.parked and status.parked.discards_memory)
        or inheritance.has_network_pending(sandbox)
    ):
        return False
    if sandbox.spec.state is State.STOPPED or (hold and hold.state is State.STOPPED):
        return not status.checkpoint
    return bool(hold and hold.state) or (sandbox.spec.state is State.PAUSED and bool(status.checkpoint))


def _newest_in_bucket(points: list[Checkpoint], head: Head | None) -> Checkpoint | None:
    """None if the head is newer."""
    for point in reversed(points):
        if moment := point.status.durable_at:
            return None if head and head.rested_at > moment else point
    return None


def _is_asked(sandbox: Sandbox) -> bool:
    """A request names the epoch, so that it counts for one loss only."""
    return (
        sandbox.metadata.annotations.get(RECOVER_ANNOTATION) == f"{sandbox.metadata.uid}@{epoch_of(sandbox)}"
    )


def _former_node(ctx: Context, sandbox: Sandbox) -> str | None:
    """The node that it has just left, if that still has it. That state is newer than the bucket's."""
    for node, copy in ctx.nodes.copies(sandbox.metadata.uid).items():
        has_left = isinstance(copy, ObservedSandbox) and copy.can_leave and copy.has_content
        if has_left and copy.epoch == epoch_of(sandbox) - 1:
            return node
    return None


def _stall(sandbox: Sandbox, start: str, moment: datetime, now: datetime) -> StallError:
    metadata, before = sandbox.metadata, sandbox.status.condition(ConditionType.STALLED)
    noticed = before.last_transition_time if before else now.replace(microsecond=0)
    return StallError(
        Reason.NODE_LOST,
        f"{start} as it was at {moment:%Y-%m-%dT%H:%M:%SZ}, {in_words(noticed - moment)} before this was"
        " noticed. What it did after that is lost, unless that data comes back. To go on from that moment,"
        f" run: kubectl sandbox recover -n {metadata.namespace} {metadata.name}",
    )
