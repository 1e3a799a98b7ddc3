"""Finds a node for a sandbox that has none. The choice itself is made by `scheduling/placement.py`."""

import time

from emberbox_api.network import Network
from emberbox_api.sandbox import Sandbox
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.controllers.common.inheritance import egress_as_copy_of, own_egress
from emberbox_operator.controllers.common.objects import Placed, node_of
from emberbox_operator.runtime.errors import WaitError
from emberbox_operator.runtime.keys import ANY_NODE, key_of, node_key
from emberbox_operator.scheduling import features, placement
from emberbox_operator.scheduling.sizes import largest_size


def node_that_has(ctx: Context, sandbox: Sandbox) -> str | None:
    """Return the node that has the sandbox already, which its status may not name after a restore of etcd."""
    if not sandbox.status.conditions:
        return None
    _wait_for_connections(ctx, sandbox)
    uid = sandbox.metadata.uid
    return next((name for name, agent in ctx.nodes.agents.items() if uid in agent.inventory.sandboxes), None)


def choose_node(ctx: Context, sandbox: Sandbox, parent: Placed | None) -> str | None:
    """Return the best node for a sandbox from an image, and the source's node for a copy."""
    egress = egress_as_copy_of(sandbox, parent) if parent else own_egress(sandbox)
    size = largest_size(sandbox, parent.status.resources if parent else None)
    guest = sandbox.spec.model_copy(update={"network": Network(egress=egress)})
    request = placement.Request(sandbox.spec, size, features.needed(guest, ctx.nodes.addresses.public))
    if not parent:
        return _reserve_best_node(ctx, sandbox, request)
    if node := node_of(parent):
        ctx.cache.subscribe(key_of(sandbox), to=node_key(node))
        if info := ctx.nodes.known.get(node):
            agent = ctx.nodes.reachable(node)
            placement.check_source_node(info, agent.inventory if agent else None, request)
    return node


def _reserve_best_node(ctx: Context, sandbox: Sandbox, request: placement.Request) -> str:
    # An earlier reconcile may have reserved room, and then failed to write the status.
    for agent in ctx.nodes.agents.values():
        agent.inventory.unreserve(sandbox.metadata.uid)
    try:
        node = placement.choose(ctx.nodes.known.values(), ctx.nodes.inventories(), request, time.monotonic())
    except WaitError:
        _wait_for_connections(ctx, sandbox)
        ctx.cache.subscribe(key_of(sandbox), to=ANY_NODE)
        raise
    ctx.nodes.agents[node].inventory.reserve(sandbox.metadata.uid, request.load)
    return node


def _wait_for_connections(ctx: Context, sandbox: Sandbox) -> None:
    """Conclude nothing from the silence of an agent that is still being connected to."""
    if ctx.nodes.is_connecting():
        ctx.cache.subscribe(key_of(sandbox), to=ANY_NODE)
        raise WaitError
