"""This node's large images: those that it can lend, and those that it is filling."""

import asyncio
import logging
from collections.abc import Callable, Collection
from contextlib import closing, suppress
from pathlib import Path

from emberbox_agent.errors import AgentError, CorruptError, NoRoomError
from emberbox_agent.images.reference import Reference
from emberbox_agent.images.store import ImageStore
from emberbox_agent.settings import Settings
from emberbox_agent.sharing.filling import ROOTFS, Filling
from emberbox_agent.sharing.lenders import Lenders, LenderTicket, damaged_index
from emberbox_agent.sharing.questions import ANSWER_SECONDS, Questions
from emberbox_agent.store import durable, records
from emberbox_agent.store.blobs import NO_DEVICE, Blob
from emberbox_agent.store.manifest import Image
from emberbox_agent.store.shared import ABOUT, HINTS, TABLE, SharedImage
from emberbox_agent.store.store import Store
from emberbox_agent.transfer.grants import Grants
from emberbox_agent.transfer.remote import Remote
from emberbox_api.sizes import from_bytes
from emberbox_api.status import Reason
from emberbox_node.images import Held, ImageReport, LoanRequest
from emberbox_node.tickets import Grant
from emberbox_node.wire import Problem, Room

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 2


class ImageExchange:
    def __init__(self, settings: Settings, store: Store, grants: Grants, lenders: Lenders) -> None:
        self.settings, self.lenders, self._store, self._grants = settings, lenders, store, grants
        self.records = ImageStore(store.layout, store.blobs, store.gc_lock)
        self.questions = Questions(self._changed)
        self.filled: asyncio.Queue[Filling] = asyncio.Queue()
        """Those that are whole, and whose devices VMs may still have open."""
        self.on_change: Callable[[str | None], None] = lambda _: None
        """Called when the report has changed, or with a table when that image's problem has."""
        self._shared: dict[str, SharedImage] = {}
        self._fillings: dict[str, Filling] = {}
        self._pulled: set[str | None] = set()
        self._report: ImageReport | None = None
        self._lock = asyncio.Lock()

    async def load(self) -> None:
        for directory in self._store.layout.shared.iterdir():
            try:
                if shared := SharedImage.load(directory):
                    self._shared[shared.id] = shared
                    if (record := self.records.peek(shared.image.digest)) and record.table == shared.id:
                        self._pulled.add(shared.id)
                    if shared.data.exists():
                        await self._fill(shared, None)
            except (AgentError, OSError) as error:
                log.error("cannot go on with the image in %s: %s", directory, error)

    @property
    def report(self) -> ImageReport:
        """The same object for as long as nothing changes."""
        if not self._report:
            partial = [id for id, each in self._fillings.items() if not each.is_whole.is_set()]
            self._report = ImageReport(
                held=[
                    Held(
                        table=id,
                        digest=each.image.digest if id in self._pulled else None,
                        has_hints=(each.directory / HINTS).exists(),
                    )
                    for id, each in self._shared.items()
                    if id not in partial and self._store.blobs.path(each.image.rootfs).exists()
                ],
                partial=partial,
                questions=self.questions.open,
                loans=[loan for each in self._shared.values() for loan in each.loans.values()],
            )
        return self._report

    @property
    def lent(self) -> list[Blob]:
        return [each.image.rootfs for each in self._shared.values() if each.loans]

    def problem_with(self, image: Image) -> Problem | None:
        return filling.problem if (filling := self._fillings.get(image.table or "")) else None

    async def offer(self, image: Image, table: bytes) -> None:
        """For an image that this node has just converted."""
        async with self._lock:
            if image.table not in self._shared:
                shared = await asyncio.to_thread(SharedImage.create, self._store.layout, image, table, False)
                self._shared[shared.id] = shared
        self.note_pulled(image)

    async def lend(self, table: str, request: LoanRequest) -> Grant:
        # One that has begun may only lack chunks that are sound.
        if (shared := self._shared.get(table)) and not shared.has_lent_to(request.borrower):
            await asyncio.to_thread(self._store.blobs.verified_path, shared.image.rootfs)
        async with self._store.gc_lock:
            shared = self._shared.get(table)
            if not shared or not (rootfs := self._store.blobs.path(shared.image.rootfs)).exists():
                raise AgentError(Reason.SOURCE_NOT_FOUND, "this node does not have that image whole")
            small: dict[str, Path | bytes] = {
                TABLE: shared.directory / TABLE,
                HINTS: shared.hints_as_stored(),
            }
            if request.reference:
                small[ABOUT] = self.record_for(shared.image, Reference.parse(request.reference).repository)
            await asyncio.to_thread(shared.lend, request.borrower)
        self._changed()
        return self._grants.issue_for(table, {ROOTFS: rootfs}, small)

    def record_for(self, image: Image, repository: str) -> bytes:
        """As others get it, with no other repository."""
        record = self.records.peek(image.digest)
        if not record or record.table != image.table or repository not in record.repositories:
            raise AgentError(Reason.SOURCE_NOT_FOUND, f"that image has not come from {repository}")
        known = {repository: record.repositories[repository]}
        return records.encode(record.model_copy(update={"repositories": known}))

    async def take_back(self, table: str, loan: str) -> None:
        async with self._store.gc_lock:
            if shared := self._shared.get(table):
                await asyncio.to_thread(shared.end_loans, [loan])
        self._changed()

    async def borrow(self, image: Image, ticket: LenderTicket, on_progress: Callable[[str], None]) -> None:
        """Return once VMs can read the image. Something must keep the collector from it meanwhile."""
        try:
            # Shielded, since a directory that nothing here knows of would keep its room for ever.
            filling = await asyncio.shield(self._begin(image, ticket))
        except AgentError as error:
            if not (damaged := damaged_index(ticket, error)):
                raise
            about = {"table": image.table, "blob": image.rootfs.sha256, "damaged_index": damaged}
            async with self.questions.asking(ANSWER_SECONDS, **about) as answer:
                if not answer.ticket or damaged_index(answer.ticket, error) == damaged:
                    raise
                return await self.borrow(image, answer.ticket, on_progress)
        if not filling:
            return None
        filling.require_progress()
        while not self._store.blobs.partial.get(filling.shared.id) and not await _becomes_whole(filling):
            on_progress(f"fetching all of it first, since {NO_DEVICE}: {filling.partial.share:.0%}")
        return None

    def note_pulled(self, image: Image) -> None:
        """It has a record now, so other nodes can ask for it by its digest."""
        self._pulled.add(image.table)
        self._changed()

    async def wait_until_whole(self, image: Image, is_urgent: bool = True) -> None:
        if filling := self._fillings.get(image.table or ""):
            if is_urgent:
                filling.is_urgent.set()
            while not await _becomes_whole(filling):
                pass

    async def end_filling(self, filling: Filling) -> None:
        async with self._lock:
            if self._fillings.pop(filling.shared.id, None):
                await filling.end()

    async def keep_only(self, wanted: Collection[str]) -> None:
        """After a collection. `wanted` has the digest of each blob that has a use."""
        async with self._lock:
            for id, shared in list(self._shared.items()):
                rootfs = shared.image.rootfs
                if rootfs.sha256 not in wanted and not self._store.blobs.path(rootfs).exists():
                    if filling := self._fillings.pop(id, None):
                        await filling.end()
                    del self._shared[id]
                    self._pulled.discard(id)
                    await asyncio.to_thread(durable.remove, shared.directory)
                    self._changed()

    async def _begin(self, image: Image, ticket: LenderTicket) -> Filling | None:
        """None if it is whole."""
        with suppress(CorruptError):
            await asyncio.to_thread(self._store.blobs.verified_path, image.rootfs)
            return None
        async with self._lock:
            if filling := self._fillings.get(image.table or ""):
                return filling
            self._require_room(image.rootfs.length)
            with closing(lender := self.lenders.open(ticket)):
                shared = await lender.in_thread(lambda: self._create_partial(image, lender))
            self._shared[shared.id] = shared
            return await self._fill(shared, ticket)

    def _require_room(self, size: int) -> None:
        if self._store.free_bytes() - size < (keep_free := self.settings.images.keep_free):
            message = (
                f"Its image has {from_bytes(size)}, and its node must keep {from_bytes(keep_free)} free."
            )
            raise NoRoomError(Reason.STORE_FULL, message, Room.STORE)

    def _create_partial(self, image: Image, lender: Remote) -> SharedImage:
        table, hints = lender.small_file(TABLE), lender.small_file(HINTS)
        shared = SharedImage.create(self._store.layout, image, table, is_partial=True)
        if hints:
            shared.save_hints(shared.indexes_in(hints))
        return shared

    async def _fill(self, shared: SharedImage, ticket: LenderTicket | None) -> Filling:
        filling = Filling(
            self.settings, self._store, shared, self.questions, self.lenders, self._on_filling_changed
        )
        self._fillings[shared.id] = filling
        self._changed()
        await filling.start(ticket)
        return filling

    def _on_filling_changed(self, filling: Filling) -> None:
        self.on_change(filling.shared.id)
        if filling.is_whole.is_set():
            self.filled.put_nowait(filling)
            self._changed()

    def _changed(self) -> None:
        self._report = None
        self.on_change(None)


async def _becomes_whole(filling: Filling) -> bool:
    """Within a moment. Raise if nothing is coming."""
    with suppress(TimeoutError):
        return await asyncio.wait_for(filling.is_whole.wait(), _PROGRESS_SECONDS)
    filling.require_progress()
    return False
