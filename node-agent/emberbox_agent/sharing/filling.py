"""Fetches a partial image: first what VMs wait for, then what a start is known to read, and last the rest."""

import asyncio
import logging
import os
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from emberbox_agent.errors import AgentError, CorruptError, as_agent_error
from emberbox_agent.images.conversion import reflinks
from emberbox_agent.settings import Settings
from emberbox_agent.sharing.device import Device
from emberbox_agent.sharing.lenders import Lenders, LenderTicket, damaged_index
from emberbox_agent.sharing.partial import PartialImage
from emberbox_agent.sharing.questions import ANSWER_SECONDS, Questions
from emberbox_agent.store import durable
from emberbox_agent.store.chunks import LocalFile
from emberbox_agent.store.shared import SharedImage, chunk_count
from emberbox_agent.store.store import Store
from emberbox_agent.store.verified import sha256_of
from emberbox_agent.transfer.remote import Remote, Transfer
from emberbox_api.status import Reason
from emberbox_node.wire import Problem

log = logging.getLogger(__name__)

ROOTFS = "rootfs"

_BATCH = 64
_HINTED_SHARE = 20
"""At most this part of an image is fetched ahead."""
_LONGEST_DELAY = 6
"""In multiples of `images.fillAfter`."""
_LONGEST_RETRY_SECONDS = 5
_NEXT = "If that lasts, it is pulled again for any sandbox that names it as its image."


