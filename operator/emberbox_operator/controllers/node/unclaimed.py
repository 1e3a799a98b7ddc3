"""Finds orphans: what a node has for an object that has vanished, as when someone removes its finalizer.

An orphan may be days of work, so it is paused and reported, and never deleted from here. Only replicas and
the pins of a finished transfer are, unless they are all that is left of a Checkpoint.
"""

import logging

from emberbox_api.kube import resource_path
from emberbox_api.names import Kind
from emberbox_api.sandbox import Sandbox
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.controllers.common.objects import has_uid, transit_uid
from emberbox_operator.runtime.events import Event
from emberbox_operator.runtime.keys import ANY_NODE, Key

log = logging.getLogger(__name__)

_SOURCE_CHECK_SECONDS = 5


async def reconcile(ctx: Context, unclaimed_key: Key) -> None:
    _, node, uid = unclaimed_key
    agent = ctx.nodes.connect(node)
    observed = agent.inventory.get(uid) if agent else None
    if not agent or not observed or observed.orphaned:
        return
    if observed.serves:
        key = Key(Kind.SANDBOX, observed.namespace, observed.name)
        body = ctx.watch(unclaimed_key, key)
        has_source = observed.replica or observed.source.sandbox in agent.inventory.sandboxes
        if body and has_source and transit_uid(Sandbox.model_validate(body)) == uid:
            ctx.queue.add(key)
            ctx.queue.add_within(unclaimed_key, _SOURCE_CHECK_SECONDS)
        else:
            await agent.client.evict(uid, observed.epoch)
        return
    kind = Kind.SANDBOX if uid in agent.inventory.sandboxes else Kind.CHECKPOINT
    key = Key(kind, observed.namespace, observed.name)
    if has_uid(ctx.cache.get(key), uid):
        return
    # The cache can lag, so the API server decides.
    if has_uid(await ctx.kube.find(resource_path(kind, key.namespace, key.name)), uid):
        return
    copies = ctx.nodes.copies(uid).values()
    is_last = (
        kind is Kind.CHECKPOINT
        and observed.has_content
        and all(each.replica and not each.orphaned for each in copies)
    )
    if observed.replica and is_last and not ctx.nodes.has_heard_from_all():
        ctx.cache.subscribe(unclaimed_key, to=ANY_NODE)
    elif observed.replica and not is_last:
        await agent.client.evict(uid, observed.epoch)
    elif await agent.client.orphan(uid):
        message = f"{key} has no object any more. Its data is kept for `kubectl sandbox recover`."
        log.warning("on %s: %s", node, message)
        ctx.events.record_for_node(node, Event("Warning", "Orphaned", message))
