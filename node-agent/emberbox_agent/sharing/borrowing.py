"""Getting an image from another node: for a pull, or for a checkpoint that names it."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path

from emberbox_agent.errors import AgentError, CorruptError, NoRoomError
from emberbox_agent.images.store import ImageRecord
from emberbox_agent.sharing.exchange import ImageExchange
from emberbox_agent.sharing.filling import ANSWER_SECONDS, ROOTFS
from emberbox_agent.store import records
from emberbox_agent.store.manifest import Image
from emberbox_agent.store.shared import ABOUT
from emberbox_agent.transfer.peer import Peer
from emberbox_node.tickets import Ticket

log = logging.getLogger(__name__)


async def for_checkpoint(exchange: ImageExchange, image: Image, on_progress: Callable[[str], None]) -> bool:
    """Return False if it must come whole, with the checkpoint."""
    async with exchange.questions.asking(ANSWER_SECONDS, table=image.table) as ticket:
        if ticket:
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
            converts_from=repository if would_convert else None,
        )
        on_stage("waiting for another node, which has it or is converting it")
        async with asking as ticket:
            image = None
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
        ticket: Ticket,
        repository: str,
        digest: str,
        is_public: bool | None,
        on_stage: Callable[[str], None],
    ) -> Image | None:
        exchange = self.exchange
        with closing(peer := Peer(ticket, exchange.settings)):
            record = records.decode(
                ImageRecord, await peer.in_thread(lambda: peer.small_file(ABOUT)), Path(ABOUT)
            )
        is_possible = 0 < record.rootfs.length <= exchange.settings.images.max_size
        if not is_possible or (record.digest, record.table, record.rootfs.name) != (
            digest,
            ticket.checkpoint,
            ROOTFS,
        ):
            raise CorruptError(
                f"{ticket.node} has sent the record of another image, or of one that is too large."
            )
        if is_public is None and not record.repositories.get(repository):
            return None
        is_public = is_public is not False
        if image := await exchange.records.add_repository(repository, digest, is_public):
            return image
        await exchange.records.adopt(record.image, repository, is_public)
        exchange.note_pulled(record.image)
        await exchange.borrow(record.image, ticket, on_stage)
        return record.image
