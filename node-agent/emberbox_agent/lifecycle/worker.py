"""A worker brings one Sandbox or Checkpoint to its desired state.

Each worker has one task, which no request cancels. It takes one step at a time, under the worker's lock.
Another worker takes that lock only to capture a running guest for a copy.

Saving the record commits a step. If the step fails before that, `clean_up` undoes what it did. After a crash,
`recovery.py` removes what no record names, and the new worker's first `clean_up` does the rest.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, nullcontext, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

from emberbox_agent import metrics
from emberbox_agent.admission.capacity import Capacity, Claimant
from emberbox_agent.admission.quotas import Quotas
from emberbox_agent.errors import AgentError, CorruptError, NoRoomError, as_agent_error
from emberbox_agent.lifecycle.dependencies import Dependencies
from emberbox_agent.lifecycle.progress import Progress
from emberbox_agent.store import durable, records
from emberbox_agent.store.blobs import Blob
from emberbox_agent.store.manifest import CheckpointRef
from emberbox_api import telemetry
from emberbox_api.checkpoint import Contents
from emberbox_api.names import Kind
from emberbox_api.network import Network
from emberbox_api.schema import Model
from emberbox_api.status import Reason
from emberbox_node.bucket.client import BucketError
from emberbox_node.tickets import BucketTicket, Ticket
from emberbox_node.wire import Desired, Observed, Problem, Room, UploadState

log = logging.getLogger(__name__)

DESIRED_FILE = "desired.json"
RECORD_FILE = "record.json"

_WAITS_FOR_ROOM = (Reason.QUOTA_EXCEEDED, Reason.STORE_FULL)


class Record(Model):
    checkpoint: CheckpointRef | None = None


class Content(NamedTuple):
    """What a copy starts from."""

    checkpoint: CheckpointRef
    network: Network | None
    """Not the checkpoint's own, since a sandbox's rules can be tightened while it is paused."""


D = TypeVar("D", bound=Desired)
R = TypeVar("R", bound=Record)
T = TypeVar("T")


class NodeContext(Protocol):
    """The rest of the node, as a worker sees it."""

    deps: Dependencies
    quotas: Quotas
    capacity: Capacity
    inspections: set[Claimant]
    suspended: bool
    is_short_of_room: bool

    @property
    def workers(self) -> "list[AnyWorker]": ...
    def find(self, uid: str) -> "AnyWorker | None": ...
    def announce(self, uid: str) -> None: ...
    def room_changed(self) -> None: ...

    async def make_room_for_build(self, namespace: str, size: int) -> None: ...

    async def delete_orphan(self, uid: str) -> bool: ...


class Worker(ABC, Generic[D, R]):
    kind: ClassVar[Kind]

    def __init__(self, node: NodeContext, directory: Path, desired: D, record: R) -> None:
        self.node, self.deps, self.store = node, node.deps, node.deps.store
        self.uid, self.namespace, self.serves = desired.uid, desired.namespace, desired.serves
        self.directory = directory
        self.desired = desired
        self.record = record
        self.problem: Problem | None = None
        self.progress = Progress(self.deps.settings.timeouts.quiet, self.announce)
        self.reserved_bytes = 0
        self.claimed_disk_mib = 0
        self.importing: list[Blob] = []
        self.waits_for_room = False
        self.lacks_room: Room | None = None
        self.uploads: dict[asyncio.Task[None], UploadState] = {}
        """In the order that they were asked for."""
        self.waiting_copies: set[AnyWorker] = set()
        self.deleted = asyncio.Event()
        self.idle = asyncio.Event()
        self._lock = asyncio.Lock()
        self._woken = asyncio.Event()
        self._ticket: asyncio.Future[Ticket | BucketTicket] | None = None
        self._record_unflushed = False
        self._must_verify = False
        if record.checkpoint:
            self.store.checkpoints.hold(record.checkpoint, self.uid)

    def __str__(self) -> str:
        return f"{self.namespace}/{self.desired.name}"

    @abstractmethod
    def observe(self) -> Observed: ...

    @abstractmethod
    def content(self, since: float, contents: Contents | None) -> Content | None:
        """Its content as of `since` or later, or None if that takes a capture. Raise if it has none."""

    @property
    @abstractmethod
    def rested_at(self) -> datetime | None:
        """Since when it has been as it is, if it is at rest."""

    @property
    def volume_mib(self) -> int:
        return 0

    @property
    def build_entries(self) -> list[str]:
        """What it needs of its namespace's build cache."""
        return self.desired.contexts or []

    @property
    def lacks_contexts(self) -> list[str]:
        cache, wanted = self.deps.builds, self.desired.contexts or ()
        return [each for each in wanted if not cache.directory(self.namespace, each).exists()]

    @property
    def needs_ticket(self) -> bool:
        return bool(self._ticket and not self._ticket.done())

    async def ticket(self) -> Ticket | BucketTicket:
        """Report that an import needs a ticket, and wait for the operator to send one."""
        wanted: asyncio.Future[Ticket | BucketTicket] = asyncio.Future()
        self._ticket = wanted
        self.announce()
        try:
            await self.unless_woken(asyncio.wait([wanted]))
            return wanted.result()
        finally:
            self._ticket = None
            self.announce()

    def deliver(self, ticket: Ticket | BucketTicket) -> None:
        """One that nothing is waiting for is dropped, and so is one from an earlier move."""
        if self._ticket and self.needs_ticket and ticket.epoch == self.desired.epoch:
            self._ticket.set_result(ticket)

    def want(self, desired: D) -> None:
        self.desired, self.problem = desired, None
        self.wake()

    def wake(self) -> None:
        self.idle.clear()
        self._woken.set()
        self.announce()

    def announce(self) -> None:
        self.node.announce(self.uid)

    def begin_removal(self) -> None:
        self.deleted.set()
        self.wake()

    def request_verification(self) -> None:
        self._must_verify = True
        self.wake()

    async def run(self, reconcile: Callable[[Self], Awaitable[bool]]) -> None:
        """Run until the object is deleted. `reconcile` takes one step, and says whether there was one."""
        telemetry.set_log_subject(self.kind, self.namespace, self.desired.name)
        timeouts, delay = self.deps.settings.timeouts, 0.0
        while True:
            self._woken.clear()
            pursued, self.lacks_room = self.desired, None
            try:
                async with self._lock:
                    if self.deleted.is_set():
                        with self.progress.waiting_for("its files to be removed"):
                            return await self.remove()
                    async with self._cleaned_up():
                        stepped = await reconcile(self)
                self.problem, delay = None, 0
                self._wake_waiting_copies()
            except _InterruptedError:
                continue
            except Exception as error:
                problem, stepped = self.problem_of(error, self.problem), False
                if problem.reason in _WAITS_FOR_ROOM:
                    self.waits_for_room = True
                    self.lacks_room = error.lacks if isinstance(error, NoRoomError) else None
                # A request that came meanwhile may be the cure. It has woken us, and gets its own answer.
                self.problem = problem if self.desired.asks_the_same_as(pursued) else None
                backoff = min(2 * delay or timeouts.first_retry, timeouts.longest_retry)
                delay = (error.retry_after if isinstance(error, AgentError) else None) or backoff
                if self.desired.replica:
                    self._wake_waiting_copies()
            self.announce()
            if not stepped and not self._woken.is_set():
                self.idle.set()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._woken.wait(), delay or None)

    @asynccontextmanager
    async def between_steps(self) -> AsyncIterator[None]:
        """Let another task take a step of this worker's."""
        async with self._lock:
            try:
                async with nullcontext() if self.deleted.is_set() else self._cleaned_up():
                    yield
            finally:
                self._woken.set()

    async def commit(self, record: R) -> None:
        path = self.directory / RECORD_FILE
        try:
            with metrics.stage("record"):
                await asyncio.to_thread(records.save, record, path)
        except OSError:
            # If only the last flush failed, the next agent may well read the new record. So it stands.
            if await asyncio.to_thread(records.load, type(record), path) == record:
                self.record, self._record_unflushed = record, True
            raise
        self.record, self._record_unflushed = record, False

    async def clean_up(self) -> None:
        """Make the node agree with the record."""
        if self._record_unflushed:
            await self.commit(self.record)
        await self._clean_up_vm()
        await self.release_checkpoints(keep=self.record.checkpoint)
        self.release_reservation()

    async def release_checkpoints(self, keep: CheckpointRef | None) -> None:
        if await self.store.checkpoints.release(self.uid, keep):
            self.node.room_changed()

    def release_reservation(self) -> None:
        if self.reserved_bytes:
            self.reserved_bytes = 0
            self.node.room_changed()

    async def remove(self) -> None:
        for upload in (uploads := list(self.uploads)):
            if not upload.cancelling():
                upload.cancel()
        await asyncio.gather(*uploads, return_exceptions=True)
        await self.release_checkpoints(keep=None)
        # Moved first, so that a crash leaves the directory either whole or gone.
        remains = self.store.layout.scratch / self.uid
        if self.directory.exists():
            await asyncio.to_thread(self.directory.rename, remains)
        await asyncio.to_thread(durable.remove, remains)
        self._wake_waiting_copies()

    async def verify_if_requested(self) -> None:
        """Verify the checkpoint of an object at rest, so that damage shows before it is needed."""
        if self._must_verify and (ref := self.record.checkpoint):
            try:
                await asyncio.to_thread(lambda: self.store.checkpoints.open(ref.id).verify())
            except CorruptError as error:
                raise CorruptError(f"{error}. Restore the file from a backup, and this clears.") from error
        self._must_verify = False

    async def unless_deleted(self, work: Coroutine[None, None, T]) -> T:
        """Await long work that is safe to cancel."""
        return await _unless(self.deleted, work)

    async def unless_woken(self, work: Coroutine[None, None, T]) -> T:
        """Await what any change may make pointless. The step then begins again, if it is still needed."""
        return await _unless(self._woken, work)

    async def _clean_up_vm(self) -> None:
        """Only a sandbox has one."""
        return

    @asynccontextmanager
    async def _cleaned_up(self) -> AsyncIterator[None]:
        with self.progress.waiting_for("its VM and its files to be checked"):
            await self.clean_up()
        try:
            yield
        finally:
            await self.clean_up()

    def _wake_waiting_copies(self) -> None:
        while self.waiting_copies:
            self.waiting_copies.pop().wake()

    def problem_of(self, error: Exception, last: Problem | None) -> Problem:
        """Count a failure, and log it unless it is the last one again."""
        expected = isinstance(error, AgentError | BucketError | OSError)
        if not (expected and last and last.message == str(error)):
            log.warning("%s: %s", self, error, exc_info=None if expected else error)
        error = as_agent_error(error)
        if error.reason not in (Reason.PROBE_PENDING, Reason.RESTARTING, Reason.TRANSFERRING):
            metrics.FAILURES.labels(error.reason).inc()
        if error.reason is Reason.QUOTA_EXCEEDED:
            metrics.QUOTA_REFUSALS.inc()
        return error.as_problem()


AnyWorker = Worker[Any, Any]


class _InterruptedError(Exception):
    pass


async def _unless(event: asyncio.Event, work: Coroutine[None, None, T]) -> T:
    working, interruption = asyncio.create_task(work), asyncio.create_task(event.wait())
    await asyncio.wait([working, interruption], return_when=asyncio.FIRST_COMPLETED)
    interruption.cancel()
    if not working.cancel():
        return working.result()
    await asyncio.gather(working, return_exceptions=True)
    raise _InterruptedError
