"""Finds a node for a sandbox. The choice itself is made by `scheduling/placement.py`."""

import random
import time
from dataclasses import replace

from emberbox_api.checkpoint import Checkpoint
from emberbox_api.durability import Durability
from emberbox_api.machine import EffectiveResources
from emberbox_api.move import MoveCause
from emberbox_api.network import Egress, Network
from emberbox_api.sandbox import OnMemoryLoss, Sandbox, State
from emberbox_api.status import Reason
from emberbox_node.affinity import in_build_order
from emberbox_node.wire import Feature, ObservedSandbox, Size
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.controllers.common.inheritance import egress_as_copy_of, own_egress
from emberbox_operator.controllers.common.objects import Placed, epoch_of, node_of, uid_on_node
from emberbox_operator.controllers.sandbox import building
from emberbox_operator.controllers.sandbox.desired import is_canary
from emberbox_operator.runtime.errors import WaitError
from emberbox_operator.runtime.keys import ANY_NODE, key_of, node_key
from emberbox_operator.scheduling import features, placement
from emberbox_operator.scheduling.placement import NodeInfo
from emberbox_operator.scheduling.sizes import largest_size


def node_that_has(ctx: Context, sandbox: Sandbox) -> str | None:
    """Return the node that has the sandbox already, which its status may not name after a restore of etcd."""
    if not sandbox.status.conditions:
        return None
    _wait_for_connections(ctx, sandbox)
    copies = ctx.nodes.copies(sandbox.metadata.uid).items()
    return next((node for node, each in copies if not each.replica and each.epoch >= epoch_of(sandbox)), None)


def choose_node(ctx: Context, sandbox: Sandbox, parent: Placed | None) -> str:
    """Return the best node for a new sandbox, and reserve room there."""
    egress = egress_as_copy_of(sandbox, parent) if parent else own_egress(sandbox)
    request = _request(ctx, sandbox, egress, parent.status.resources if parent else None)
    if parent and parent.credentials and sandbox.spec.credentials is None:
        request = replace(request, features=[*request.features, Feature.CREDENTIALS])
    if needs := features.needed_to_build(building.template_of(ctx, sandbox)):
        is_open = (
            name for name, each in ctx.nodes.known.items() if each.takes_sandboxes and not each.cordoned
        )
        preferred = in_build_order(sandbox.metadata.namespace, is_open)[:1]
        request = replace(request, features=[*request.features, *needs], with_data=preferred)
    if parent and (home := node_of(parent)):
        return _choose_for_copy(ctx, sandbox, parent, replace(request, home=home, is_travelling=True), home)
    return _reserve(ctx, sandbox, _best(ctx, sandbox, _without_copy(ctx, sandbox), request), request)


def choose_for_parked(ctx: Context, sandbox: Sandbox) -> str:
    """Return the node that is to download a parked sandbox, and reserve room there."""
    status = sandbox.status
    request = _request(ctx, sandbox, status.network.egress if status.network else None, status.resources)
    needs = status.checkpoint.compatibility if status.checkpoint else None
    keeps_memory = needs and not (status.parked and status.parked.discards_memory)
    request = replace(
        request,
        features=[*request.features, Feature.BUCKET],
        node_class=needs.node_class if needs and keeps_memory else None,
        needs_vm=sandbox.spec.state is State.RUNNING and not status.hold,
    )
    taken, nodes = ctx.nodes.copies(sandbox.metadata.uid), _without_copy(ctx, sandbox)
    may_discard = sandbox.spec.on_memory_loss is OnMemoryLoss.COLD_BOOT and not taken
    if may_discard and not placement.may_have_class(nodes, ctx.nodes.inventories(), request):
        request = replace(request, node_class=None)
    try:
        return _reserve(ctx, sandbox, _best(ctx, sandbox, nodes, request), request)
    except WaitError as error:
        if stale := next((node for node, each in taken.items() if each.orphaned), None):
            message = f"No node can take it. {stale} has an old copy: run `kubectl sandbox gc --orphans`."
            raise WaitError(Reason.UNSCHEDULABLE, message) from error
        if taken:
            message = f"It waits for {', '.join(taken)} to drop an earlier copy."
            raise WaitError(Reason.TRANSFERRING, message) from error
        raise


