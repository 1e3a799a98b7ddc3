"""When a sandbox should move, and how its status goes from one step of a move to the next. All of it is pure.

The epoch is what keeps two nodes from running it. The target has the next one, and runs nothing until the
status has that too. To give a handover up, the source gets the one after, so the target's can never be used.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta

from emberbox_api.move import Move, MoveCause, MoveStep
from emberbox_api.names import MOVE_ANNOTATION
from emberbox_api.sandbox import Sandbox, SandboxStatus
from emberbox_api.status import Reason
from emberbox_node.wire import ObservedSandbox, Problem

_FIRST_DELAY, _LONGEST_DELAY = timedelta(seconds=10), timedelta(minutes=10)
_PAUSED_GUEST_SHARE = 8
"""A guest that is paused for its move waits only this part of the usual patience."""
_CANNOT_RESUME = (Reason.UNSCHEDULABLE, Reason.CHECKPOINT_INCOMPATIBLE)
_CANNOT_IMPORT = (
    Reason.TRANSFER_FAILED,
    Reason.UNTRUSTED_PROGRAM,
    Reason.CHECKPOINT_CORRUPT,
    Reason.QUOTA_EXCEEDED,
)
_NO_ROOM = (Reason.UNSCHEDULABLE, Reason.QUOTA_EXCEEDED, Reason.STORE_FULL)


@dataclass(frozen=True)
class Progress:
    """What the two nodes say of the step that is under way."""

    is_complete: bool = False
    problem: Problem | None = None
    text: str = ""


def cause_to_move(sandbox: Sandbox, observed: ObservedSandbox | None, is_draining: bool) -> MoveCause | None:
    last, request = sandbox.status.move, sandbox.metadata.annotations.get(MOVE_ANNOTATION)
    if request and request != (last.request if last else None):
        return MoveCause.REQUEST
    if is_draining:
        return MoveCause.DRAIN
    if not observed or observed.has_vm or not observed.problem:
        return None
    # Only once after each move, or one that can start nowhere would go round for ever.
    if observed.problem.reason == Reason.START_FAILED and last and last.step is MoveStep.DONE:
        return None if last.cause is MoveCause.CANNOT_START else MoveCause.CANNOT_START
    causes = _CANNOT_RESUME if observed.has_content else _CANNOT_IMPORT
    return MoveCause.CANNOT_START if observed.problem.reason in causes else None


def requested_node(sandbox: Sandbox) -> str | None:
    return sandbox.metadata.annotations.get(MOVE_ANNOTATION, "").partition("@")[2] or None


def next_try_at(last: Move | None) -> datetime | None:
    """When a move that nobody asked for may follow one that failed."""
    if not (last and last.failures and last.ended_at):
        return None
    return last.ended_at + min(_FIRST_DELAY * (1 << min(last.failures - 1, 10)), _LONGEST_DELAY)


def begin(sandbox: Sandbox, cause: MoveCause, to: str | None, discards: bool, now: datetime) -> SandboxStatus:
    status, request = sandbox.status, sandbox.metadata.annotations.get(MOVE_ANNOTATION)
    assert status.node_name
    move = Move(
        cause=cause,
        step=MoveStep.COPYING,
        from_node=status.node_name,
        to_node=to,
        request=request or (status.move.request if status.move else None),
        discards_memory=discards or None,
        started_at=now,
        failures=status.move.failures if status.move else None,
    )
    return status.model_copy(update={"move": move})


def advance(
    status: SandboxStatus, progress: Progress, has_vm: bool, patience: timedelta, now: datetime
) -> SandboxStatus:
    """Return the status after this step's progress, which is the same status if nothing is to change."""
    assert status.move
    move, problem = status.move, progress.problem
    if progress.is_complete:
        return _next_step(status, move, has_vm, now)
    if not problem:
        return _with(status, troubled_since=None)
    waited = now - (move.troubled_since or now)
    is_hopeless = problem.stalled or problem.reason in _NO_ROOM
    if is_hopeless or waited >= (patience / _PAUSED_GUEST_SHARE if move.paused_at else patience):
        return give_up(status, problem, now)
    return _with(status, troubled_since=move.troubled_since or now)


def give_up(status: SandboxStatus, problem: Problem, now: datetime) -> SandboxStatus:
    assert status.move
    move = status.move
    failed = _with(status, reason=problem.reason, message=problem.message, failures=(move.failures or 0) + 1)
    if move.to_node:
        failed = failed.model_copy(update={"epoch": (status.epoch or 0) + 2})
    if move.step is MoveStep.HANDING_OVER:
        return _with(failed, step=MoveStep.RETURNING, troubled_since=None)
    return _with(failed, step=MoveStep.FAILED, troubled_since=None, ended_at=now)


def finish(status: SandboxStatus, now: datetime) -> SandboxStatus:
    return _with(status, step=MoveStep.DONE, ended_at=now, failures=None)


def _next_step(status: SandboxStatus, move: Move, has_vm: bool, now: datetime) -> SandboxStatus:
    match move.step:
        case MoveStep.COPYING:
            return _with(
                status, step=MoveStep.HANDING_OVER, paused_at=now if has_vm else None, troubled_since=None
            )
        case MoveStep.HANDING_OVER:
            committed = status.model_copy(
                update={"node_name": move.to_node, "epoch": (status.epoch or 0) + 1}
            )
            return _with(committed, step=MoveStep.STARTING, troubled_since=None)
        case MoveStep.RETURNING:
            return _with(status, step=MoveStep.FAILED, ended_at=now)
    return finish(status, now)


def _with(status: SandboxStatus, **changes: object) -> SandboxStatus:
    assert status.move
    return status.model_copy(update={"move": status.move.model_copy(update=changes)})
