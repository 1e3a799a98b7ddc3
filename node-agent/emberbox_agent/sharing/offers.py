"""Puts the large images that sandboxes pull into the bucket, if the operator wants them there.

Nothing waits for this. After a failure or a crash, the next pull offers the image again.
"""

import asyncio
import logging
import time
from functools import partial

from emberbox_agent.errors import AgentError
from emberbox_agent.sharing.exchange import ImageExchange
from emberbox_agent.sharing.questions import ANSWER_SECONDS
from emberbox_agent.store.manifest import Image
from emberbox_agent.transfer.blob_uploads import BlobUploads
from emberbox_agent.transfer.bucket_writer import BucketWriter
from emberbox_agent.ttl_cache import TtlCache
from emberbox_node.bucket.client import BucketError
from emberbox_node.images import RECORD_LIMIT, Offer, Uploaded
from emberbox_node.tickets import ImageUploadTicket

log = logging.getLogger(__name__)

_OPEN_LIMIT = 32
_RECENT_LIMIT = 1024
_AGAIN_SECONDS = 60


class Offers:
    def __init__(self, exchange: ImageExchange, uploads: BlobUploads) -> None:
        self._exchange, self._uploads = exchange, uploads
        self._recent: TtlCache[tuple[str, str, str], bool] = TtlCache(_RECENT_LIMIT)
        self._open: set[asyncio.Task[None]] = set()
        self._turn = asyncio.Lock()

    def make(self, image: Image, repository: str, namespace: str, sandbox: str) -> None:
        key = (namespace, repository, image.digest)
        if not self._recent.get(key) and len(self._open) < _OPEN_LIMIT:
            self._recent.put(key, True, _AGAIN_SECONDS)
            self._open.add(task := asyncio.create_task(self._offer(image, repository, namespace, sandbox)))
            task.add_done_callback(self._open.remove)

    async def _offer(self, image: Image, repository: str, namespace: str, sandbox: str) -> None:
        asking = partial(self._exchange.questions.asking, ANSWER_SECONDS)
        try:
            if not image.table or len(record := self._exchange.record_for(image, repository)) > RECORD_LIMIT:
                return
            offer = Offer(
                digest=image.digest,
                repository=repository,
                table=image.table,
                blob=image.rootfs.sha256,
                record=record.decode(),
            )
            async with asking(offer=offer, sandbox=sandbox) as answer:
                if ticket := answer.upload:
                    async with asyncio.timeout(ticket.lifetime):
                        index = await self._upload(image, namespace, ticket)
                    async with asking(uploaded=Uploaded(upload=ticket.id, index=index)):
                        log.info("uploaded %s@%s", repository, image.digest)
        except (AgentError, BucketError, OSError) as error:
            log.warning("cannot upload %s@%s: %r", repository, image.digest, error)

    async def _upload(self, image: Image, namespace: str, ticket: ImageUploadTicket) -> str:
        exchange, ends_at = self._exchange, time.monotonic() + ticket.lifetime
        wait = partial(exchange.wait_until_whole, image, is_urgent=False)
        # The sandbox's start has the node and the network to itself.
        await asyncio.sleep(exchange.settings.images.fill_after)
        await wait()
        writer = BucketWriter(exchange.lenders.area(namespace, ticket.key), lambda _: None)
        async with self._turn:
            return await self._uploads.index_of(image.rootfs, writer, ticket, ends_at, wait)
