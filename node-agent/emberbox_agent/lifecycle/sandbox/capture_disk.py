"""Capturing a sandbox's disk alone. The record does not change, so a crash leaves only garbage."""

import asyncio
import secrets
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from emberbox_agent.admission.quotas import Purpose
from emberbox_agent.errors import AgentError, CorruptError
from emberbox_agent.lifecycle.sandbox.capture import prepare_guest
from emberbox_agent.lifecycle.sandbox.record import Stage
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.lifecycle.worker import Content
from emberbox_agent.store import assembly, disks, durable, usage
from emberbox_agent.store.assembly import Base
from emberbox_agent.store.checkpoint import DISK
from emberbox_agent.store.manifest import CheckpointRef, Provenance
from emberbox_agent.transfer.remote import Transfer
from emberbox_agent.vmm.api import VmmError
from emberbox_api.sizes import MIB
from emberbox_api.status import Reason


async def capture_disk(sandbox: SandboxWorker) -> Content:
    """The sandbox holds the result until its next `clean_up`."""
    store, purpose = sandbox.store, Purpose.DEPARTURE if sandbox.desired.leaving else Purpose.COPY
    await _create_if_new(sandbox)
    await sandbox.node.quotas.reserve(sandbox, usage.allocated(sandbox.disk), purpose)
    staged = store.layout.scratch / f"capture-{secrets.token_hex(8)}"
    try:
        await _clone(sandbox, staged)
        provenance = _provenance(sandbox)
        checkpoint = await asyncio.to_thread(
            lambda: assembly.assemble_disk(staged, _base(sandbox), provenance)
        )
        await store.checkpoints.publish(staged, checkpoint, sandbox.uid)
    except (OSError, VmmError) as error:
        raise AgentError(Reason.CAPTURE_FAILED, f"Cannot capture {sandbox.desired.name}: {error}") from error
    finally:
        await asyncio.to_thread(durable.discard, staged)
    return Content(checkpoint, sandbox.workload.network)


async def capture_at_rest(sandbox: SandboxWorker, moment: datetime, holder: str) -> CheckpointRef | None:
    """For an upload. The sandbox waits only for the clone. None if it no longer rests at that moment."""
    store, threads = sandbox.store, Transfer()
    staged = store.layout.scratch / f"capture-{secrets.token_hex(8)}"
    try:
        async with sandbox.between_steps():
            if sandbox.rested_at != moment or sandbox.deleted.is_set():
                return None
            await _create_if_new(sandbox)
            await threads.in_thread(lambda: assembly.stage_disk(staged, sandbox.disk))
            provenance = _provenance(sandbox)
        checkpoint = await threads.in_thread(lambda: assembly.assemble_disk(staged, None, provenance))
        publishing = asyncio.ensure_future(store.checkpoints.publish(staged, checkpoint, holder))
        try:
            await asyncio.shield(publishing)
        finally:
            await asyncio.wait([publishing])
        return checkpoint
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
    await asyncio.to_thread(assembly.stage_disk, staged, sandbox.disk)
    if vm and not sandbox.frozen_by_deadline:
        await vm.thaw()


def _provenance(sandbox: SandboxWorker) -> Provenance:
    # A boot that failed may have grown the file already.
    size = sandbox.machine.size.model_copy(update={"disk_mib": sandbox.disk.stat().st_size // MIB})
    return Provenance(
        sandbox_uid=sandbox.uid,
        sandbox_name=sandbox.desired.name,
        namespace=sandbox.namespace,
        created_at=datetime.now(UTC),
        machine=sandbox.machine.model_copy(update={"workload": sandbox.workload, "size": size}),
    )


def _base(sandbox: SandboxWorker) -> Base | None:
    with suppress(CorruptError):
        if ref := sandbox.record.checkpoint:
            previous = sandbox.store.checkpoints.open(ref.id)
            return Base(previous.verified_path(DISK), previous.table(DISK))
    return None
