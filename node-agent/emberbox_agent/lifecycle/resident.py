"""What sandboxes and pins have in common: a desired state, a record, and a task that brings them together.

Each resident has one task, which no request cancels. It takes one step at a time under the resident's lock.
Another resident takes that lock only to copy from it.

The record is the commit point of every step. What a step did before saving the record is litter if the step
ends there, and `tidy` clears it away; after a crash, the next agent's sweep does.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from emberbox_agent import metrics
from emberbox_agent.errors import AgentError, CorruptError
from emberbox_agent.lifecycle.capacity import Capacity
from emberbox_agent.lifecycle.quotas import Quotas
from emberbox_agent.lifecycle.services import Services
from emberbox_agent.store import durable, records
from emberbox_agent.store.manifest import CheckpointRef
from emberbox_api import telemetry
from emberbox_api.names import Kind
from emberbox_api.network import Network
from emberbox_api.schema import Model
from emberbox_api.status import Reason
from emberbox_node.wire import Desired, DesiredSandbox, Observed, Problem

log = logging.getLogger(__name__)

DESIRED_FILE = "desired.json"
RECORD_FILE = "record.json"


class Record(Model):
    checkpoint: CheckpointRef | None = None


D = TypeVar("D", bound=Desired)
R = TypeVar("R", bound=Record)
T = TypeVar("T")


class Neighbours(Protocol):
    """The rest of the node, as one resident sees it."""

    services: Services
    quotas: Quotas
    capacity: Capacity
    suspended: bool
    is_short_of_room: bool

    def find(self, uid: str) -> "Resident[Any, Any] | None": ...
    def is_held(self, checkpoint_id: str) -> bool: ...
    def announce(self, uid: str) -> None: ...
    def room_changed(self) -> None: ...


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


class Resident(ABC, Generic[D, R]):
    def __init__(self, node: Neighbours, directory: Path, desired: D, record: R) -> None:
        self.node = node
        self.services = node.services
        self.directory = directory
        self.desired = desired
        self.record = record
        self.problem: Problem | None = None
        self.held_checkpoints = self._recorded_checkpoints()
        """Those that the record names, may name on disk, or is about to name."""
        self.reserved_bytes = 0
        self.claimed_disk_mib = 0
        self.waits_for_room = False
        self.deleted = asyncio.Event()
        self.idle = asyncio.Event()
        self._lock = asyncio.Lock()
        self._wake = asyncio.Event()
        self._record_unflushed = False
        self._recheck_due = False
        self._progress = ""
        self._long_waits: list[str] = []
        self._waiting_to_copy: set[Resident[Any, Any]] = set()

    def __str__(self) -> str:
        return f"{self.desired.namespace}/{self.desired.name}"

    @property
    def namespace(self) -> str:
        return self.desired.namespace

    @property
    def checkpoint(self) -> CheckpointRef | None:
        return self.record.checkpoint

    @property
    def source(self) -> "Resident[Any, Any] | None":
        uid = self.desired.source.sandbox or self.desired.source.checkpoint
        source = self.node.find(uid) if uid else None
        return source if source and source.namespace == self.namespace else None

    @abstractmethod
    def observe(self) -> Observed: ...

    @abstractmethod
    async def step(self) -> bool:
        """Do the next thing, and say whether there was one."""

    @abstractmethod
    def require_content(self) -> None:
        """Raise unless there is something to copy."""

    @property
    @abstractmethod
    def network_to_copy(self) -> Network | None:
        """Not the checkpoint's own, since a sandbox's rules can be tightened while it is paused."""

    @abstractmethod
    async def checkpoint_to_copy(self, asked_at: float) -> CheckpointRef:
        """A checkpoint of the resident as it was at `asked_at` or later."""

    def want(self, desired: D) -> None:
        self.desired = desired
        self.problem = None
        self.wake()

    def wake(self) -> None:
        self.idle.clear()
        self._wake.set()
        self.node.announce(self.desired.uid)

    def begin_removal(self) -> None:
        self.deleted.set()
        self.wake()

    def show(self, progress: str) -> None:
        self._progress = progress
        self.node.announce(self.desired.uid)

    @contextmanager
    def waiting_for(self, what: str) -> Iterator[None]:
        """If the block takes long, the conditions say why. A quick one costs no write to the API server."""

        def tell() -> None:
            self._long_waits.append(what)
            self.node.announce(self.desired.uid)

        timer = asyncio.get_running_loop().call_later(self.services.settings.timeouts.quiet, tell)
        try:
            yield
        finally:
            timer.cancel()
            if what in self._long_waits:
                self._long_waits.remove(what)
                self.node.announce(self.desired.uid)

    def recheck(self) -> None:
        self._recheck_due = True
        self.wake()

    async def verify_if_due(self) -> None:
        """For a resident at rest, so that damage shows before the day that the checkpoint is needed."""
        if self._recheck_due and (ref := self.checkpoint):
            try:
                await asyncio.to_thread(lambda: self.services.verify(self.services.checkpoints.open(ref)))
            except CorruptError as error:
                raise CorruptError(f"{error}. Put the file back as it was, and this clears.") from error
        self._recheck_due = False

    def observed_fields(self) -> dict[str, Any]:
        wait = f"It is waiting for {self._long_waits[-1]}." if self._long_waits else ""
        asked = {name: getattr(self.desired, name) for name in Desired.model_fields}
        return asked | {"progress": self._progress or wait}

    async def run(self) -> None:
        """Return when the resident has been deleted and nothing of it is left."""
        kind = Kind.SANDBOX if isinstance(self.desired, DesiredSandbox) else Kind.CHECKPOINT
        telemetry.set_log_subject(kind, self.namespace, self.desired.name)
        timeouts = self.services.settings.timeouts
        delay = 0.0
        while True:
            self._wake.clear()
            pursued = self.desired
            try:
                async with self._lock:
                    if self.deleted.is_set():
                        with self.waiting_for("its files to be removed"):
                            return await self.remove()
                    async with self._tidied():
                        stepped = await self.step()
                self.problem, delay = None, 0
                self._wake_those_waiting()
            except _InterruptedError:
                continue
            except Exception as error:
                problem, stepped = self._describe(error), False
                # A request that came meanwhile may be the cure. It has woken us, and gets its own answer.
                self.problem = problem if self.desired.asks_the_same_as(pursued) else None
                backoff = min(2 * delay or timeouts.first_retry, timeouts.longest_retry)
                delay = (error.retry_after if isinstance(error, AgentError) else None) or backoff
            self.node.announce(self.desired.uid)
            if not stepped and not self._wake.is_set():
                self.idle.set()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._wake.wait(), delay or None)

    async def save(self, **changes: Any) -> None:
        record = self.record.model_copy(update=changes)
        path = self.directory / RECORD_FILE
        if record.checkpoint:
            self.held_checkpoints.add(record.checkpoint.id)
        try:
            with metrics.stage("record"):
                await asyncio.to_thread(records.save, record, path)
        except OSError:
            # If only the last flush failed, a later agent may well read the new record. So it stands.
            if await asyncio.to_thread(records.load, type(record), path) == record:
                self.record, self._record_unflushed = record, True
            raise
        self.record, self._record_unflushed = record, False

    async def tidy(self) -> None:
        """Make the node agree with the record."""
        if self._record_unflushed:
            await self.save()
        await self.tidy_vm()
        await self._release(self.held_checkpoints - self._recorded_checkpoints())
        if self.reserved_bytes:
            self.reserved_bytes = 0
            self.node.room_changed()

    async def tidy_vm(self) -> None:
        """Only a sandbox has one."""
        return

    async def remove(self) -> None:
        await self._release(set(self.held_checkpoints))
        # Moved first, so that no crash leaves half a resident.
        remains = self.services.layout.scratch / self.desired.uid
        if self.directory.exists():
            await asyncio.to_thread(self.directory.rename, remains)
        await asyncio.to_thread(durable.remove, remains)
        self._wake_those_waiting()

    def copying_source(self) -> AbstractAsyncContextManager[tuple[CheckpointRef, Network | None]]:
        """If our record does not name the checkpoint when the block ends, `tidy` lets it go again."""
        if not (source := self.source):
            raise AgentError(Reason.SOURCE_NOT_FOUND, "The source is not on this node.")
        return source._lend_to(self)

    async def unless_deleted(self, work: Coroutine[None, None, T]) -> T:
        """For long work that is safe to cancel."""
        return await _unless(self.deleted, work)

    async def unless_woken(self, work: Coroutine[None, None, T]) -> T:
        """For a wait that any change may make pointless. The step then begins again, if it is still due."""
        return await _unless(self._wake, work)

    @asynccontextmanager
    async def _lend_to(
        self, copier: "Resident[Any, Any]"
    ) -> AsyncIterator[tuple[CheckpointRef, Network | None]]:
        asked_at = asyncio.get_running_loop().time()
        try:
            # Asked before the lock, which a source without content may hold for a whole pull.
            self.require_content()
        except AgentError:
            self._waiting_to_copy.add(copier)
            raise
        async with self._lock:
            if self.deleted.is_set():
                raise AgentError(Reason.SOURCE_NOT_FOUND, f"The source {self.desired.name} is being deleted.")
            try:
                async with self._tidied():
                    with metrics.operation("capture"), self.waiting_for("its capture for a copy"):
                        checkpoint = await self.checkpoint_to_copy(asked_at)
                    # Our VM may have ended meanwhile, and then tidying would release it.
                    copier.held_checkpoints.add(checkpoint.id)
            finally:
                self._wake.set()
            yield checkpoint, self.network_to_copy

    @asynccontextmanager
    async def _tidied(self) -> AsyncIterator[None]:
        with self.waiting_for("its VM and its files to be checked"):
            await self.tidy()
        try:
            yield
        finally:
            await self.tidy()

    async def _release(self, checkpoint_ids: set[str]) -> None:
        for id in checkpoint_ids:
            # Let go first: of two holders that let go at once, one must see that it is the last.
            self.held_checkpoints.discard(id)
            if not self.node.is_held(id):
                try:
                    await asyncio.to_thread(self.services.checkpoints.remove, id)
                except OSError:
                    self.held_checkpoints.add(id)
                    raise
                self.node.room_changed()

    def _recorded_checkpoints(self) -> set[str]:
        return {self.record.checkpoint.id} if self.record.checkpoint else set()

    def _wake_those_waiting(self) -> None:
        while self._waiting_to_copy:
            self._waiting_to_copy.pop().wake()

    def _describe(self, error: Exception) -> Problem:
        expected = isinstance(error, AgentError | OSError)
        if not (expected and self.problem and self.problem.message == str(error)):
            log.warning("%s: %s", self, error, exc_info=None if expected else error)
        if not isinstance(error, AgentError):
            error = AgentError(Reason.NODE_ERROR, f"On the node: {str(error) or repr(error)}")
        if error.reason is not Reason.PROBE_PENDING:
            metrics.FAILURES.labels(error.reason).inc()
        if error.reason is Reason.QUOTA_EXCEEDED:
            metrics.QUOTA_REFUSALS.inc()
        return error.as_problem()
