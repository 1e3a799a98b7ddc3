"""What to do when more than one node reports a sandbox. The epoch says which of them has it."""

import logging

from emberbox_api.move import MoveStep
from emberbox_api.sandbox import Sandbox, SandboxStatus
from emberbox_node.client import AgentCallError
from emberbox_node.wire import Observed
from emberbox_operator.controllers.common import transit
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.controllers.common.objects import epoch_of
from emberbox_operator.runtime.keys import BUCKET, key_of

log = logging.getLogger(__name__)


async def remove_stale_copies(ctx: Context, sandbox: Sandbox, own: Observed | None) -> None:
    """`own` is the report of the node in the status."""
    for node, copy in ctx.nodes.copies(sandbox.metadata.uid).items():
        try:
            if node != sandbox.status.node_name and _is_stale(sandbox, own, node, copy):
                await _remove(ctx, node, copy)
        except AgentCallError as error:
            log.warning("an old copy stays on %s for now: %s", node, error)
            ctx.queue.add_within(key_of(sandbox), transit.RETRY_SECONDS)


async def _remove(ctx: Context, node: str, copy: Observed) -> None:
    """A copy that may have something that no other has is only paused, and kept as an orphan."""
    client, catalog = transit.agent_on(ctx, node).client, ctx.catalog
    head = catalog and catalog.sound_head(copy.uid)
    if copy.is_disposable or not copy.has_content:
        await client.evict(copy.uid, copy.epoch)
    elif catalog and head and head.rested_at == copy.rested_at:
        ctx.cache.subscribe(head.key, to=BUCKET)
        if catalog.is_verified(head):
            await client.evict(copy.uid, copy.epoch, head.rested_at)
    elif not copy.orphaned:
        await client.orphan(copy.uid)


def _is_stale(sandbox: Sandbox, own: Observed | None, node: str, copy: Observed) -> bool:
    move, epoch = sandbox.status.move, epoch_of(sandbox)
    if not copy.is_disposable:
        return copy.epoch < epoch
    if move and move.is_under_way:
        return copy.replica and (node, copy.epoch) != (move.to_node, epoch + 1)
    # The former node's copy stays until the present node has taken its own over.
    is_replaced = not copy.has_content or (own and own.has_content and not own.replica)
    return copy.replica or bool(is_replaced and copy.epoch < epoch)


def latest_epoch(ctx: Context, sandbox: Sandbox) -> SandboxStatus:
    """Return the status, corrected if a node shows that a restore of etcd has undone a move."""
    status, copies = sandbox.status, ctx.nodes.copies(sandbox.metadata.uid)
    epoch, node = max(
        ((each.epoch, node) for node, each in copies.items() if not each.replica), default=(0, "")
    )
    if epoch <= epoch_of(sandbox) or not status.node_name or not _may_be_on(ctx, sandbox, node):
        return status
    move = status.move and status.move.model_copy(update={"step": MoveStep.DONE})
    return status.model_copy(update={"node_name": node, "epoch": epoch, "move": move, "parked": None})


def _may_be_on(ctx: Context, sandbox: Sandbox, node: str) -> bool:
    """Any node can claim a sandbox. It is believed only if the node in the status has let that go."""
    own, move = sandbox.status.node_name or "", sandbox.status.move
    if node == own or own not in ctx.nodes.known:
        return True
    if not (agent := ctx.nodes.reachable(own)):
        return False
    if not (copy := agent.inventory.sandboxes.get(sandbox.metadata.uid)):
        return True
    return copy.is_leaving and (not (move and move.is_under_way) or node == move.to_node)
