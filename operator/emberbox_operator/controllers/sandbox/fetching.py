"""Brings the source of a fork or restore to the node where that was placed."""

from emberbox_api.checkpoint import Checkpoint
from emberbox_api.sandbox import Sandbox
from emberbox_api.status import Reason
from emberbox_node.wire import Source
from emberbox_operator.controllers.common import transit
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.controllers.common.desired import common_state, source_of
from emberbox_operator.controllers.common.objects import Placed, node_of, transit_uid
from emberbox_operator.runtime.errors import StallError, WaitError
from emberbox_operator.runtime.keys import key_of, node_key


async def bring_source(ctx: Context, sandbox: Sandbox, parent: Placed, node: str) -> Source:
    """Return what the agent is to copy. It waits by itself while that is on its way."""
    if (home := node_of(parent)) in (node, None):
        return source_of(parent)
    assert home
    ctx.cache.subscribe(key_of(sandbox), to=node_key(home))
    if not ctx.nodes.agents[node].inventory.can_travel:
        raise WaitError(
            Reason.NODE_OUTDATED, f"Its source is now on {home}. Upgrade the node agent on {node}."
        )
    if not ctx.nodes.reachable(home):
        raise WaitError(Reason.SOURCE_NOT_READY, f"Its source is on {home}, which does not answer.")
    if isinstance(parent, Checkpoint):
        await transit.ask_for_replica(ctx, common_state(parent, Source()), node)
        return source_of(parent)
    pin = await transit.carry(ctx, sandbox, parent, node)
    if pin and not pin.replica and (problem := pin.problem):
        raise (StallError if problem.stalled else WaitError)(problem.reason, problem.message)
    return Source(checkpoint=transit_uid(sandbox))