class Filling:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        shared: SharedImage,
        questions: Questions,
        lenders: Lenders,
        on_change: Callable[["Filling"], None],
    ) -> None:
        """`on_change` hears of a change of `problem` or `is_whole`."""
        self.shared, self.device, self.partial = shared, Device(settings, shared), PartialImage(shared)
        self.problem: Problem | None = None
        self.is_whole = asyncio.Event()
        self.is_urgent = asyncio.Event()
        """Set by whoever needs all of it."""
        self._settings, self._store, self._questions, self._on_change = settings, store, questions, on_change
        self._lenders = lenders
        self._ticket: LenderTicket | None = None
        self._asking = asyncio.Lock()
        self._failed_lender: str | None = None
        self._damaged_index: str | None = None
        self._failure = "Its source is slow."
        self._hint_limit = chunk_count(shared.image) // _HINTED_SHARE
        self._hints = dict.fromkeys(shared.hints()[: self._hint_limit])
        self._began_at = self._wanted_at = time.monotonic()
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, ticket: LenderTicket | None) -> None:
        self._ticket, blobs = ticket, self._store.blobs
        if self.device.index is None:
            await asyncio.to_thread(self.partial.forget_damage)
        blobs.partial[self.shared.id] = device = await self.device.connect()
        if not device:
            self.is_urgent.set()
        work = (self.device.keep_reader(), self._serve_wants(), self._fill())
        self._tasks = [asyncio.create_task(each) for each in work]

    async def end(self) -> None:
        """Remove all that only a partial image has."""
        shared, store = self.shared, self._store
        store.blobs.partial.pop(shared.id, None)
        store.blobs.starved.discard(shared.id)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.device.disconnect()
        self.partial.close()
        if (whole := store.blobs.path(shared.image.rootfs)).exists():
            store.verified.unlink(whole, shared.data)
        for path in (shared.data, shared.present, shared.wants, shared.arrivals):
            path.unlink(missing_ok=True)

    def require_progress(self) -> None:
        if self.shared.id in self._store.blobs.starved:
            raise AgentError(Reason.IMAGE_UNAVAILABLE, f"Its image is not whole on its node. {self._failure}")

    async def _serve_wants(self) -> None:
        loop, is_asked, source = asyncio.get_running_loop(), asyncio.Event(), _Source(self._lenders)
        try:
            while True:
                while not (wanted := self.partial.wanted()):
                    is_asked.clear()
                    loop.add_reader(self.partial.wants, is_asked.set)
                    await is_asked.wait()
                    loop.remove_reader(self.partial.wants)
                self._hints |= dict.fromkeys(wanted[: self._hint_limit - len(self._hints)])
                late = loop.call_later(self._settings.timeouts.quiet, self._report_wait)
                try:
                    await self._fetch(wanted, source)
                finally:
                    late.cancel()
                self._wanted_at = time.monotonic()
                self._set_problem(None)
        finally:
            loop.remove_reader(self.partial.wants)
            source.close()

    async def _fill(self) -> None:
        source, delay = _Source(self._lenders), self._settings.images.fill_after
        try:
            await self._fetch(list(self._hints), source)
            # A start has the node and the network to itself.
            latest = self._began_at + _LONGEST_DELAY * delay
            while (left := min(self._wanted_at + delay, latest) - time.monotonic()) > 0:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.is_urgent.wait(), left)
                    break
            while True:
                await self._fetch(self.partial.lacking(), source)
                try:
                    if await Transfer().in_thread(self._publish):
                        break
                except (AgentError, OSError) as error:
                    log.error("cannot finish an image: %s", error)
                    await asyncio.sleep(self._settings.timeouts.longest_retry)
        finally:
            source.close()
        self._store.blobs.starved.discard(self.shared.id)
        self._set_problem(None)
        self.is_whole.set()
        self._on_change(self)

    async def _fetch(self, indexes: Sequence[int], source: "_Source") -> None:
        """Try until they are all there."""
        blobs, timeouts, id = self._store.blobs, self._settings.timeouts, self.shared.id
        for start in range(0, len(indexes), _BATCH):
            delay, began = timeouts.first_retry, time.monotonic()
            while batch := sorted(self.partial.lacking(indexes[start : start + _BATCH])):
                try:
                    await self._fetch_once(batch, source)
                    blobs.starved.discard(id)
                except (AgentError, OSError) as error:
                    if self._failure != (failure := str(as_agent_error(error))):
                        log.warning("cannot fetch an image: %s", failure)
                        self._failure = failure
                    if time.monotonic() - began >= timeouts.quiet:
                        blobs.starved.add(id)
                    if self.problem:
                        self._report_wait()
                    await asyncio.sleep(delay)
                    delay = min(2 * delay, _LONGEST_RETRY_SECONDS)

    async def _fetch_once(self, batch: list[int], source: "_Source") -> None:
        # It may have come whole by another way, as from the bucket.
        if (whole := self._store.blobs.path(self.shared.image.rootfs)).exists():
            with suppress(CorruptError), durable.opened(whole) as fd:
                return await Transfer().in_thread(
                    lambda: self.partial.fetch(batch, LocalFile(fd), "this node")
                )
        lender = source.lender_for(ticket := await self._valid_ticket())
        try:
            return await lender.in_thread(lambda: self.partial.fetch(batch, lender.file(ROOTFS), lender.name))
        except AgentError as error:
            source.close()
            self._damaged_index = damaged_index(ticket, error) or self._damaged_index
            if self._ticket is ticket:
                self._ticket, self._failed_lender = None, lender.name
            raise

    async def _valid_ticket(self) -> LenderTicket:
        async with self._asking:
            if not self._ticket:
                async with self._questions.asking(
                    ANSWER_SECONDS,
                    table=self.shared.id,
                    blob=self.shared.image.rootfs.sha256,
                    avoid=self._failed_lender,
                    damaged_index=self._damaged_index,
                ) as answer:
                    self._ticket = answer.ticket
            if not self._ticket:
                message = "No node that has the whole image answers."
                message += " Its copy in the bucket is damaged." * bool(self._damaged_index)
                raise AgentError(Reason.IMAGE_UNAVAILABLE, f"{message} {_NEXT}")
            return self._ticket

    def _publish(self) -> bool:
        """Return False if some chunks must be fetched again."""
        shared, blobs, rootfs = self.shared, self._store.blobs, self.shared.image.rootfs
        with suppress(CorruptError):
            return bool(blobs.verified_path(rootfs))
        # The table is only a peer's word. Other images name this file by its own digest.
        with durable.opened(shared.data) as fd:
            if sha256_of(fd) != rootfs.sha256:
                if self.partial.forget_damage():
                    return False
                raise CorruptError(f"{shared.data} matches its table, and not its digest")
        shared.save_hints(list(self._hints))
        reflinks.share(shared.data, self._store.layout.blobs.glob(f"*/{ROOTFS}"))
        os.link(shared.data, staged := self._store.layout.scratch / f"rootfs-{secrets.token_hex(8)}")
        blobs.publish(staged, rootfs)
        return True

    def _report_wait(self) -> None:
        message = f"It waits for a part of its image. {self._failure} It goes on when that part has come."
        self._set_problem(Problem(reason=Reason.IMAGE_UNAVAILABLE, message=message))

    def _set_problem(self, problem: Problem | None) -> None:
        if problem != self.problem:
            self.problem = problem
            self._on_change(self)


class _Source:
    """One connection. Reads that a VM waits for have their own, so that they never queue behind the rest."""

    def __init__(self, lenders: Lenders) -> None:
        self._lenders = lenders
        self._open: tuple[LenderTicket, Remote] | None = None

    def lender_for(self, ticket: LenderTicket) -> Remote:
        if not self._open or self._open[0] is not ticket:
            self.close()
            self._open = ticket, self._lenders.open(ticket)
        return self._open[1]

    def close(self) -> None:
        if self._open:
            self._open[1].close()
        self._open = None
