"""A new object whose name belongs to data that was never deleted: it stalls, or is told to take that over."""

from datetime import UTC, datetime, timedelta
from typing import Any

from emberbox_api.durability import Durability
from emberbox_api.names import CLASS_LABEL, RECOVER_ANNOTATION
from emberbox_api.orphan import Orphan
from emberbox_api.sandbox import Sandbox
from emberbox_api.status import PlacedStatus, Reason
from emberbox_node.wire import ObservedSandbox
from emberbox_operator.bucket.heads import Head
from emberbox_operator.controllers.common import inheritance, parking, remains, source, uploads
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.controllers.common.desired import original_of
from emberbox_operator.controllers.common.objects import (
    Placed,
    durability_of,
    has_data,
    is_builder,
    node_of,
    uid_on_node,
)
from emberbox_operator.controllers.common.remains import Remains
from emberbox_operator.runtime.errors import StallError, WaitError
from emberbox_operator.runtime.keys import ANY_NODE, BUCKET, Key, data_key, key_of, namespace_key, orphan_key

_NEW_FOR = timedelta(minutes=5)


def next_status(ctx: Context, obj: Placed) -> PlacedStatus:
    """Return the status, with the predecessor noted if the object is to take over from one."""
    uid, key = uid_on_node(obj), key_of(obj)
    is_rebuilt = uid != obj.metadata.uid
    if node_of(obj) or has_data(obj) or obj.status.recovered_from or is_rebuilt or is_builder(obj):
        return obj.status
    wait_until_known(ctx, key, durability_of(obj))
    uids = ctx.nodes.uids_named(key) | (ctx.catalog.uids_named(key) if ctx.catalog else set())
    if remains.find(ctx, key.namespace, uid) or not (uids or key in ctx.listed_orphans):
        return obj.status
    ctx.cache.subscribe(key, to=data_key(key))
    ctx.cache.subscribe(key, to=ANY_NODE)
    found = {each: left for each in sorted(uids) if (left := remains.find(ctx, key.namespace, each))}
    # It is about to be removed, or to be paused and marked.
    if any(each.copy and not each.copy.orphaned for each in found.values()):
        raise WaitError
    for listed in ctx.listed_orphans.get(key, ()):
        body = ctx.cache.get(orphan_key(key.namespace, listed))
        if body and (why := remains.why_unknown(ctx, Orphan.model_validate(body))):
            message = (
                f"An earlier {key.kind} of this name has left data, but {why}. This waits until that changes."
            )
            raise StallError(Reason.PREDECESSOR_FOUND, message)
    if chosen := found.get(obj.metadata.annotations.get(RECOVER_ANNOTATION, "")):
        last_node = chosen.head.node if chosen.head and isinstance(obj, Sandbox) else None
        if why := remains.why_silent(ctx, last_node):
            message = f"It may still be running, and {why}. Bring that node back, or else delete its Node."
            raise StallError(Reason.PREDECESSOR_FOUND, message)
        return obj.status.model_copy(update=_succeeding(obj, chosen))
    if found:
        raise StallError(Reason.PREDECESSOR_FOUND, _message(next(iter(found.values()))))
    return obj.status


def take_over_head(ctx: Context, obj: Placed) -> None:
    """Commit the predecessor's head as the object's own, and only then give the predecessor's up."""
    if not (predecessor := obj.status.recovered_from):
        return
    key, catalog = key_of(obj), ctx.catalog
    own = catalog and catalog.head(uid_on_node(obj))
    if catalog and (theirs := catalog.head(predecessor)):
        ctx.cache.subscribe(key, to=BUCKET)
        if own:
            catalog.forget(key, predecessor)
        else:
            fields = uploads.identity(obj) | {"original": original_of(obj)}
            catalog.commit(Head.model_validate(dict(theirs) | fields))
    if not (own or node_of(obj) or has_data(obj)):
        catalog = parking.loaded_catalog(ctx, key)
        if catalog.head(predecessor):
            raise parking.waiting_for(catalog)
        raise StallError(Reason.SOURCE_NOT_FOUND, f"The data to recover is gone. Delete this {key.kind}.")


def wait_until_known(ctx: Context, key: Key, durability: Durability | None) -> None:
    """Wait until it can be told what the nodes and the bucket have."""
    catalog = ctx.catalog
    if not ctx.nodes.has_heard_from_all():
        ctx.cache.subscribe(key, to=ANY_NODE)
        raise WaitError
    _wait_for_first_reports(ctx, key)
    if not catalog or durability is Durability.NODE:
        return
    ctx.cache.subscribe(key, to=BUCKET)
    if not catalog.is_loaded and not catalog.problem:
        raise WaitError
    # Once a cluster has its Orphan objects, they stand in for the bucket during an outage.
    if not catalog.is_loaded and not catalog.was_loaded_before and (problem := catalog.problem):
        message = f"It waits, since the bucket may have data under its name. {problem.message}"
        raise WaitError(problem.reason, message)
    for uid in catalog.damaged:
        latest = catalog.latest[uid]
        if latest.namespace == key.namespace and not latest.head and not ctx.nodes.is_tracked(uid):
            message = f"{latest.damage} It may be data under this name, so restore or remove that object."
            raise StallError(Reason.BUCKET_CORRUPT, message)


def _wait_for_first_reports(ctx: Context, key: Key) -> None:
    """A new installation may have old nodes, whose agents start after the operator."""
    home = ctx.cache.get(namespace_key(ctx.options.namespace))
    installed_at = datetime.fromisoformat(home["metadata"]["creationTimestamp"]) if home else None
    if not installed_at or (left := installed_at + _NEW_FOR - datetime.now(UTC)) <= timedelta(0):
        return
    for name, agent in ctx.nodes.agents.items():
        if not agent.has_reported and CLASS_LABEL not in ctx.nodes.known[name].labels:
            ctx.cache.subscribe(key, to=ANY_NODE)
            ctx.queue.add_within(key, left.total_seconds())
            raise WaitError(
                Reason.NODE_UNREACHABLE,
                f"{name} has yet to answer, and may have data under this name. It is waited for until"
                f" {installed_at + _NEW_FOR:%Y-%m-%dT%H:%M:%SZ}.",
            )


def _succeeding(obj: Placed, chosen: Remains) -> dict[str, Any]:
    fields: dict[str, Any] = {"recovered_from": chosen.uid}
    if not isinstance(obj, Sandbox):
        return fields | {"nodes": [chosen.node] if chosen.node else None}
    if isinstance(chosen.copy, ObservedSandbox):
        # Its own rules are laid over those in force, so that nothing opens.
        key = source.key_of(obj)
        return fields | {
            "node_name": chosen.node,
            "lineage": key and inheritance.repaired_lineage(obj, key, chosen.copy),
        }
    # One that was parked cannot have run since.
    return fields | {"went_back_to": chosen.saved_at if chosen.head and chosen.head.node else None}


def _message(found: Remains) -> str:
    kind, namespace, name = found.key
    where = f"on {found.node}" if found.node else "in the bucket"
    when = f", as of {found.saved_at:%Y-%m-%dT%H:%M:%SZ}" if found.saved_at else ""
    return (
        f"An earlier {kind} of this name was never deleted, and its data is {where}{when}. To go on with"
        f" that, run: kubectl sandbox recover -n {namespace} {name}. To start anew, add --discard."
    )
