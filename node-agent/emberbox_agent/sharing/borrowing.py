"""Getting an image from another node or the bucket: for a pull, or for a checkpoint that names it."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path

from emberbox_agent.errors import AgentError, CorruptError, NoRoomError
from emberbox_agent.images.store import ImageRecord
from emberbox_agent.sharing.exchange import ImageExchange
from emberbox_agent.sharing.filling import ROOTFS
from emberbox_agent.sharing.lenders import LenderTicket
from emberbox_agent.sharing.questions import ANSWER_SECONDS
from emberbox_agent.store import records
from emberbox_agent.store.manifest import Image
from emberbox_agent.store.shared import ABOUT
from emberbox_node.images import Answer
from emberbox_node.tickets import ImageTicket, Ticket

log = logging.getLogger(__name__)


async def for_checkpoint(
    exchange: ImageExchange, image: Image, stored: ImageTicket | None, on_progress: Callable[[str], None]
) -> bool:
    """Return False if it must come whole, with the checkpoint. `stored` is for one from the bucket."""
    asking = exchange.questions.asking(ANSWER_SECONDS, table=image.table, blob=image.rootfs.sha256)
    async with nullcontext(Answer(ticket=stored)) if stored else asking as answer:
        if ticket := answer.ticket:
            try:
                await exchange.borrow(image, ticket, lambda stage: on_progress(f"Getting its image: {stage}"))
            except AgentError as error:
                log.warning("cannot borrow an image: %s", error)
            else:
                return True
    return False


@dataclass(frozen=True)
class OtherNodes:
    """What the puller asks, for one sandbox."""

    exchange: ImageExchange
    sandbox: str

    @asynccontextmanager
    async def asked_for(
        self, repository: str, digest: str, is_public: bool | None, on_stage: Callable[[str], None]
    ) -> AsyncIterator[Image | None]:
        would_convert = is_public is not None
        asking = self.exchange.questions.asking(
            self.exchange.settings.timeouts.pull / 2 if would_convert else ANSWER_SECONDS,
            digest=digest,
            sandbox=self.sandbox,
            repository=repository,
            would_convert=would_convert,
        )
        on_stage("waiting for another node, which has it or is converting it")
        async with asking as answer:
            image, ticket = None, answer.ticket
            try:
                image = (
                    await self._borrow(ticket, repository, digest, is_public, on_stage) if ticket else None
                )
            except NoRoomError:
                raise
            except AgentError as error:
                log.warning("cannot borrow %s@%s: %s", repository, digest, error)
            yield image

    async def offer(self, image: Image, table: bytes) -> None:
        await self.exchange.offer(image, table)

    async def _borrow(
        self,
        ticket: LenderTicket,
        repository: str,
        digest: str,
        is_public: bool | None,
        on_stage: Callable[[str], None],
    ) -> Image | None:
        exchange = self.exchange
        with closing(lender := exchange.lenders.open(ticket)):
            about = await lender.in_thread(lambda: lender.small_file(ABOUT))
        record = records.decode(ImageRecord, about, Path(ABOUT))
        table = ticket.table if isinstance(ticket, ImageTicket) else ticket.checkpoint
        is_possible = 0 < record.rootfs.length <= exchange.settings.images.max_size
        if not is_possible or (record.digest, record.table, record.rootfs.name) != (digest, table, ROOTFS):
            raise CorruptError(f"The record from {lender.name} is of another image, or of too large a one.")
        if is_public is None and not record.repositories.get(repository):
            return None
        # The bucket's word is old, and is only for its own namespace.
        is_public = isinstance(ticket, Ticket) if is_public is None else is_public
        if image := await exchange.records.add_repository(repository, digest, is_public):
            return image
        await exchange.records.adopt(record.image, repository, is_public)
        exchange.note_pulled(record.image)
        await exchange.borrow(record.image, ticket, on_stage)
        return record.image
