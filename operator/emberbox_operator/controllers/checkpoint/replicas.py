"""A Checkpoint's copies. One node has the original. Replicas elsewhere are a cache, and can replace it."""

import logging
from collections.abc import Callable, Mapping

from emberbox_api.checkpoint import Checkpoint
from emberbox_api.names import Kind
from emberbox_api.status import ConditionType, Reason
from emberbox_node.client import AgentCallError
from emberbox_node.wire import Feature, ObservedCheckpoint, Problem, Source
from emberbox_operator.controllers.common import conditions, source, transit
from emberbox_operator.controllers.common.conditions import ConditionUpdate
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.controllers.common.desired import common_state, warm_guests_of
from emberbox_operator.controllers.common.objects import is_template, node_of, uid_on_node
from emberbox_operator.runtime.keys import ANY_NODE, key_of, node_key
from emberbox_operator.scheduling import placement
from emberbox_operator.scheduling.features import why_too_old

log = logging.getLogger(__name__)


def best_home(
    checkpoint: Checkpoint,
    pins: Mapping[str, ObservedCheckpoint],
    is_draining: Callable[[str], bool],
    preferred: str | None = None,
) -> str | None:
    """Return the node that should have the original, of those that answer and have a sound copy."""

    def rank(node: str) -> tuple[bool, ...]:
        cannot_restore, must_go = bool(pins[node].differences), is_draining(node)
        # A template can go to a node of another class, since it is then built again.
        first = (must_go, cannot_restore) if is_template(checkpoint) else (cannot_restore, must_go)
        return *first, node != preferred, node != node_of(checkpoint)

    return min((node for node, pin in pins.items() if _is_whole(checkpoint, pin)), key=rank, default=None)


def nodes_after_election(ctx: Context, checkpoint: Checkpoint) -> list[str] | None:
    """Return `status.nodes`, with another node first if that should have the original."""
    nodes = checkpoint.status.nodes
    if not nodes or not checkpoint.status.digests:
        return nodes
    agent = ctx.nodes.connect(nodes[0])
    if agent and not (agent.up or agent.error):
        return nodes
    pins = transit.pins(ctx, uid_on_node(checkpoint))
    home = best_home(checkpoint, pins, ctx.is_draining, _node_of_its_sandbox(ctx, checkpoint))
    if not home and not agent:
        home = next((each for each in nodes if each in ctx.nodes.known), None)
    return [home, *(each for each in nodes if each != home)] if home else nodes


