"""Moves a sandbox: starts a move, and has the two nodes do each step. `move_plan.py` has the rules."""

from collections.abc import Iterator
from datetime import datetime

from emberbox_api.durability import Durability
from emberbox_api.move import Move, MoveCause, MoveStep
from emberbox_api.names import Kind
from emberbox_api.sandbox import Phase, Sandbox, SandboxStatus
from emberbox_api.status import ConditionType, Reason
from emberbox_node.client import AgentCallError
from emberbox_node.wire import Feature, ObservedSandbox
from emberbox_operator import metrics
from emberbox_operator.controllers.common import conditions, parking, source, transit
from emberbox_operator.controllers.common.conditions import ConditionUpdate
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.controllers.common.objects import (
    durability_of,
    epoch_of,
    has_data,
    is_arriving,
    is_rewinding,
    node_of,
    parse,
)
from emberbox_operator.controllers.common.observation import Observation
from emberbox_operator.controllers.sandbox import move_plan, scheduling
from emberbox_operator.controllers.sandbox.desired import replica_state
from emberbox_operator.controllers.sandbox.move_plan import Progress
from emberbox_operator.controllers.sandbox.run_policy import is_current
from emberbox_operator.runtime.errors import WaitError
from emberbox_operator.runtime.events import Event
from emberbox_operator.runtime.keys import ANY_NODE, BUCKET, key_of, node_key
from emberbox_operator.scheduling.features import why_too_old

_STARTUP_POLL_SECONDS = 0.2