def choose_destination(
    ctx: Context, sandbox: Sandbox, observed: ObservedSandbox | None, cause: MoveCause, only: str | None
) -> tuple[str, bool, Size]:
    """Return the node to move to, whether the move costs the sandbox its memory, and its load there."""
    status, is_new = sandbox.status, not (observed and observed.has_content)
    is_stuck = cause is MoveCause.CANNOT_START
    is_to_run = sandbox.spec.state is State.RUNNING and not status.hold
    request = replace(
        _request(ctx, sandbox, status.network.egress if status.network else None, status.resources),
        node_class=observed.node_class if observed and not is_canary(sandbox) else None,
        is_travelling=True,
        is_move=True,
        needs_vm=None if is_new else is_to_run or is_stuck,
        last_choice=status.move.to_node if status.move and status.move.failures else None,
    )
    others = (each for each in _without_copy(ctx, sandbox) if each.name != status.node_name)
    nodes = [each for each in others if only in (None, each.name)]
    if not any(each.takes_sandboxes for each in nodes):
        which = f"There is no Node {only} that" if only else "No other node"
        raise WaitError(Reason.UNSCHEDULABLE, f"{which} takes sandboxes.")
    discards = bool(
        request.node_class and sandbox.spec.on_memory_loss is OnMemoryLoss.COLD_BOOT and not is_stuck
    )
    if discards := discards and not placement.may_have_class(nodes, ctx.nodes.inventories(), request):
        request = replace(request, node_class=None)
    return _best(ctx, sandbox, nodes, request), discards, request.load


def _without_copy(ctx: Context, sandbox: Sandbox) -> list[NodeInfo]:
    """A node that still has an earlier copy must remove that first."""
    taken = ctx.nodes.copies(sandbox.metadata.uid)
    return [each for each in ctx.nodes.known.values() if each.name not in taken]


def _request(
    ctx: Context, sandbox: Sandbox, egress: Egress | None, resources: EffectiveResources | None
) -> placement.Request:
    guest = sandbox.spec.model_copy(
        update={"network": Network(egress=egress), "credentials": sandbox.credentials}
    )
    needs = features.needed(guest, ctx.nodes.addresses.public)
    if ctx.catalog and sandbox.spec.durability is Durability.BUCKET:
        needs.append(Feature.BUCKET)
    return placement.Request(sandbox.spec, largest_size(sandbox, resources), needs)


def _choose_for_copy(
    ctx: Context, sandbox: Sandbox, parent: Placed, request: placement.Request, home: str
) -> str:
    """The source's own node is the last resort for a fork, which is then made at once and waits for room."""
    ctx.cache.subscribe(key_of(sandbox), to=node_key(home))
    agent, uid = ctx.nodes.reachable(home), uid_on_node(parent)
    if agent and agent.inventory.can_travel:
        if isinstance(parent, Checkpoint):
            needs, with_data = parent.status.compatibility, set(ctx.nodes.copies(uid))
            request = replace(request, node_class=needs.node_class if needs else None, with_data=with_data)
        elif observed := agent.inventory.sandboxes.get(uid):
            request = replace(request, node_class=observed.node_class, with_data=[home])
        try:
            return _reserve(ctx, sandbox, _best(ctx, sandbox, _without_copy(ctx, sandbox), request), request)
        except WaitError:
            if isinstance(parent, Checkpoint) or placement.why_unfit(
                ctx.nodes.known[home], agent.inventory, request
            ):
                raise
    _wait_for_connections(ctx, sandbox)
    if info := ctx.nodes.known.get(home):
        placement.check_source_node(info, agent.inventory if agent else None, request)
    return home


def _best(ctx: Context, sandbox: Sandbox, nodes: list[NodeInfo], request: placement.Request) -> str:
    # An earlier reconcile may have reserved room, and then failed to write the status.
    for agent in ctx.nodes.agents.values():
        agent.inventory.unreserve(sandbox.metadata.uid)
    start = random.randrange(len(nodes) or 1)
    try:
        return placement.choose(
            nodes[start:] + nodes[:start], ctx.nodes.inventories(), request, time.monotonic()
        )
    except WaitError:
        _wait_for_connections(ctx, sandbox)
        ctx.cache.subscribe(key_of(sandbox), to=ANY_NODE)
        raise


def _reserve(ctx: Context, sandbox: Sandbox, node: str, request: placement.Request) -> str:
    ctx.nodes.agents[node].inventory.reserve(sandbox.metadata.uid, request.load)
    return node


def _wait_for_connections(ctx: Context, sandbox: Sandbox) -> None:
    """Conclude nothing from the silence of an agent that is still being connected to."""
    if ctx.nodes.is_connecting():
        ctx.cache.subscribe(key_of(sandbox), to=ANY_NODE)
        raise WaitError
