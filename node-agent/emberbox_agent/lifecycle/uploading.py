"""Uploads to the bucket. Each is a task beside its worker's, so it holds up no step.

The operator asks for each one, and commits it. Nothing is stored here: after a crash it asks again.
"""

import asyncio
import hashlib
import secrets
import time
from functools import partial
from weakref import WeakValueDictionary

from emberbox_agent import metrics
from emberbox_agent.lifecycle.progress import share_of
from emberbox_agent.lifecycle.sandbox import capture_disk
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.lifecycle.worker import AnyWorker
from emberbox_agent.settings import Settings
from emberbox_agent.store import records
from emberbox_agent.store.checkpoint import chunked_bytes
from emberbox_agent.store.manifest import CheckpointRef
from emberbox_agent.transfer.bucket_writer import BucketWriter
from emberbox_node.tickets import BucketCopy, UploadTerms, UploadTicket
from emberbox_node.wire import Uploaded, UploadState


class Uploader:
    def __init__(self, settings: Settings) -> None:
        self.turns = asyncio.Semaphore(settings.transfers.uploads_at_once)
        self.begun: set[asyncio.Task[None]] = set()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def accept(self, worker: AnyWorker, ticket: UploadTicket) -> None:
        """An upload that is going well is finished first. Any other makes way for this one."""
        unfinished = {task: state for task, state in worker.uploads.items() if not task.done()}
        is_repeated = any(each.rested_at == ticket.rested_at for each in unfinished.values())
        if is_repeated or worker.rested_at != ticket.rested_at or worker.deleted.is_set():
            return
        for task, state in unfinished.items():
            if (state.problem or task not in self.begun) and not task.cancelling():
                task.cancel()
        _Upload(self, worker, ticket)

    def lock(self, uid: str) -> asyncio.Lock:
        return self._locks.setdefault(uid, asyncio.Lock())


class _Upload:
    def __init__(self, uploader: Uploader, worker: AnyWorker, ticket: UploadTicket) -> None:
        """Take note of the worker as it is now, since it may go on at any moment."""
        self._uploader, self._worker, self._ticket = uploader, worker, ticket
        self._area = worker.deps.area(worker.namespace, ticket.key)
        self._checkpoints, self._holder = worker.store.checkpoints, f"upload-{secrets.token_hex(8)}"
        self._record = records.encode(worker.record) if isinstance(worker, SandboxWorker) else None
        self._ends_at = time.monotonic() + ticket.lifetime
        self._ref: CheckpointRef | None = None
        self._task = asyncio.create_task(self._run())
        self._task.add_done_callback(self._on_done)
        terms = {name: getattr(ticket, name) for name in UploadTerms.model_fields}
        worker.uploads[self._task] = UploadState(**terms)
        worker.announce()

    async def _run(self) -> None:
        timeouts = self._worker.deps.settings.timeouts
        delay = timeouts.first_retry
        try:
            while time.monotonic() < self._ends_at:
                try:
                    return await self._attempt()
                except Exception as error:
                    last = self._worker.uploads[self._task].problem
                    self._report(problem=self._worker.problem_of(error, last), progress="")
                # An outage must not fill the store with checkpoints that nothing else needs.
                if (
                    self._worker.rested_at != self._ticket.rested_at
                    and self._worker.record.checkpoint != self._ref
                ):
                    return None
                await asyncio.sleep(delay)
                delay = min(2 * delay, timeouts.longest_retry)
        finally:
            # The worker releases what its record does not name, and tries again if that fails.
            self._checkpoints.hand_over(self._holder, self._worker.uid)
            if not self._ref or self._ref != self._worker.record.checkpoint:
                self._worker.wake()

    async def _attempt(self) -> None:
        if not (ref := await self._hold()):
            return
        async with self._uploader.lock(self._worker.uid), self._uploader.turns:
            self._uploader.begun.add(self._task)
            with metrics.operation("upload"):
                stored = await self._write(ref)
        uploads = self._worker.uploads
        for task in [each for each, state in uploads.items() if state.result]:
            del uploads[task]
        result = Uploaded(stored=stored, summary=ref.summary)
        self._report(result=result, problem=None, progress="")

    async def _hold(self) -> CheckpointRef | None:
        """None if the worker has gone on meanwhile."""
        worker, moment = self._worker, self._ticket.rested_at
        if self._ref or worker.rested_at != moment:
            return self._ref
        ref: CheckpointRef | None = worker.record.checkpoint
        if ref:
            self._checkpoints.hold(ref, self._holder)
        elif isinstance(worker, SandboxWorker):
            ref = await capture_disk.capture_at_rest(worker, moment, self._holder)
        self._ref = ref
        return ref

    async def _write(self, ref: CheckpointRef) -> BucketCopy:
        checkpoint = await asyncio.to_thread(self._checkpoints.open, ref.id)
        manifest, record = checkpoint.manifest, self._record
        size = chunked_bytes(manifest) + sum(each.length for each in manifest.blobs)
        writer, deps = BucketWriter(self._area, share_of(size, self._show)), self._worker.deps
        wait = partial(deps.exchange.wait_until_whole, manifest.machine.image)
        blobs = {
            each.sha256: await deps.blob_uploads.index_of(each, writer, self._ticket, self._ends_at, wait)
            for each in manifest.blobs
        }
        index = await writer.in_thread(
            lambda: writer.write_checkpoint(checkpoint, record, self._ticket.bases)
        )
        digest = hashlib.sha256(record).hexdigest() if record else None
        return BucketCopy(checkpoint=ref.id, record=digest, index=index, blobs=blobs)

    def _show(self, share: str) -> None:
        if not self._task.done() and not self._worker.uploads[self._task].result:
            self._report(progress=f"{share} is in the bucket.")

    def _report(self, **changes: object) -> None:
        uploads = self._worker.uploads
        uploads[self._task] = uploads[self._task].model_copy(update=changes)
        self._worker.announce()

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._uploader.begun.discard(task)
        if (state := self._worker.uploads.get(task)) and not state.result:
            del self._worker.uploads[task]
            self._worker.announce()
