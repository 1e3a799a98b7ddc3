"""Prepares a rewind: the node gets the target, and a pin for the present state. Only then is it told."""

from datetime import UTC, datetime
from http import HTTPStatus

from emberbox_api.checkpoint import Checkpoint, CheckpointPhase
from emberbox_api.history import PointCause, Rewind, RewindStep
from emberbox_api.kube import KubeError
from emberbox_api.names import Kind
from emberbox_api.sandbox import Sandbox, SandboxStatus
from emberbox_api.status import ConditionType, Reason
from emberbox_node.wire import Feature, ObservedSandbox, Source
from emberbox_operator.agents.connection import AgentConnection
from emberbox_operator.controllers.common import parking, source, transit
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.controllers.common.desired import common_state
from emberbox_operator.controllers.common.objects import is_to_stop, uid_on_node
from emberbox_operator.controllers.sandbox import admission, branch, history, rewind_plan, run_policy
from emberbox_operator.runtime.errors import ReconcileError, StallError, WaitError
from emberbox_operator.runtime.keys import Key, key_of
from emberbox_operator.scheduling.features import why_too_old
from emberbox_operator.scheduling.sizes import clones_mib, largest_size


async def next_status(
    ctx: Context, sandbox: Sandbox, agent: AgentConnection, observed: ObservedSandbox | None
) -> SandboxStatus:
    """Return the status to write before the node is told anything, or the present one."""
    status, rewind = sandbox.status, sandbox.status.rewind
    if not observed or not (observed.problem or (rewind and rewind.is_under_way)):
        return status
    points, now = history.points_of(ctx, sandbox), datetime.now(UTC)
    known = branch.with_origin(ctx, sandbox, points)
    if rewind and rewind.step is RewindStep.REWINDING:
        return rewind_plan.with_outcome(sandbox, observed, known, now)
    if not (rewind and rewind.is_under_way):
        if rewind and rewind.after_loss and rewind.failed_at:
            ctx.queue.add_within(key_of(sandbox), rewind_plan.RETRY_AFTER.total_seconds())
        return rewind_plan.after_lost_memory(sandbox, observed, known, now)
    is_releasing = is_to_stop(sandbox) and observed.volumes
    if not observed.has_content or is_releasing or (status.move and status.move.is_under_way):
        return status
    try:
        if why := why_too_old([Feature.HISTORY], agent.inventory.features):
            raise StallError(Reason.NODE_OUTDATED, f"{agent.client.node} is {why}.")
        target = _target(ctx, sandbox, rewind, known if rewind.after_loss else points)
        _require_quota(ctx, sandbox, observed, target)
        await _bring(ctx, agent, target)
        return rewind_plan.sent(status, target, await _pin_for_undo(ctx, sandbox, agent, points))
    except ReconcileError as error:
        if error.problem and error.problem.stalled:
            return rewind_plan.failed(status, error.problem, now)
        return rewind_plan.waiting(status, error.problem)


def _target(ctx: Context, sandbox: Sandbox, rewind: Rewind, points: list[Checkpoint]) -> Checkpoint:
    wanted, name = sandbox.spec.rewind, rewind.target
    key = Key(Kind.CHECKPOINT, sandbox.metadata.namespace, name)
    is_any_checkpoint = wanted and wanted.checkpoint == name and not rewind.after_loss
    if not is_any_checkpoint and all(each.metadata.name != name for each in points):
        raise StallError(Reason.SOURCE_NOT_FOUND, f"Its history has no point {name}.")
    if not (body := ctx.watch(key_of(sandbox), key)) or "deletionTimestamp" in body["metadata"]:
        raise WaitError(Reason.SOURCE_NOT_FOUND, source.missing(key))
    target = Checkpoint.model_validate(body)
    parking.note_need(ctx, key, bool(target.status.parked))
    if target.spec.volume:
        raise StallError(Reason.VOLUME_UNUSABLE, f"It has only the volume {target.spec.volume}.")
    if stalled := target.status.condition(ConditionType.STALLED):
        raise StallError(stalled.reason, stalled.message)
    if target.status.parked or target.status.phase is not CheckpointPhase.READY:
        raise WaitError(Reason.REWINDING, "That is being captured, or is on its way from the bucket.")
    return target


def _require_quota(ctx: Context, sandbox: Sandbox, observed: ObservedSandbox, target: Checkpoint) -> None:
    if not (limits := admission.watch_limits(ctx, sandbox)).has_quota:
        return
    quota, uid = ctx.quotas.of(sandbox.metadata.namespace), sandbox.metadata.uid
    size, clones = (
        largest_size(sandbox, target.status.resources),
        clones_mib(sandbox, target.status.resources),
    )
    will_run = run_policy.wants_vm(sandbox, observed) and not sandbox.status.hold
    if (will_run and quota.why_no_vm(uid, size, limits)) or quota.why_no_disk(uid, size, limits, clones):
        raise StallError(Reason.QUOTA_EXCEEDED, "The target is larger than this namespace has room for.")


async def _bring(ctx: Context, agent: AgentConnection, target: Checkpoint) -> None:
    if not (pin := agent.inventory.checkpoints.get(uid_on_node(target))):
        await transit.ask_for_replica(ctx, common_state(target, Source()), agent.client.node)
    elif problem := pin.problem:
        is_hopeless = problem.stalled or problem.reason == Reason.QUOTA_EXCEEDED
        raise (StallError if is_hopeless else WaitError)(problem.reason, problem.message)
    if not (pin and pin.has_content):
        raise WaitError(Reason.TRANSFERRING, "That is being sent to its node.")


async def _pin_for_undo(
    ctx: Context, sandbox: Sandbox, agent: AgentConnection, points: list[Checkpoint]
) -> str:
    name = history.name_for_undo(sandbox) or ""
    if not (point := next((each for each in points if each.metadata.name == name), None)):
        try:
            await history.create(ctx, sandbox, name, PointCause.REWIND)
        except KubeError as error:
            if error.status not in (HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY):
                raise
            raise StallError(Reason.REFUSED, f"The present state cannot be kept: {error}.") from error
    if not point or point.metadata.uid not in agent.inventory.checkpoints:
        ready = point.status.condition(ConditionType.READY) if point else None
        raise WaitError(Reason.REWINDING, ready.message) if ready and ready.message else WaitError
    return point.metadata.uid
