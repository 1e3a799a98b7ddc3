"""Keeps an Orphan object for each UID that has data and no object, and discards that data when asked to."""

from http import HTTPStatus

from emberbox_api.kube import APPLY_PATCH, Json, KubeError, orphan_path, resource_path
from emberbox_api.names import API_VERSION, DISCARD_ANNOTATION, ORPHAN_KIND, Kind
from emberbox_api.orphan import Original, Orphan, OrphanSpec
from emberbox_operator.controllers.common import remains
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.controllers.common.objects import has_uid
from emberbox_operator.controllers.common.remains import Remains
from emberbox_operator.runtime.keys import (
    ANY_NODE,
    BUCKET,
    Key,
    data_key,
    key_of_body,
    namespace_key,
    node_key,
)
from emberbox_operator.runtime.writer import AS_OPERATOR


def on_change(ctx: Context, body: Json, is_deleted: bool) -> None:
    key = key_of_body(body)
    named = Key(body["spec"]["kind"], key.namespace, body["spec"]["name"])
    listed = ctx.listed_orphans.pop(named, set()) - {key.name}
    if listed := listed if is_deleted else listed | {key.name}:
        ctx.listed_orphans[named] = listed
    ctx.cache.notify(data_key(named))
    ctx.queue.add(key)


async def reconcile(ctx: Context, key: Key) -> None:
    orphan = Orphan.model_validate(body) if (body := ctx.cache.get(key)) else None
    found = remains.find(ctx, key.namespace, key.name)
    is_claimed = bool(found and has_uid(ctx.cache.get(found.key), found.uid))
    if not orphan and (is_claimed or not found):
        return
    nodes = {orphan.spec.node if orphan else None, found.node if found else None}
    for subject in (BUCKET, namespace_key(key.namespace), *map(node_key, filter(None, nodes))):
        ctx.cache.subscribe(key, to=subject)
    if not ctx.nodes.has_heard_from_all():
        ctx.cache.subscribe(key, to=ANY_NODE)
    elif orphan and not is_claimed and remains.why_unknown(ctx, orphan):
        return
    elif is_claimed or not found:
        await _delete(ctx, key)
    elif orphan and orphan.metadata.annotations.get(DISCARD_ANNOTATION) == "true":
        await _discard(ctx, found)
    elif not found.copy or found.copy.orphaned:
        await _write(ctx, key, found, orphan)


async def _has_object(ctx: Context, found: Remains) -> bool:
    """The cache can lag, so the API server decides before anything is written."""
    kind, namespace, name = found.key
    return has_uid(await ctx.kube.find(resource_path(Kind(kind), namespace, name)), found.uid)


async def _discard(ctx: Context, found: Remains) -> None:
    """The bucket's copy goes first, so that the Orphan never falls back to an older state."""
    if await _has_object(ctx, found) or (ctx.catalog and not ctx.catalog.forget(found.key, found.uid)):
        return
    for node in ctx.nodes.copies(found.uid):
        await ctx.nodes.agents[node].client.delete(found.uid)


async def _write(ctx: Context, key: Key, found: Remains, orphan: Orphan | None) -> None:
    namespace = ctx.cache.get(namespace_key(key.namespace))
    if not namespace or "deletionTimestamp" in namespace["metadata"]:
        return
    fields = {"kind": found.key.kind, "name": found.key.name, "phase": found.phase, "node": found.node}
    spec = OrphanSpec.model_validate(fields | {"saved_at": found.saved_at})
    if orphan and orphan.spec.model_copy(update={"original": None}) == spec:
        return
    if await _has_object(ctx, found):
        return
    spec = spec.model_copy(update={"original": await _original(ctx, found)})
    body = {
        "apiVersion": API_VERSION,
        "kind": ORPHAN_KIND,
        "metadata": {"name": key.name},
        "spec": spec.to_json(),
    }
    path = f"{orphan_path(key.namespace, key.name)}{AS_OPERATOR}&force=true"
    await ctx.kube.request("PATCH", path, body, APPLY_PATCH)


async def _original(ctx: Context, found: Remains) -> Original | None:
    if found.node and (agent := ctx.nodes.reachable(found.node)) and agent.inventory.can_travel:
        return (await agent.client.details(found.uid)).original
    return found.head.original if found.head else None


async def _delete(ctx: Context, key: Key) -> None:
    try:
        await ctx.kube.request("DELETE", orphan_path(key.namespace, key.name))
    except KubeError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
