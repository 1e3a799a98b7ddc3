"""This node's workers: starting them, removing them, and reporting on them."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from weakref import WeakValueDictionary

from emberbox_agent.admission.capacity import Capacity, Claimant
from emberbox_agent.admission.quotas import Quotas
from emberbox_agent.lifecycle import checkpoint, recovery
from emberbox_agent.lifecycle.checkpoint import CheckpointWorker
from emberbox_agent.lifecycle.dependencies import Dependencies
from emberbox_agent.lifecycle.sandbox.reconcile import reconcile
from emberbox_agent.lifecycle.sandbox.record import Stage
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.lifecycle.uploading import Uploader
from emberbox_agent.lifecycle.worker import DESIRED_FILE, AnyWorker
from emberbox_agent.store import durable, records, usage
from emberbox_agent.store.blobs import Blob
from emberbox_agent.store.records import UnreadableError
from emberbox_agent.store.tombstones import Tombstones
from emberbox_node.wire import Desired, DesiredSandbox, Feature, Report


class OutdatedError(Exception):
    """A later request has overtaken this one."""


class Node:
    def __init__(self, deps: Dependencies) -> None:
        self.deps = deps
        self.inspections: set[Claimant] = set()
        self.capacity = Capacity(deps.settings, lambda: [*self.sandboxes, *self.inspections])
        self.quotas = Quotas(deps.settings, deps.store, self.capacity, lambda: self.workers)
        self.uploader = Uploader(deps.settings)
        self.is_short_of_room = False
        self.suspended = False
        self.unreadable: dict[str, UnreadableError] = {}
        self.kept_jails: list[str] = []
        self._workers: dict[str, AnyWorker] = {}
        self._tombstones = Tombstones(deps.store.layout.deleted)
        self._requests: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._watchers: dict[asyncio.Event, set[str]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def workers(self) -> list[AnyWorker]:
        return list(self._workers.values())

    @property
    def sandboxes(self) -> list[SandboxWorker]:
        return [worker for worker in self._workers.values() if isinstance(worker, SandboxWorker)]

    def is_low_on_room(self) -> bool:
        """Caches give way then, well before guests are frozen."""
        return self.is_short_of_room or self.deps.store.free_bytes() < self.deps.settings.quotas.keep_free

    async def start(self) -> None:
        self.deps.exchange.on_change = self._on_images_changed
        await self.deps.exchange.load()
        found = await recovery.recover(self, self._tombstones)
        self.unreadable, self.kept_jails = found.unreadable, found.kept_jails
        await self.measure_store(found.workers.values())
        for worker in found.workers.values():
            self._start(worker)

    async def measure_store(self, workers: Iterable[AnyWorker]) -> None:
        """The store's size changes if it shares a filesystem, or if that is enlarged."""
        store, directories = self.deps.store, [each.directory for each in workers]
        checkpoints = store.checkpoints.held_bytes()
        size = await asyncio.to_thread(
            lambda: store.total_bytes(checkpoints + sum(map(usage.allocated, directories)))
        )
        before = self.capacity.total
        self.capacity.follow_store(size)
        if self.capacity.total != before:
            self.room_changed()
            for changed in self._watchers:
                changed.set()

    async def put(self, desired: Desired) -> None:
        """A request that is late, repeated, or for something deleted changes nothing."""
        async with self._request_lock(desired.uid):
            if self._tombstones.refuses(desired.uid, desired.epoch):
                raise OutdatedError(f"{desired.uid} was deleted from this node")
            if worker := self.find(desired.uid):
                await self._change(worker, desired)
                if isinstance(worker, SandboxWorker) and worker.is_fenced:
                    worker.is_fenced = False
                    worker.wake()
                return
            layout = self.deps.store.layout
            directory = (
                layout.sandboxes if isinstance(desired, DesiredSandbox) else layout.pins
            ) / desired.uid
            await asyncio.to_thread(durable.make_directory, directory)
            await asyncio.to_thread(records.save, desired, directory / DESIRED_FILE)
            self._start(recovery.load_worker(self, directory, desired))

    async def orphan(self, uid: str) -> bool:
        """Its object has vanished: pause it and keep it. Say whether it is here."""
        async with self._request_lock(uid):
            if (worker := self.find(uid)) and not worker.deleted.is_set():
                await self._change(worker, worker.desired.model_copy(update={"orphaned": True}))
                return True
            return False

    async def delete(self, uid: str) -> bool:
        """Say whether it is gone. If not, the watch will."""
        async with self._request_lock(uid):
            if worker := self.find(uid):
                await self._begin_removal(worker)
                return False
            await asyncio.to_thread(self._tombstones.prune, set(self._workers))
            await asyncio.to_thread(self._tombstones.add, uid)
            # A request that failed halfway may have left a directory, and a removal that did, its remains.
            layout = self.deps.store.layout
            for parent in (layout.sandboxes, layout.pins, layout.scratch):
                await asyncio.to_thread(durable.remove, parent / uid)
            return True

    async def evict(self, uid: str, epoch: int, durable_at: datetime | None) -> None:
        """Remove a copy that another node or the bucket makes needless. A late request removes no other."""
        async with self._request_lock(uid):
            if not (worker := self.find(uid)) or worker.desired.epoch != epoch or worker.deleted.is_set():
                return
            is_empty = not worker.observe().has_content
            is_durable = durable_at and worker.rested_at == durable_at
            if not (worker.desired.is_disposable or is_empty or is_durable):
                raise OutdatedError(f"{worker} is this node's own")
            await self._end_stay(worker)

    async def delete_orphan(self, uid: str) -> bool:
        async with self._request_lock(uid):
            if not (worker := self.find(uid)) or not worker.desired.orphaned:
                return False
            await self._end_stay(worker)
        await worker.idle.wait()
        return uid not in self._workers

    async def suspend(self) -> list[str]:
        """Pause all that runs and start nothing more. Return what could not be paused, and why."""
        self.set_suspended(True)
        failures = []
        for sandbox in self.sandboxes:
            if sandbox.record.stage is not Stage.NEW:
                await sandbox.idle.wait()
            if sandbox.vm:
                failures.append(
                    f"{sandbox}: {sandbox.problem.message if sandbox.problem else 'still running'}"
                )
        return failures

    def set_suspended(self, suspended: bool) -> None:
        self.suspended = suspended
        for sandbox in self.sandboxes:
            sandbox.wake()

    async def watch(self) -> AsyncGenerator[Report]:
        """Changes are merged while the reader is busy, so a slow one costs no memory."""
        changed = asyncio.Event()
        self._watchers[changed], sent_images = set(self._workers), None
        try:
            while True:
                uids, self._watchers[changed] = self._watchers[changed], set()
                changed.clear()
                present = [self._workers[uid] for uid in uids if uid in self._workers]
                is_news, sent_images = self.deps.exchange.report is not sent_images, self.deps.exchange.report
                yield Report(
                    sandboxes=[each.observe() for each in present if isinstance(each, SandboxWorker)],
                    checkpoints=[each.observe() for each in present if isinstance(each, CheckpointWorker)],
                    unreadable={uid: error.as_problem() for uid, error in self.unreadable.items()},
                    removed=[uid for uid in uids if uid not in self._workers],
                    capacity=self.capacity.total,
                    features=[each for each in Feature if each is not Feature.BUCKET or self.deps.bucket],
                    classes=self.deps.host.classes,
                    images=sent_images if is_news else None,
                )
                await changed.wait()
        finally:
            del self._watchers[changed]

    def find(self, uid: str) -> AnyWorker | None:
        return self._workers.get(uid)

    def has_moved_away(self, uid: str) -> bool:
        return self._tombstones.has_moved_away(uid)

    def known_uids(self) -> set[str]:
        return {*self._workers, *self._tombstones.uids()}

    def blobs_in_use(self) -> set[Blob]:
        """Apart from those of checkpoints."""
        lists = [each.blobs for each in self.sandboxes] + [each.importing for each in self.workers]
        return set(self.deps.runtime.blobs).union(*lists, self.deps.exchange.lent)

    def builds_in_use(self) -> set[Path]:
        cache = self.deps.builds
        return {cache.directory(each.namespace, name) for each in self.workers for name in each.build_entries}

    async def make_room_for_build(self, namespace: str, size: int) -> None:
        await asyncio.to_thread(self.deps.builds.make_room, namespace, size, self.builds_in_use())

    def announce(self, uid: str) -> None:
        self.deps.warm.may_have_changed.set()
        for changed, uids in self._watchers.items():
            uids.add(uid)
            changed.set()

    def room_changed(self) -> None:
        self.deps.warm.may_have_changed.set()
        for worker in self._workers.values():
            if worker.waits_for_room:
                worker.lacks_room, worker.waits_for_room = None, False
                worker.wake()

    def sandboxes_of(self, table: str) -> list[SandboxWorker]:
        return [each for each in self.sandboxes if each.record.machine and each.machine.image.table == table]

    def _on_images_changed(self, table: str | None) -> None:
        # Whatever has failed for want of the image can be tried again at once.
        for sandbox in self.sandboxes_of(table) if table else ():
            sandbox.wake()
        for changed in self._watchers:
            changed.set()

    async def _change(self, worker: AnyWorker, desired: Desired) -> None:
        if worker.deleted.is_set() or (desired.replica and desired.epoch != worker.desired.epoch):
            raise OutdatedError(f"an earlier copy of {worker} has yet to be removed from this node")
        if desired.epoch < worker.desired.epoch:
            raise OutdatedError(f"epoch {desired.epoch} is older than {worker.desired.epoch}")
        if desired.revision < worker.desired.revision:
            raise OutdatedError(f"revision {desired.revision} is older than {worker.desired.revision}")
        if desired != worker.desired:
            await asyncio.to_thread(records.save, desired, worker.directory / DESIRED_FILE)
            if desired.asks_the_same_as(worker.desired):
                worker.desired = desired
                self.announce(desired.uid)
            else:
                worker.want(desired)

    async def _end_stay(self, worker: AnyWorker) -> None:
        """Remove this copy of an object that may live on elsewhere, and come back."""
        if isinstance(worker, SandboxWorker):
            await asyncio.to_thread(self._tombstones.prune, set(self._workers))
            await self._begin_removal(worker, worker.desired.epoch)
        else:
            worker.begin_removal()

    async def _begin_removal(self, worker: AnyWorker, epoch: int | None = None) -> None:
        # A full disk must not prevent what would free it. The request that finds it gone writes this again.
        with suppress(OSError):
            await asyncio.to_thread(self._tombstones.add, worker.uid, epoch)
        if not worker.deleted.is_set():
            worker.begin_removal()

    def _start(self, worker: AnyWorker) -> None:
        async def run() -> None:
            if isinstance(worker, SandboxWorker):
                await worker.run(reconcile)
            elif isinstance(worker, CheckpointWorker):
                await worker.run(checkpoint.reconcile)
            del self._workers[worker.uid]
            worker.idle.set()
            worker.announce()
            self.room_changed()

        self._workers[worker.uid] = worker
        task = asyncio.create_task(run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        worker.announce()

    def _request_lock(self, uid: str) -> asyncio.Lock:
        if uid in self.unreadable:
            raise self.unreadable[uid]
        return self._requests.setdefault(uid, asyncio.Lock())
