"""Finds orphans: what a node has for an object that has vanished, as when someone removes its finalizer.

An orphan may be days of work, so it is paused and reported, and never deleted from here. Only replicas and
the pins of a finished transfer are, since they never had the only copy of anything.
"""

import logging

from emberbox_api.kube import Json, resource_path
from emberbox_api.names import Kind
from emberbox_api.sandbox import Sandbox
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.controllers.common.objects import parse, transit_uid, uid_on_node
from emberbox_operator.runtime.events import Event
from emberbox_operator.runtime.keys import Key

log = logging.getLogger(__name__)

_SOURCE_CHECK_SECONDS = 5


async def reconcile(ctx: Context, orphan_key: Key) -> None:
    _, node, uid = orphan_key
    agent = ctx.nodes.connect(node)
    observed = agent.inventory.get(uid) if agent else None
    if not agent or not observed or observed.orphaned:
        return
    if observed.serves:
        key = Key(Kind.SANDBOX, observed.namespace, observed.name)
        body = ctx.watch(orphan_key, key)
        has_source = observed.replica or observed.source.sandbox in agent.inventory.sandboxes
        if body and has_source and transit_uid(Sandbox.model_validate(body)) == uid:
            ctx.queue.add(key)
            ctx.queue.add_within(orphan_key, _SOURCE_CHECK_SECONDS)
        else:
            await agent.client.evict(uid, observed.epoch)
        return
    kind = Kind.SANDBOX if uid in agent.inventory.sandboxes else Kind.CHECKPOINT
    key = Key(kind, observed.namespace, observed.name)
    if _has_uid(ctx.cache.get(key), uid):
        return
    # The cache can lag, so the API server decides.
    if _has_uid(await ctx.kube.find(resource_path(kind, key.namespace, key.name)), uid):
        return
    if observed.replica:
        await agent.client.evict(uid, observed.epoch)
    elif await agent.client.orphan(uid):
        message = f"{key} has no object any more. Its data is kept until `kubectl sandbox gc --orphans`."
        log.warning("on %s: %s", node, message)
        ctx.events.record_for_node(node, Event("Warning", "Orphaned", message))


def _has_uid(body: Json | None, uid: str) -> bool:
    """Every sandbox comes here when an operator starts, so sandboxes are not parsed."""
    if not body:
        return False
    return bool(
        uid == (body["metadata"]["uid"] if body["kind"] == Kind.SANDBOX else uid_on_node(parse(body)))
    )
