"""Collecting and scrubbing the store at intervals."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from emberbox_agent.errors import AgentError
from emberbox_agent.lifecycle.node import Node
from emberbox_agent.maintenance import gc
from emberbox_agent.store.scrub import Scrubber
from emberbox_api.maintenance import GcRequest

log = logging.getLogger(__name__)


async def run(node: Node) -> None:
    settings = node.deps.settings.upkeep
    await asyncio.gather(
        _every(node, settings.collect_every, "collected", lambda: gc.collect(node, GcRequest())),
        _every(node, settings.scrub_every, "scrubbed", lambda: _scrub(node)),
        _bound_image_cache(node),
    )


async def _bound_image_cache(node: Node) -> None:
    """Between the regular passes. Images that nothing needs also give way when the store runs short."""
    store, settings = node.deps.store, node.deps.settings
    while True:
        await asyncio.sleep(settings.timeouts.longest_retry)
        limit = 0 if node.is_low_on_room() else settings.images.cache_size
        try:
            if await asyncio.to_thread(store.blobs.image_bytes) > limit:
                await gc.collect(node, GcRequest(), limit)
        except Exception:
            log.exception("unused images could not be removed")


async def _scrub(node: Node) -> None:
    store, blobs = node.deps.store, node.blobs_in_use()
    scrubber = Scrubber(store.verified, node.deps.settings.upkeep.scrub_rate)
    for id in store.checkpoints.held():
        with suppress(AgentError, OSError):
            checkpoint = await asyncio.to_thread(store.checkpoints.open, id)
            blobs.update(checkpoint.manifest.blobs)
            await asyncio.to_thread(scrubber.checkpoint, checkpoint)
    for blob in blobs:
        await asyncio.to_thread(scrubber.whole, store.blobs.path(blob), blob)
    # This shows the damage in each holder's status. It hashes only what the scrub found wrong.
    for worker in node.workers:
        worker.request_verification()


async def _every(node: Node, seconds: float, mark: str, work: Callable[[], Awaitable[object]]) -> None:
    """A file's time says when the last pass ended, so that frequent restarts do not put it off for ever."""
    path = node.deps.store.layout.root / mark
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
