"""Chooses what should leave a node that is short of room. That object's own reconciler then parks it."""

import time
from datetime import UTC, datetime

from emberbox_api.sandbox import State
from emberbox_api.status import ConditionType, Status
from emberbox_node.wire import Observed, Room
from emberbox_operator.controllers.common import parking
from emberbox_operator.controllers.common.context import Context, Eviction
from emberbox_operator.runtime.keys import key_of_report, node_key
from emberbox_operator.scheduling.inventory import Inventory

_FULLEST = 0.9
"""The share of a node's disks that may be promised before sandboxes at rest make way for new ones."""
_INTERVAL_SECONDS = 1
"""Between two evictions, so that the node can find out whether one was enough."""


async def make_room(ctx: Context, name: str) -> None:
    agent, now = ctx.nodes.reachable(name), time.monotonic()
    if not (agent and ctx.catalog) or not (candidates := _candidates(agent.inventory)):
        ctx.evictions.pop(name, None)
        return
    ctx.queue.add_within(node_key(name), _INTERVAL_SECONDS)
    last = ctx.evictions.get(name)
    if not ctx.catalog.is_usable or (last and now - last.chosen_at < _INTERVAL_SECONDS):
        return
    if last and (leaving := agent.inventory.get(last.uid)) and _has_left(ctx, leaving):
        return
    evictable = [each for each in candidates if _is_evictable(ctx, each)]
    if victim := min(evictable, key=lambda each: _last_used(ctx, each), default=None):
        ctx.evictions[name] = Eviction(victim.uid, now)
        if victim.replica:
            await agent.client.evict(victim.uid, victim.epoch)
        ctx.queue.add(key_of_report(victim))


def _candidates(inventory: Inventory) -> list[Observed]:
    """All whose removal would give room to what lacks it."""
    held: list[Observed] = [*inventory.sandboxes.values(), *inventory.checkpoints.values()]
    lacking = {each.lacks_room for each in held}
    if Room.STORE in lacking:
        return held
    limit = inventory.capacity.disk_mib
    disks = (each.load.disk_mib for each in inventory.sandboxes.values() if each.load)
    # No eviction makes room for a disk that is larger than all that the node may promise.
    promised = inventory.used.disk_mib - sum(mib for mib in disks if mib > limit)
    if Room.DISKS in lacking or promised > _FULLEST * limit:
        return list(inventory.sandboxes.values())
    namespaces = {each.namespace for each in held if each.lacks_room}
    return [each for each in held if each.namespace in namespaces]


def _is_evictable(ctx: Context, observed: Observed) -> bool:
    """Not if it would come straight back, since it or a copy of it is only waiting to start."""
    body = ctx.cache.get(key := key_of_report(observed))
    if not body or not observed.rested_at or observed.orphaned or observed.serves:
        return False
    spec, status = body["spec"], body["status"]
    is_to_run = spec.get("state") == State.RUNNING and "state" not in status.get("hold", {})
    if is_to_run or "prefetch" in spec or parking.is_needed(ctx, key) or ctx.cache.has_subscribers(key):
        return False
    return Status.model_validate(status).holds(ConditionType.DURABLE)


def _has_left(ctx: Context, observed: Observed) -> bool:
    """Whether it is parked, and only its files have yet to go."""
    body = ctx.cache.get(key_of_report(observed))
    return bool(body and "parked" in body["status"] and not observed.orphaned and observed.has_content)


def _last_used(ctx: Context, observed: Observed) -> datetime:
    never = datetime.min.replace(tzinfo=UTC)
    return max(observed.rested_at or never, ctx.needed_at.get(key_of_report(observed), never))
