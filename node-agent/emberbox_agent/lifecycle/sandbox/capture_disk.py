"""Capturing a sandbox's drives without its memory. A crash leaves only garbage."""

import asyncio
import hashlib
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from pathlib import Path

from emberbox_agent.admission.quotas import Purpose
from emberbox_agent.errors import AgentError, CorruptError
from emberbox_agent.lifecycle.sandbox.capture import drive_bases, prepare_guest, provenance_of
from emberbox_agent.lifecycle.sandbox.record import Stage
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.lifecycle.worker import Content
from emberbox_agent.store import assembly, disks, durable, usage
from emberbox_agent.store.blobs import Blob
from emberbox_agent.store.checkpoint import DISK
from emberbox_agent.store.manifest import CheckpointRef, Image, Machine, Provenance, Workload
from emberbox_agent.transfer.remote import Transfer
from emberbox_agent.vmm.api import VmmError
from emberbox_api.sizes import MIB
from emberbox_api.status import Reason
from emberbox_node.wire import Size

_NO_IMAGE = Blob(name="rootfs", length=1, sha256=hashlib.sha256(bytes(1)).hexdigest())


async def capture_disk(sandbox: SandboxWorker) -> Content:
    """The sandbox holds the result until its next `clean_up`."""
    purpose = Purpose.DEPARTURE if sandbox.desired.leaving else Purpose.COPY
    await _create_if_new(sandbox)
    await sandbox.node.quotas.reserve(sandbox, sum(map(usage.allocated, sandbox.drives.values())), purpose)
    async with _staging(sandbox) as staged:
        await _clone(sandbox, staged)
        provenance, bases = _provenance(sandbox), await drive_bases(sandbox)
        checkpoint = await asyncio.to_thread(assembly.assemble, staged, None, bases, provenance)
        await sandbox.store.checkpoints.publish(staged, checkpoint, sandbox.uid)
    return Content(checkpoint, sandbox.workload.network)


async def capture_volume(sandbox: SandboxWorker, name: str) -> Content:
    """Capture a volume that is being given back. It becomes the disk of a machine that has nothing else."""
    volume = next((each for each in sandbox.record.volumes if each.name == name and each.is_writer), None)
    is_releasing = any(each.name == name and each.is_releasing for each in sandbox.desired.volumes or ())
    if not (volume and is_releasing and sandbox.record.stage in (Stage.PREPARED, Stage.STOPPED)):
        raise AgentError(
            Reason.SOURCE_NOT_READY, f"Sandbox {sandbox.desired.name} is not giving {name} back."
        )
    path, store = sandbox.drives[volume.file], sandbox.store
    await sandbox.node.quotas.reserve(sandbox, usage.allocated(path), Purpose.DEPARTURE)
    base = (await drive_bases(sandbox)).get(volume.file)

    def add_empty_image() -> Blob:
        with suppress(CorruptError):
            store.blobs.verified_path(_NO_IMAGE)
            return _NO_IMAGE
        staged = store.layout.scratch / f"empty-{secrets.token_hex(8)}"
        try:
            staged.mkdir()
            durable.write_new(staged / "rootfs", bytes(1))
            return store.blobs.add(staged / "rootfs", "rootfs")
        finally:
            durable.discard(staged)

    def assemble(staged: Path, image: Image) -> CheckpointRef:
        assembly.stage_drives(staged, {DISK: path})
        machine = Machine(
            image=image, size=Size(cpu=1, memory_mib=1, disk_mib=volume.size_mib), workload=Workload()
        )
        fields = {"machine": machine, "inherited": None, "applied": None}
        provenance = provenance_of(sandbox).model_copy(update=fields)
        return assembly.assemble(staged, None, {DISK: base} if base else {}, provenance)

    async with _staging(sandbox) as staged:
        async with store.gc_lock:
            image = Image(digest="", rootfs=await asyncio.to_thread(add_empty_image))
            sandbox.importing = [image.rootfs]
        checkpoint = await asyncio.to_thread(assemble, staged, image)
        await store.checkpoints.publish(staged, checkpoint, sandbox.uid)
    await sandbox.commit(sandbox.record.with_volume(volume.file, is_saved=True))
    sandbox.announce()
    return Content(checkpoint, None)


async def capture_at_rest(sandbox: SandboxWorker, moment: datetime, holder: str) -> CheckpointRef | None:
    """For an upload. The sandbox waits only for the clone. None if it no longer rests at that moment."""
    store, threads = sandbox.store, Transfer()
    staged = store.layout.scratch / f"capture-{secrets.token_hex(8)}"
    try:
        async with sandbox.between_steps():
            if sandbox.rested_at != moment or sandbox.deleted.is_set():
                return None
            await _create_if_new(sandbox)
            await threads.in_thread(lambda: assembly.stage_drives(staged, sandbox.drives))
            provenance = _provenance(sandbox)
        checkpoint = await threads.in_thread(lambda: assembly.assemble(staged, None, {}, provenance))
        publishing = asyncio.ensure_future(store.checkpoints.publish(staged, checkpoint, holder))
        try:
            await asyncio.shield(publishing)
        finally:
            await asyncio.wait([publishing])
        return checkpoint
    finally:
        await asyncio.to_thread(durable.discard, staged)


@asynccontextmanager
async def _staging(sandbox: SandboxWorker) -> AsyncIterator[Path]:
    staged = sandbox.store.layout.scratch / f"capture-{secrets.token_hex(8)}"
    try:
        yield staged
    except (OSError, VmmError) as error:
        raise AgentError(Reason.CAPTURE_FAILED, f"Cannot capture {sandbox.desired.name}: {error}") from error
    finally:
        await asyncio.to_thread(durable.discard, staged)


async def _create_if_new(sandbox: SandboxWorker) -> None:
    if sandbox.record.stage is Stage.PREPARED and not sandbox.disk.exists():
        await disks.create(sandbox.disk, sandbox.machine.size.disk_mib, sandbox.store.layout.scratch)


async def _clone(sandbox: SandboxWorker, staged: Path) -> None:
    if vm := sandbox.vm:
        if vm.frozen_for_space:
            raise AgentError(
                Reason.STORE_FULL, "The guest cannot flush its disk while its node's store is full."
            )
        await prepare_guest(sandbox)
        await sandbox.unless_deleted(sandbox.runner.flush_disk())
        await vm.freeze()
    await asyncio.to_thread(assembly.stage_drives, staged, sandbox.drives)
    if vm and not sandbox.frozen_by_deadline:
        await vm.thaw()


def _provenance(sandbox: SandboxWorker) -> Provenance:
    # A boot that failed may have grown the file already.
    size = sandbox.machine.size.model_copy(update={"disk_mib": sandbox.disk.stat().st_size // MIB})
    provenance = provenance_of(sandbox)
    return provenance.model_copy(update={"machine": provenance.machine.model_copy(update={"size": size})})