class Mover:
    """For one version of a sandbox whose node answers."""

    def __init__(
        self, ctx: Context, sandbox: Sandbox, seen: Observation[ObservedSandbox], now: datetime
    ) -> None:
        assert seen.node
        self._ctx, self._sandbox, self._seen, self._now = ctx, sandbox, seen, now
        self._key, self._node, self._observed = key_of(sandbox), seen.node, seen.observed

    async def next_status(self) -> SandboxStatus:
        """Return the status to write before anything else is done, or the present one. Note the condition."""
        ctx, status, self._seen.moving = self._ctx, self._sandbox.status, None
        if is_arriving(self._sandbox) or is_rewinding(self._sandbox):
            return status
        if not (move := status.move) or not move.is_under_way:
            return self._begin_if_wanted()
        if move.step in (MoveStep.COPYING, MoveStep.HANDING_OVER):
            ctx.move_turns.take(self._key, move.from_node)
        else:
            self._release_turn_and_room()
        try:
            progress = await self._drive(move)
        except AgentCallError as error:
            progress = Progress(problem=transit.unreachable(error))
        if progress.problem:
            ctx.queue.add_within(self._key, transit.RETRY_SECONDS)
        detail = (
            f"{progress.problem.reason}: {progress.problem.message}" if progress.problem else progress.text
        )
        message = f"From {move.from_node} to {move.to_node}. {move.message or detail}".strip()
        self._seen.moving = ConditionUpdate(ConditionType.MOVING, "True", move.step, message)
        has_vm = bool(self._observed and self._observed.has_vm)
        return move_plan.advance(status, progress, has_vm, ctx.options.move_patience, self._now)

    def _begin_if_wanted(self) -> SandboxStatus:
        ctx, sandbox, now = self._ctx, self._sandbox, self._now
        self._wait_if_unsure_of_parking()
        cause = move_plan.cause_to_move(sandbox, self._observed, ctx.is_draining(self._node))
        only = move_plan.requested_node(sandbox) if cause is MoveCause.REQUEST else None
        if cause and only == self._node:
            return move_plan.finish(move_plan.begin(sandbox, cause, only, False, now), now)
        try:
            if cause:
                return self._begin(cause, only)
        except WaitError as error:
            problem = error.problem
            if problem and problem.reason == Reason.QUEUED:
                self._seen.moving = (
                    conditions.cannot_move(problem) if cause is not MoveCause.CANNOT_START else None
                )
                return sandbox.status
            if problem and cause is MoveCause.REQUEST:
                return move_plan.give_up(move_plan.begin(sandbox, cause, None, False, now), problem, now)
            if problem and cause is MoveCause.DRAIN:
                parks = problem.reason == Reason.UNSCHEDULABLE and self._can_park()
                self._seen.moving = parking.PARKING if parks else conditions.cannot_move(problem)
        self._release_turn_and_room()
        return sandbox.status

    def _wait_if_unsure_of_parking(self) -> None:
        """A new operator must not resume it only because it has yet to hear of the drain or the bucket."""
        ctx, moving = self._ctx, self._sandbox.status.condition(ConditionType.MOVING)
        if moving and moving.reason == Reason.PARKING:
            is_reading = ctx.catalog and not (ctx.catalog.is_loaded or ctx.catalog.problem)
            if is_reading or ctx.guards.pods is None or not ctx.nodes.has_heard_from_all():
                ctx.queue.add_within(self._key, _STARTUP_POLL_SECONDS)
                raise WaitError

    def _can_park(self) -> bool:
        self._ctx.cache.subscribe(self._key, to=BUCKET)
        self._ctx.cache.subscribe(self._key, to=ANY_NODE)
        observed, is_allowed = self._observed, durability_of(self._sandbox) is not Durability.NODE
        if not observed or (observed.problem and observed.problem.stalled and observed.has_content):
            return False
        return is_allowed and parking.is_way_out(self._ctx, self._node, observed)

    def _release_turn_and_room(self) -> None:
        if self._ctx.move_turns.release(self._key):
            for node, agent in self._ctx.nodes.agents.items():
                if node != self._node:
                    agent.inventory.unreserve(self._sandbox.metadata.uid)

    def _begin(self, cause: MoveCause, only: str | None) -> SandboxStatus:
        """Raise a WaitError that says why, if it cannot begin now."""
        ctx, sandbox, last = self._ctx, self._sandbox, self._sandbox.status.move
        if why := why_too_old([Feature.TRAVEL], ctx.nodes.agents[self._node].inventory.features):
            raise WaitError(Reason.NODE_OUTDATED, f"{self._node} is {why}. Upgrade that node agent.")
        due = move_plan.next_try_at(last) if cause is not MoveCause.REQUEST else None
        if last and due and due > self._now:
            ctx.queue.add_within(self._key, (due - self._now).total_seconds())
            raise WaitError(last.reason, f"{last.message} It is tried again at {due:%Y-%m-%dT%H:%M:%SZ}.")
        if any(
            each.is_disposable
            for node, each in ctx.nodes.copies(sandbox.metadata.uid).items()
            if node != self._node
        ):
            raise WaitError
        if cause is MoveCause.CANNOT_START and not (self._observed and self._observed.has_content):
            only = self._node_of_source()
        to, discards, load = scheduling.choose_destination(ctx, sandbox, self._observed, cause, only)
        if not ctx.move_turns.ask(self._key, self._node):
            raise WaitError(Reason.QUEUED, f"Other sandboxes are leaving {self._node} first.")
        ctx.nodes.agents[to].inventory.reserve(sandbox.metadata.uid, load)
        return move_plan.begin(sandbox, cause, to, discards, self._now)

    def _node_of_source(self) -> str:
        """Where a copy can start without any transfer."""
        body = self._ctx.cache.get(key) if (key := source.key_of(self._sandbox)) else None
        if not body or not (node := node_of(parse(body))):
            raise WaitError
        return node

    async def _drive(self, move: Move) -> Progress:
        observed = self._observed
        if move.step in (MoveStep.STARTING, MoveStep.RETURNING):
            if not has_data(self._sandbox):
                return Progress(is_complete=True)
            if not observed or observed.replica or not is_current(self._sandbox, observed):
                return Progress()
            # Whatever else it may wait for has nothing to do with the move.
            is_resuming = observed.phase is Phase.RESUMING and not (observed.problem or observed.needs)
            return Progress(is_complete=not is_resuming, text=observed.progress)
        assert move.to_node
        self._ctx.cache.subscribe(self._key, to=node_key(move.to_node))
        replica = await self._replica(move.to_node)
        if move.step is MoveStep.COPYING:
            return await self._copy(move, replica, move.to_node)
        return await self._hand_over(replica, move.to_node)

    async def _replica(self, to: str) -> ObservedSandbox | None:
        """It is asked for at the start, so that it holds the room and is ready when the guest is paused."""
        target, observed = transit.agent_on(self._ctx, to), self._observed
        replica = target.inventory.sandboxes.get(self._sandbox.metadata.uid)
        if not replica and observed and observed.size:
            await target.send(Kind.SANDBOX, replica_state(self._sandbox, observed.size))
        return replica if replica and replica.epoch == epoch_of(self._sandbox) + 1 else None

    async def _copy(self, move: Move, replica: ObservedSandbox | None, to: str) -> Progress:
        observed = self._observed
        # Nothing is done to the guest until the target has found room for it.
        if replica and replica.problem and not replica.needs_ticket:
            return Progress(problem=replica.problem)
        if observed and observed.has_content and not (replica and replica.needs_ticket):
            return Progress()
        is_running = observed and observed.has_vm and observed.phase is not Phase.CREATING
        if not (observed and is_running and has_data(self._sandbox)) or move.discards_memory:
            return Progress(is_complete=True)
        if not (pin := await transit.carry(self._ctx, self._sandbox, self._sandbox, to)):
            return Progress()
        # A pause would cut short the hook that follows the first pass.
        is_in_hook = observed.phase is Phase.RESUMING and not observed.problem
        return Progress(pin.replica and transit.is_sound(pin) and not is_in_hook, pin.problem, pin.progress)

    async def _hand_over(self, replica: ObservedSandbox | None, to: str) -> Progress:
        observed = self._observed
        if not observed or not is_current(self._sandbox, observed):
            return Progress()
        if not observed.can_leave:
            return Progress(problem=observed.problem, text=observed.progress)
        if not observed.has_content or (replica and replica.has_content):
            return Progress(is_complete=True)
        if replica and replica.needs_ticket:
            await transit.send_ticket(self._ctx, replica, to, self._node)
        return Progress(problem=replica.problem, text=replica.progress) if replica else Progress()


def events(before: Sandbox, after: Sandbox) -> Iterator[Event]:
    was, now = before.status.move, after.status.move
    if not now or now.is_under_way or not now.ended_at or (was and was.ended_at == now.ended_at):
        return
    metrics.MOVES.labels(now.cause, now.step).inc()
    if now.paused_at:
        metrics.MOVE_DOWNTIME.observe((now.ended_at - now.paused_at).total_seconds())
    if now.step is MoveStep.FAILED:
        yield Event("Warning", "MoveFailed", f"It stays on {now.from_node}. {now.reason}: {now.message}")
    elif now.to_node != now.from_node:
        metrics.MOVE_SECONDS.observe((now.ended_at - now.started_at).total_seconds())
        yield Event("Normal", "Moved", f"Moved from {now.from_node} to {now.to_node}.")
