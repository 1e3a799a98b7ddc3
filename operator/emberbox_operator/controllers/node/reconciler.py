"""Reconciles a Node: keeps its guard pod, sends its agent the cluster's addresses, and marks the Node."""

import time

from emberbox_api.kube import APPLY_PATCH, Json
from emberbox_api.names import (
    CANNOT_DRAIN_ANNOTATION,
    CLASS_LABEL,
    IN_USE_ANNOTATION,
    MAINTENANCE_REACHED_ANNOTATION,
    Maintenance,
)
from emberbox_api.sandbox import Phase
from emberbox_node.wire import ObservedSandbox
from emberbox_operator.controllers.common.context import Context, Mobility
from emberbox_operator.controllers.node import eviction, guarding, mobility
from emberbox_operator.runtime.events import Event
from emberbox_operator.runtime.keys import Key
from emberbox_operator.runtime.writer import AS_OPERATOR
from emberbox_operator.scheduling.inventory import Inventory

_OURS = (IN_USE_ANNOTATION, MAINTENANCE_REACHED_ANNOTATION, CANNOT_DRAIN_ANNOTATION)
_NO_SCALE_DOWN = ("cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt")
_MOBILITY_SECONDS = 5
_ESTIMATES_A_SECOND = 10


async def reconcile(ctx: Context, key: Key) -> None:
    try:
        await _mark(ctx, key)
        await eviction.make_room(ctx, key.name)
    finally:
        await guarding.keep_guard(ctx, key.name)


async def _mark(ctx: Context, key: Key) -> None:
    """A node whose agent is unreachable keeps the marks that it has."""
    if not (agent := ctx.nodes.agents.get(key.name)) or not agent.up:
        return
    await agent.send_addresses()
    if not (node := ctx.cache.get(key)) or ctx.nodes.reachable(key.name) is not agent:
        return
    present, inventory = node["metadata"].get("annotations", {}), agent.inventory
    wanted = wanted_annotations(
        present, inventory, ctx.nodes.maintenance(key.name), _why_stuck(ctx, key, inventory)
    )
    labels = {CLASS_LABEL: inventory.classes[0]} if inventory.classes else {}
    has_labels = labels.items() <= node["metadata"].get("labels", {}).items()
    if not has_labels or any(present.get(name) != wanted.get(name) for name in (*_OURS, *wanted)):
        await _apply(ctx, key, {"uid": node["metadata"]["uid"], "annotations": wanted, "labels": labels})


def _why_stuck(ctx: Context, key: Key, inventory: Inventory) -> str | None:
    """The answer is kept for a while, since it takes a look at every node. No drain relies on it."""
    last, now = ctx.mobility.pop(key.name, None), time.monotonic()
    if not inventory.is_occupied:
        return None
    is_draining = ctx.is_draining(key.name)
    interval = max(_MOBILITY_SECONDS, 0 if is_draining else len(ctx.nodes.agents) / _ESTIMATES_A_SECOND)
    if not last or now >= last.checked_at + interval:
        why = mobility.why_stuck(ctx, key.name) or _why_lending(ctx, inventory)
        if why and is_draining and not (last and last.was_draining and last.why_stuck == why):
            ctx.events.record_for_node(key.name, Event("Warning", "DrainBlocked", why))
        last = Mobility(why, is_draining, now)
    ctx.mobility[key.name] = last
    ctx.queue.add_within(key, last.checked_at + interval - now)
    return last.why_stuck


def _why_lending(ctx: Context, inventory: Inventory) -> str | None:
    """A loan to a node that answers soon ends by itself."""
    silent = (each.borrower for each in inventory.images.loans if not ctx.nodes.reachable(each.borrower))
    return next(
        (f"{node} has only a part of an image from here, and does not answer." for node in silent), None
    )


def wanted_annotations(
    present: Json, inventory: Inventory, maintenance: Maintenance | None, why_stuck: str | None
) -> Json:
    wanted = {IN_USE_ANNOTATION: "true"} if inventory.is_occupied else {}
    if why_stuck:
        # An administrator's own "false" stands.
        wanted |= {name: "true" for name in _NO_SCALE_DOWN if present.get(name, "true") == "true"}
        wanted[CANNOT_DRAIN_ANNOTATION] = why_stuck
    if maintenance and all(_is_ready_for(maintenance, each) for each in inventory.sandboxes.values()):
        wanted[MAINTENANCE_REACHED_ANNOTATION] = maintenance
    return wanted


def _is_ready_for(maintenance: Maintenance, sandbox: ObservedSandbox) -> bool:
    if sandbox.has_vm or sandbox.phase in (Phase.CREATING, Phase.RESUMING):
        return False
    has_memory = sandbox.has_content and sandbox.phase not in (Phase.STOPPED, Phase.FAILED)
    return maintenance is Maintenance.PAUSE or sandbox.orphaned or not has_memory


async def _apply(ctx: Context, key: Key, metadata: Json) -> None:
    """Apply them server-side, so that one which an administrator has also set stays when we drop it."""
    written = await ctx.kube.request(
        "PATCH",
        f"/api/v1/nodes/{key.name}{AS_OPERATOR}&force=true",
        {"apiVersion": "v1", "kind": key.kind, "metadata": {"name": key.name, **metadata}},
        APPLY_PATCH,
    )
    ctx.cache.record_write(key, written)
