"""When a Checkpoint is left to the bucket, and where it comes back to."""

from emberbox_api.checkpoint import Checkpoint, CheckpointStatus
from emberbox_api.status import Reason
from emberbox_node.wire import Feature
from emberbox_operator.bucket.heads import Head
from emberbox_operator.controllers.checkpoint import replicas
from emberbox_operator.controllers.common import parking, transit
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.controllers.common.objects import is_template, node_of, uid_on_node
from emberbox_operator.runtime.errors import WaitError
from emberbox_operator.runtime.keys import ANY_NODE, key_of
from emberbox_operator.scheduling import placement


def parked(checkpoint: Checkpoint, head: Head) -> CheckpointStatus:
    return checkpoint.status.model_copy(update=parking.parked_fields(checkpoint, head) | {"nodes": None})


async def status_after_loss(ctx: Context, checkpoint: Checkpoint) -> CheckpointStatus:
    """Park it if no node will give it back, or if its status has forgotten that it was captured."""
    status, catalog = checkpoint.status, ctx.catalog
    if not (node := node_of(checkpoint)):
        head = catalog.head(uid_on_node(checkpoint)) if catalog and not status.parked else None
    else:
        pin = transit.pins(ctx, uid_on_node(checkpoint)).get(node)
        is_turned_back = status.parked and ctx.is_draining(node) and not (pin and pin.has_content)
        is_leaving = is_turned_back or await parking.why_lost(ctx, checkpoint)
        head = parking.head_if_any(ctx, checkpoint) if is_leaving else None
    return parked(checkpoint, head) if head else status


def status_with_copy(ctx: Context, checkpoint: Checkpoint) -> CheckpointStatus:
    """For one that is parked. A copy that a node still has is used, unless the bucket can replace it."""
    uid, catalog = uid_on_node(checkpoint), ctx.catalog
    home = replicas.best_home(checkpoint, transit.pins(ctx, uid), ctx.is_draining)
    is_replaceable = catalog and catalog.is_usable and catalog.sound_head(uid)
    if home and (not is_replaceable or (parking.must_return(ctx, checkpoint) and not ctx.is_draining(home))):
        return checkpoint.status.model_copy(update={"nodes": [home]})
    return checkpoint.status


async def evict_copies(ctx: Context, checkpoint: Checkpoint, head: Head) -> None:
    if not (ctx.catalog and (pins := transit.pins(ctx, head.uid)) and ctx.catalog.is_verified(head)):
        return
    for node, pin in pins.items():
        if pin.replica or not pin.has_content or pin.rested_at == head.rested_at:
            await transit.agent_on(ctx, node).client.evict(pin.uid, pin.epoch, head.rested_at)


def is_beyond_the_bucket(ctx: Context, checkpoint: Checkpoint) -> bool:
    """Whether a parked Checkpoint has turned out to be damaged there."""
    uid, catalog = uid_on_node(checkpoint), ctx.catalog
    pins = transit.pins(ctx, uid).values()
    if any(each.has_content for each in pins):
        return False
    has_failed = any(each.problem and each.problem.reason == Reason.BUCKET_CORRUPT for each in pins)
    return has_failed or bool(catalog and catalog.is_loaded and not catalog.sound_head(uid))


def next_home(ctx: Context, checkpoint: Checkpoint) -> str | None:
    """Return the node that is to download it, or None if it can stay parked."""
    needs, prefetch, is_needed = (
        checkpoint.status.compatibility,
        checkpoint.spec.prefetch,
        parking.must_return(ctx, checkpoint),
    )
    if not (is_needed or prefetch):
        return None
    ctx.cache.subscribe(key_of(checkpoint), to=ANY_NODE)
    taken = ctx.nodes.copies(uid_on_node(checkpoint))
    able = {
        name: each
        for name, each in ctx.nodes.inventories().items()
        if Feature.BUCKET in each.features and name not in taken
    }
    nodes, node_class = ctx.nodes.known.values(), needs.node_class if needs else None
    keepers = placement.keepers(nodes, able, node_class, prefetch.node_selector) if prefetch else []
    if is_needed:
        keepers += placement.keepers(nodes, able, node_class)
        # On a node of another class, a template is built again.
        keepers += placement.keepers(nodes, able, None) if is_template(checkpoint) else []
    if is_needed and not keepers:
        which = f" of class {node_class}" if node_class else ""
        raise WaitError(Reason.UNSCHEDULABLE, f"No node{which} is open to take it from the bucket.")
    return next(iter(keepers), None)
