"""Uploads each image and program once, however many want it in the bucket at the same time."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from weakref import WeakValueDictionary

from emberbox_agent.store.blobs import Blob, Blobs
from emberbox_agent.transfer.bucket_writer import BucketWriter
from emberbox_agent.ttl_cache import TtlCache
from emberbox_node.tickets import BlobTerms

_RECENT_LIMIT = 1024


class BlobUploads:
    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs
        self._recent: TtlCache[tuple[str, str], str] = TtlCache(_RECENT_LIMIT)
        """By key and digest. The operator knows of none until it is committed."""
        self._locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()

    async def index_of(
        self,
        blob: Blob,
        writer: BucketWriter,
        terms: BlobTerms,
        ends_at: float,
        wait_until_whole: Callable[[], Awaitable[None]],
    ) -> str:
        """`ends_at` is when the lifetime of the terms ends."""
        async with self._locks.setdefault(key := (terms.key_id, blob.sha256), asyncio.Lock()):
            for name in filter(None, (terms.blobs.get(blob.sha256), self._recent.get(key))):
                if name not in terms.damaged and await writer.in_thread(partial(writer.is_whole, name)):
                    writer.advance(blob.length)
                    return name
            await wait_until_whole()
            name = await writer.in_thread(lambda: writer.write_blob(blob, self._blobs.path(blob)))
            self._recent.put(key, name, ends_at - time.monotonic())
            return name
