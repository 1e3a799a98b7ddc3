"""Importing a checkpoint from a peer or from the bucket.

It is staged in the worker's directory, so that it outlasts a failure or a crash, and goes with the worker.
Saving the worker's record commits the import.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress

from emberbox_agent import metrics
from emberbox_agent.admission.quotas import Purpose
from emberbox_agent.errors import AgentError, CorruptError
from emberbox_agent.lifecycle.progress import share_of
from emberbox_agent.lifecycle.worker import AnyWorker
from emberbox_agent.sharing import borrowing
from emberbox_agent.store import assembly, durable
from emberbox_agent.store.blobs import Artifact, Blob
from emberbox_agent.store.checkpoint import (
    IMPORTER,
    MANIFEST,
    Checkpoint,
    chunked_bytes,
    chunked_files,
    whole_files,
)
from emberbox_agent.store.manifest import CheckpointRef
from emberbox_agent.transfer import vetting
from emberbox_agent.transfer.bucket_reader import BucketReader
from emberbox_agent.transfer.download import Download
from emberbox_agent.transfer.peer import Peer
from emberbox_agent.transfer.remote import Remote
from emberbox_node.tickets import BucketTicket, ImageTicket, Ticket

_STAGING = ".import"
_RELATIVE_LIMIT = 16


class Import:
    """One attempt, with one ticket."""

    def __init__(
        self, worker: AnyWorker, ticket: Ticket | BucketTicket, remote: Remote, content: bytes
    ) -> None:
        settings = worker.deps.settings
        self.ticket, self.remote = ticket, remote
        self.manifest = vetting.parse(content, ticket.checkpoint, remote.name, worker.namespace, settings)
        released = ticket.trusted_programs if isinstance(ticket, BucketTicket) else []
        trusted = [*settings.transfers.trusted_programs, *released]
        vetting.require_trusted_programs(self.manifest, worker.store.blobs, trusted)
        self._worker, self._store, self._content = worker, worker.store, content
        self._artifact = Artifact(length=len(content), sha256=ticket.checkpoint)
        self._staged = worker.directory / _STAGING / ticket.checkpoint

    async def hold(self, purpose: Purpose, is_urgent: bool = False) -> CheckpointRef:
        """Bring the checkpoint into the store. `clean_up` releases it, unless the record names it."""
        worker, id = self._worker, self.ticket.checkpoint
        turn = worker.deps.urgent_imports if is_urgent else worker.deps.imports
        async with self._store.gc_lock:
            worker.importing = self.manifest.blobs
        try:
            # Those that need the same checkpoint wait here, and then find it.
            async with self._store.checkpoints.lock(id):
                if not (ref := await self._hold_if_present()):
                    async with turn:
                        ref = await self._download(purpose)
        finally:
            worker.importing = []
        await asyncio.to_thread(durable.remove, self._staged.parent)
        return ref

    async def _hold_if_present(self) -> CheckpointRef | None:
        checkpoints, id = self._store.checkpoints, self.ticket.checkpoint
        async with self._store.gc_lock:
            if not checkpoints.directory(id).exists():
                return None
            ref = assembly.reference(checkpoints.directory(id), self.manifest, self._artifact)
            checkpoints.hold(ref, self._worker.uid)
        await asyncio.to_thread(lambda: checkpoints.open(id).verify())
        return ref

    async def _download(self, purpose: Purpose) -> CheckpointRef:
        worker, manifest, in_thread = self._worker, self.manifest, self.remote.in_thread
        blobs = await in_thread(lambda: [each for each in manifest.blobs if not self._has(each)])
        image = manifest.machine.image
        if image.table and image.rootfs in blobs:
            try:
                stored = self._stored_image(image.table, image.rootfs.sha256)
                if await borrowing.for_checkpoint(worker.deps.exchange, image, stored, worker.progress.show):
                    blobs.remove(image.rootfs)
            finally:
                worker.progress.show("")
        size = sum(each.length for each in (*blobs, *whole_files(manifest).values()))
        size += chunked_bytes(manifest)
        await worker.node.quotas.reserve(worker, size, purpose)
        relatives = self._relatives()
        with self._showing_progress(size) as on_progress:
            download = Download(self.remote, self._staged, on_progress)
            await in_thread(self._prepare_staging)
            for blob in blobs:
                async with self._store.checkpoints.lock(blob.sha256):
                    with metrics.stage("blobs"):
                        await in_thread(lambda: self._download_blob(download, blob))  # noqa: B023
            with metrics.stage("download"):
                ref = await in_thread(lambda: self._download_files(download, relatives))
            await self._store.checkpoints.publish(self._staged, ref, worker.uid)
        worker.release_reservation()
        return ref

    def _stored_image(self, table: str, blob: str) -> ImageTicket | None:
        ticket, namespace = self.ticket, self._worker.namespace
        if isinstance(ticket, BucketTicket) and (index := ticket.stored.blobs.get(blob)):
            return ImageTicket(key=ticket.key, namespace=namespace, table=table, blob=blob, index=index)
        return None

    def _prepare_staging(self) -> None:
        if not self._staged.exists():
            durable.remove(self._staged.parent)
            durable.make_directory(self._staged.parent)
            durable.make_directory(self._staged)
        # An earlier attempt may have got as far as making them read-only.
        for path in self._staged.iterdir():
            path.chmod(0o600)

    def _download_blob(self, download: Download, blob: Blob) -> None:
        if not self._has(blob):
            self._store.blobs.publish(download.whole(blob.name, blob), blob)

    def _download_files(self, download: Download, relative_ids: list[str]) -> CheckpointRef:
        manifest, relatives = self.manifest, self._open_all(relative_ids)
        for name, artifact in whole_files(manifest).items():
            download.whole(name, artifact)
        for name, each in chunked_files(manifest).items():
            download.chunked(name, each.length, relatives)
        # Another import may have finished a blob that this one had begun.
        for name in (MANIFEST, IMPORTER, *(blob.name for blob in manifest.blobs)):
            (self._staged / name).unlink(missing_ok=True)
        durable.write_new(self._staged / MANIFEST, self._content)
        durable.write_new(self._staged / IMPORTER, self._worker.uid.encode())
        for path in self._staged.iterdir():
            path.chmod(durable.READ_ONLY)
        return assembly.reference(self._staged, manifest, self._artifact)

    def _has(self, blob: Blob) -> bool:
        with suppress(CorruptError):
            return bool(self._store.blobs.verified_path(blob))
        return False

    def _relatives(self) -> list[str]:
        """The namespace's checkpoints that may share chunks with this one, the likeliest first."""
        worker, size = self._worker, self.manifest.machine.size
        holders = [each for each in worker.node.workers if each.namespace == worker.namespace]
        holders.sort(key=lambda each: (each.serves != worker.uid, bool(each.claimed_disk_mib)))
        refs = [each.record.checkpoint for each in holders if each.record.checkpoint]
        if holders and holders[0].serves == worker.uid:
            refs = refs[:1]
        ids = dict.fromkeys(ref.id for ref in refs if ref.size.memory_mib == size.memory_mib)
        return list(ids)[:_RELATIVE_LIMIT]

    def _open_all(self, ids: list[str]) -> list[Checkpoint]:
        opened = []
        for id in ids:
            with suppress(AgentError, OSError):
                opened.append(self._store.checkpoints.open(id))
        return opened

    @contextmanager
    def _showing_progress(self, size: int) -> Iterator[Callable[[int], None]]:
        progress = self._worker.progress

        def show(share: str) -> None:
            # Whatever cut an earlier attempt short is over.
            self._worker.problem = None
            progress.show(f"{share} is in place.")

        try:
            yield share_of(size, show)
        finally:
            progress.show("")


@asynccontextmanager
async def attempt(worker: AnyWorker) -> AsyncIterator[Import]:
    """Get a ticket, and with it the manifest."""
    ticket = await worker.ticket()
    remote = (
        BucketReader(worker.deps.area(worker.namespace, ticket.key), ticket.stored)
        if isinstance(ticket, BucketTicket)
        else Peer(ticket, worker.deps.settings)
    )
    with closing(remote), metrics.operation("import"):
        content = await worker.unless_deleted(remote.in_thread(lambda: remote.small_file(MANIFEST)))
        yield Import(worker, ticket, remote, content)