class Replicas:
    """For a Checkpoint whose original is sound, and known to its node as the original."""

    def __init__(self, ctx: Context, checkpoint: Checkpoint, home: str, original: ObservedCheckpoint) -> None:
        self._ctx, self._checkpoint, self._home, self._original = ctx, checkpoint, home, original
        self._pins = {node: pin for node, pin in transit.pins(ctx, original.uid).items() if node != home}
        self._desired = common_state(checkpoint, Source()).model_copy(
            update={"warm": warm_guests_of(checkpoint)}
        )

    def nodes(self) -> list[str]:
        """The others that have a copy. One that does not answer is taken to have what it had."""
        nodes, listed = self._ctx.nodes, self._checkpoint.status.nodes or ()
        silent = [each for each in listed if each in nodes.known and not nodes.reachable(each)]
        return sorted(
            [*silent, *(node for node, pin in self._pins.items() if _is_whole(self._checkpoint, pin))]
        )

    async def tend(self) -> ConditionUpdate | None:
        """Make the replicas that are wanted, and remove those that are not. Return the condition Moving."""
        ctx, key, moving = self._ctx, key_of(self._checkpoint), None
        for node in {*self._pins, *(self._checkpoint.status.nodes or ())}:
            ctx.cache.subscribe(key, to=node_key(node))
        wanted = set()
        if prefetch := self._checkpoint.spec.prefetch:
            wanted = set(self._keepers(self._node_class(), prefetch.node_selector))
        followed = _node_of_its_sandbox(ctx, self._checkpoint)
        if followed and followed != self._home:
            wanted |= {followed} & set(self._keepers(self._node_class()))
        if ctx.is_draining(self._home):
            successor, moving = self._successor()
            wanted |= {successor} if successor else set()
        try:
            for node, pin in self._pins.items():
                await self._demote_or_evict(node, pin, node in wanted)
            if ctx.nodes.agents[self._home].inventory.can_travel:
                for node in wanted - {self._home}:
                    await transit.ask_for_replica(ctx, self._desired, node)
                await transit.feed_replicas(ctx, self._original)
        except AgentCallError as error:
            log.warning("its copies must wait: %s", error)
            ctx.queue.add_within(key, transit.RETRY_SECONDS)
        return moving or self._progress()

    async def _demote_or_evict(self, node: str, pin: ObservedCheckpoint, is_wanted: bool) -> None:
        agent = transit.agent_on(self._ctx, node)
        is_damaged = pin.has_content and not _is_whole(self._checkpoint, pin)
        if not pin.replica and pin.stored and pin.stored.digests != self._checkpoint.status.digests:
            # Another capture, which a restore of etcd has made the status forget.
            if not pin.orphaned:
                await agent.client.orphan(pin.uid)
        elif not pin.replica or (pin.warm != self._desired.warm and Feature.WARM in agent.inventory.features):
            changes = {"replica": True, "revision": max(pin.revision, self._desired.revision)}
            await agent.send(Kind.CHECKPOINT, self._desired.model_copy(update=changes))
        elif is_damaged or self._ctx.is_draining(node) or (pin.unused and not is_wanted):
            await agent.client.evict(pin.uid, pin.epoch)

    def _successor(self) -> tuple[str | None, ConditionUpdate]:
        """The node that takes the original from one that is being drained."""
        if why := why_too_old([Feature.TRAVEL], self._ctx.nodes.agents[self._home].inventory.features):
            message = f"{self._home} is {why}. Upgrade that node agent."
            return None, conditions.cannot_move(Problem(reason=Reason.NODE_OUTDATED, message=message))
        keepers = self._keepers(needed := self._node_class())
        if not keepers and is_template(self._checkpoint):
            keepers = self._keepers(None)
        if not keepers:
            message = f"No other node{f' of class {needed}' if needed else ''} takes sandboxes."
            return None, conditions.cannot_move(Problem(reason=Reason.UNSCHEDULABLE, message=message))
        problems = {node: pin.problem for node, pin in self._pins.items() if pin.problem}
        # A transfer that has begun goes on. One that fails is tried again, but so is the next node.
        node = min(keepers, key=lambda each: (each in problems, each not in self._pins))
        if problem := problems.get(node):
            return node, conditions.cannot_move(problem)
        text = self._pins[node].progress if node in self._pins else ""
        return node, ConditionUpdate(ConditionType.MOVING, "True", "Copying", f"To {node}. {text}".strip())

    def _progress(self) -> ConditionUpdate | None:
        """Of the first node that is still getting its copy."""
        for node, pin in self._pins.items():
            if not pin.has_content and (problem := pin.problem):
                return conditions.cannot_move(
                    problem.model_copy(update={"message": f"To {node}: {problem.message}"})
                )
            if not pin.has_content and pin.progress:
                return ConditionUpdate(ConditionType.MOVING, "True", "Copying", f"To {node}. {pin.progress}")
        return None

    def _node_class(self) -> str | None:
        """One that its own node cannot restore is no worse off anywhere else."""
        needs = self._checkpoint.status.compatibility
        return needs.node_class if needs and not self._original.differences else None

    def _keepers(self, node_class: str | None, selector: Mapping[str, str] | None = None) -> list[str]:
        nodes = self._ctx.nodes
        self._ctx.cache.subscribe(key_of(self._checkpoint), to=ANY_NODE)
        return placement.keepers(nodes.known.values(), nodes.inventories(), node_class, selector)


def _node_of_its_sandbox(ctx: Context, checkpoint: Checkpoint) -> str | None:
    """A point of history follows its sandbox."""
    key = source.key_of(checkpoint) if checkpoint.point_cause else None
    body = ctx.watch(key_of(checkpoint), key) if key else None
    return body["status"].get("nodeName") if body else None


def _is_whole(checkpoint: Checkpoint, pin: ObservedCheckpoint) -> bool:
    return transit.is_sound(pin) and bool(pin.stored and pin.stored.digests == checkpoint.status.digests)
