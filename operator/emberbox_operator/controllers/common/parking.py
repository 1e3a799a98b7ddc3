"""An object is parked while only the bucket has its data. This has what both kinds share of that."""

import time
from datetime import UTC, datetime, timedelta
from typing import Any

from emberbox_api.durability import Durability, Parked
from emberbox_api.status import ConditionType, Reason
from emberbox_node.tickets import BucketTicket
from emberbox_node.wire import Feature, Observed
from emberbox_operator.agents.connection import AgentConnection
from emberbox_operator.bucket.catalog import Catalog
from emberbox_operator.bucket.heads import Head
from emberbox_operator.controllers.common.conditions import ConditionUpdate
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.controllers.common.objects import Placed, durability_of, has_data, node_of, uid_on_node
from emberbox_operator.runtime.errors import StallError, WaitError
from emberbox_operator.runtime.keys import ANY_NODE, BUCKET, Key, key_of, node_key
from emberbox_operator.scheduling import placement

PARKING = ConditionUpdate(
    ConditionType.MOVING, "True", Reason.PARKING, "No other node can take it, so it is going to the bucket."
)
PARKED = "It is parked: only the bucket has it, until it is needed."

_STAYS_FOR = timedelta(minutes=1)
"""How long a source counts as needed."""


def loaded_catalog(ctx: Context, key: Key) -> Catalog:
    """For a step that cannot go on without knowing what the bucket has."""
    if not (catalog := ctx.catalog):
        raise StallError(Reason.NO_BUCKET, "Its data is in a bucket. Give the operator that bucket again.")
    ctx.cache.subscribe(key, to=BUCKET)
    if not catalog.is_loaded:
        raise waiting_for(catalog)
    return catalog


def waiting_for(catalog: Catalog) -> WaitError:
    return WaitError(catalog.problem.reason, catalog.problem.message) if catalog.problem else WaitError()


def required_head(ctx: Context, obj: Placed) -> Head:
    catalog, uid = loaded_catalog(ctx, key_of(obj)), uid_on_node(obj)
    if not (head := catalog.sound_head(uid)):
        why = catalog.damage(uid) or f"The bucket {catalog.bucket.url} has nothing of it."
        raise StallError(
            Reason.BUCKET_CORRUPT, f"{why} Restore that from a backup, or delete the {obj.kind}."
        )
    return head


def head_if_any(ctx: Context, obj: Placed) -> Head | None:
    """Wait for a bucket that has yet to be read, unless that fails and the status knows of nothing there."""
    if not (catalog := ctx.catalog) or durability_of(obj) is Durability.NODE:
        return None
    if catalog.problem and not (catalog.is_loaded or obj.status.durable_at):
        ctx.cache.subscribe(key_of(obj), to=BUCKET)
        return None
    return loaded_catalog(ctx, key_of(obj)).head(uid_on_node(obj))


def parked_fields(obj: Placed, head: Head, discards_memory: bool = False) -> dict[str, Any]:
    described = type(obj.status).model_validate(head.status)
    since = datetime.now(UTC).replace(microsecond=0)
    return {name: getattr(described, name) for name in described.model_fields_set} | {
        "parked": Parked(since=since, discards_memory=discards_memory or None),
        "durable_at": head.rested_at,
    }


async def why_lost(ctx: Context, obj: Placed) -> str | None:
    """Say why the object's node will not give its data back. Only a cluster with a bucket asks."""
    if not ctx.catalog or not (node := node_of(obj)):
        return None
    ctx.cache.subscribe(key_of(obj), to=node_key(node))
    why, uid = await ctx.nodes.why_lost(node), uid_on_node(obj)
    if (agent := ctx.nodes.reachable(node)) and has_data(obj) and not obj.status.parked:
        is_there = agent.inventory.get(uid) or uid in agent.inventory.unreadable
        why = None if is_there else f"Its data is missing on {node}"
    # After a restore of etcd, another node may turn out to have it.
    if why and not ctx.nodes.has_heard_from_all():
        ctx.cache.subscribe(key_of(obj), to=ANY_NODE)
        raise WaitError
    return why


def note_need(ctx: Context, source: Key, is_parked: bool) -> None:
    if ctx.catalog:
        ctx.needed_at[source] = datetime.now(UTC)
        if is_parked:
            ctx.queue.add(source)


def is_needed(ctx: Context, key: Key) -> bool:
    return key in ctx.needed_at and datetime.now(UTC) - ctx.needed_at[key] < _STAYS_FOR


def must_return(ctx: Context, obj: Placed) -> bool:
    return is_needed(ctx, key_of(obj)) or durability_of(obj) is Durability.NODE


def is_way_out(ctx: Context, node: str, observed: Observed) -> bool:
    """Whether a drain may park this, if no other node can take it."""
    if (
        not (ctx.catalog and ctx.catalog.is_usable)
        or Feature.BUCKET not in ctx.nodes.agents[node].inventory.features
    ):
        return False
    others = [each for each in ctx.nodes.known.values() if each.name != node]
    # Its memory would be safe in the bucket, but no node that is left could restore it.
    is_stranded = placement.only_other_classes(others, ctx.nodes.inventories(), observed.node_class)
    return not is_stranded and not any(each.problem for each in observed.uploads)


def head_to_park_at(ctx: Context, obj: Placed, observed: Observed, is_drained: bool) -> Head | None:
    """For an object that the bucket has as it is now. Return its head, if its node should now drop it."""
    eviction = ctx.evictions.get(node_of(obj) or "")
    is_evicted = eviction and eviction.uid == observed.uid and time.monotonic() - eviction.chosen_at < 60
    # It is then downloaded again.
    is_damaged = observed.problem and observed.problem.reason == Reason.CHECKPOINT_CORRUPT
    if not (is_drained or is_evicted or is_damaged) or not (catalog := ctx.catalog):
        return None
    ctx.cache.subscribe(key_of(obj), to=BUCKET)
    head = catalog.sound_head(observed.uid)
    return head if head and catalog.is_verified(head) else None


async def send_ticket(ctx: Context, obj: Placed, agent: AgentConnection, observed: Observed) -> None:
    catalog, head = loaded_catalog(ctx, key_of(obj)), required_head(ctx, obj)
    ticket = BucketTicket(
        key=catalog.keyring.for_data(head.namespace, head.key_id),
        stored=head.stored,
        epoch=observed.epoch,
        network=obj.status.network,
        trusted_programs=catalog.programs,
        discards_memory=bool(obj.status.parked and obj.status.parked.discards_memory),
    )
    await agent.client.put_ticket(observed.uid, ticket)
