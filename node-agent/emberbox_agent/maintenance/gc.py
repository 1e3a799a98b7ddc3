"""One pass of the collector over the node: the store's garbage, and on request its orphans."""

import asyncio
import logging

from emberbox_agent import metrics
from emberbox_agent.errors import AgentError
from emberbox_agent.lifecycle.node import Node
from emberbox_agent.store import usage
from emberbox_agent.store.gc import ClockError, GcPlan, Roots
from emberbox_api.maintenance import Garbage, GcReport, GcRequest

log = logging.getLogger(__name__)


async def collect(node: Node, request: GcRequest, cache_size: int | None = None) -> GcReport:
    store, settings = node.deps.store, node.deps.settings
    cache_size = settings.images.cache_size if cache_size is None else cache_size
    orphans = [each for each in node.workers if each.desired.orphaned and not each.deleted.is_set()]
    kept = list(node.kept_jails)
    if not request.orphans:
        kept += [f"orphan {each}: its object is gone; --orphans removes it" for each in orphans]

    async with store.gc_lock:
        try:
            if node.unreadable:
                raise next(iter(node.unreadable.values()))
            unheld, known = store.checkpoints.unheld(), node.known_uids()
            unknown = {
                id for id in unheld if not (request.orphans or store.checkpoints.is_garbage(id, known))
            }
            kept += [f"checkpoint {id}: no record names it; --orphans removes it" for id in sorted(unknown)]
            roots = Roots(set(store.checkpoints.held()), node.blobs_in_use(), removable=unheld - unknown)
            plan = await asyncio.to_thread(GcPlan, store, roots, settings.upkeep.grace, cache_size)
        except (AgentError, ClockError, OSError) as error:
            log.warning("collected nothing: %s", error)
            metrics.COLLECTIONS.labels("refused").inc()
            return GcReport(kept=kept, refusal=str(error))
        if not request.dry_run:
            await asyncio.to_thread(plan.apply)
            await node.deps.exchange.keep_only(plan.wanted)
            metrics.COLLECTIONS.labels("done").inc()

    for what in () if request.dry_run else kept:
        log.warning("kept %s", what)
    removed = plan.garbage
    removed += await asyncio.to_thread(node.deps.builds.collect, node.builds_in_use(), request.dry_run)
    for orphan in orphans if request.orphans else ():
        size = usage.allocated(orphan.directory) + store.checkpoints.held_bytes([orphan.uid])
        # Its object may have come back while the store was being read.
        if request.dry_run or await node.delete_orphan(orphan.uid):
            removed.append(Garbage(kind="orphan", name=str(orphan), bytes=size))
    if removed and not request.dry_run:
        log.info("collected %s", ", ".join(f"{each.kind} {each.name}" for each in removed))
        metrics.COLLECTED.inc(sum(each.bytes for each in removed))
        node.room_changed()
    return GcReport(removed=removed, kept=kept)
