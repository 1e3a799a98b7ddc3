"""Looking after the node as a whole: its store, and what depends on this host."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from emberbox_agent import metrics
from emberbox_agent.errors import AgentError
from emberbox_agent.lifecycle.node import Node
from emberbox_agent.lifecycle.sandbox import Sandbox
from emberbox_agent.store import usage
from emberbox_agent.store.blobs import Blob
from emberbox_agent.store.collection import ClockError, Needs, Survey
from emberbox_agent.store.manifest import CheckpointRef
from emberbox_agent.store.scrub import Scrubber
from emberbox_api.maintenance import Garbage, GcReport, GcRequest, HeldMemory, PreflightReport
from emberbox_api.names import Kind

log = logging.getLogger(__name__)


async def run_for_ever(node: Node) -> None:
    schedule = node.services.settings.upkeep
    await asyncio.gather(
        _every(node, schedule.collect_every, "collected", lambda: collect(node, GcRequest())),
        _every(node, schedule.scrub_every, "scrubbed", lambda: scrub(node)),
    )


async def collect(node: Node, request: GcRequest) -> GcReport:
    services = node.services
    orphans = [each for each in node.residents if each.desired.orphaned and not each.deleted.is_set()]
    kept = list(node.kept_jails)
    if not request.orphans:
        kept += [f"orphan {each}: its object is gone; --orphans removes it" for each in orphans]

    async with services.gc_lock:
        try:
            if node.unreadable:
                raise next(iter(node.unreadable.values()))
            unheld = {id for id in services.checkpoints.ids() if not node.is_held(id)}
            makers = node.known_makers()
            # With its maker unknown, it may be all that is left of a sandbox whose records were lost.
            ambiguous = set() if request.orphans else {id for id in unheld if not makers.made(id)}
            kept += [f"checkpoint {id}: no record names it; --orphans removes it" for id in sorted(ambiguous)]
            needs = Needs(_held(node), _used(node), spare_checkpoints=unheld - ambiguous)
            grace = services.settings.upkeep.grace
            survey = await asyncio.to_thread(Survey, services.layout, services.checkpoints, needs, grace)
        except (AgentError, ClockError, OSError) as error:
            log.warning("collected nothing: %s", error)
            metrics.COLLECTIONS.labels("refused").inc()
            return GcReport(kept=kept, refusal=str(error))
        if not request.dry_run:
            await asyncio.to_thread(survey.collect)
            metrics.COLLECTIONS.labels("done").inc()

    for what in () if request.dry_run else kept:
        log.warning("kept %s", what)
    removed = survey.garbage
    for orphan in orphans if request.orphans else ():
        size = usage.allocated(orphan.directory) + (
            orphan.checkpoint.summary.bytes if orphan.checkpoint else 0
        )
        # Its object may have come back while the store was being read.
        if request.dry_run or await node.delete_orphan(orphan.desired.uid):
            removed.append(Garbage(kind="orphan", name=str(orphan), bytes=size))
    if removed and not request.dry_run:
        log.info("collected %s", ", ".join(f"{each.kind} {each.name}" for each in removed))
        metrics.COLLECTED.inc(sum(each.bytes for each in removed))
        node.room_changed()
    return GcReport(removed=removed, kept=kept)


async def scrub(node: Node) -> None:
    """Afterwards each holder verifies its checkpoint, which is free unless a file has lost its mark."""
    services = node.services
    scrubber = Scrubber(services.verified, services.settings.upkeep.scrub_rate)
    blobs = _used(node)
    for ref in _held(node):
        with suppress(AgentError, OSError):
            checkpoint = await asyncio.to_thread(services.checkpoints.open, ref)
            blobs.update(checkpoint.manifest.blobs)
            await asyncio.to_thread(scrubber.checkpoint, checkpoint)
    for blob in blobs:
        await asyncio.to_thread(scrubber.whole, services.blobs.path(blob), blob)
    for resident in node.residents:
        resident.recheck()


def preflight(node: Node) -> PreflightReport:
    host, held = node.services.host, []
    for resident in node.residents:
        vm = resident.vm if isinstance(resident, Sandbox) else None
        if vm:
            needs = host.compatibility(vm.record.runtime)
        elif resident.checkpoint:
            needs = resident.checkpoint.summary.compatibility
        else:
            continue
        held.append(
            HeldMemory(
                kind=Kind.SANDBOX if isinstance(resident, Sandbox) else Kind.CHECKPOINT,
                namespace=resident.namespace,
                name=resident.desired.name,
                phase=resident.observe().phase,
                firecracker=needs.firecracker,
                differences=host.differences(needs),
            )
        )
    return PreflightReport(
        host_kernel=host.kernel, firecracker=node.services.runtime.firecracker_version, held=held
    )


def _held(node: Node) -> set[CheckpointRef]:
    return {each.checkpoint for each in node.residents if each.checkpoint}


def _used(node: Node) -> set[Blob]:
    return {*node.services.runtime.blobs, *(blob for each in node.sandboxes for blob in each.blobs)}


async def _every(node: Node, seconds: float, mark: str, work: Callable[[], Awaitable[object]]) -> None:
    """A file's time says when the last pass ended, so that frequent restarts do not put it off for ever."""
    path = node.services.layout.root / mark
    while True:
        try:
            if not path.exists():
                path.touch()
            await asyncio.sleep(min(seconds, path.stat().st_mtime + seconds - time.time()))
            await work()
            path.touch()
        except Exception:
            log.exception("the store could not be %s", mark)
            await asyncio.sleep(seconds)
