"""From a running VM to a published checkpoint. The sandbox's record is the caller's business."""

import asyncio
import logging
from datetime import UTC, datetime
from pathlib import Path

from emberbox_agent import metrics
from emberbox_agent.errors import AgentError, CorruptError, StalledError
from emberbox_agent.lifecycle.plan import SandboxRecord
from emberbox_agent.lifecycle.services import Services
from emberbox_agent.store import assembly, checkpoints, durable
from emberbox_agent.store.assembly import Base
from emberbox_agent.store.checkpoints import Checkpoint
from emberbox_agent.store.manifest import CheckpointRef, Provenance
from emberbox_agent.vmm import runtime, working_set
from emberbox_agent.vmm.api import VmmError
from emberbox_agent.vmm.vm import Vm
from emberbox_api.network import RateLimits
from emberbox_api.sizes import MIB
from emberbox_api.status import Reason
from emberbox_node.wire import Desired

log = logging.getLogger(__name__)


async def capture(
    services: Services, who: Desired, before: SandboxRecord, vm: Vm, disk: Path, id: str, keep_running: bool
) -> CheckpointRef:
    """`before` is the record as it was before this capture made the baseline unknown."""
    assert before.machine
    memory_base, disk_base = await asyncio.to_thread(_bases, services, before)
    # After a cold boot there is no base, and a Diff is relative to zeros.
    diff = services.diff_snapshots and before.baseline_known and bool(memory_base or not before.checkpoint)
    diff = diff and runtime.writes_sound_diffs(vm.record.runtime)
    provenance = Provenance(
        sandbox_uid=who.uid,
        sandbox_name=who.name,
        namespace=who.namespace,
        index=vm.index,
        created_at=datetime.now(UTC),
        machine=before.machine,
        runtime=vm.record.runtime,
        compatibility=services.host.compatibility(vm.record.runtime),
        throttled=vm.rate_limits != RateLimits(),
    )
    staged = services.layout.scratch / id
    try:
        # A crash from here on leaves a frozen VM, which the next agent thaws, and litter, which it sweeps.
        async with vm.frozen_snapshot(diff) as snapshot:
            with metrics.stage("disk"):
                await asyncio.to_thread(assembly.stage_disk, staged, disk)
            if keep_running:
                await vm.thaw()
            with metrics.stage("assemble"):
                ref = await asyncio.to_thread(
                    assembly.assemble,
                    staged,
                    id,
                    snapshot,
                    memory_base if diff else None,
                    disk_base,
                    provenance,
                )
        with metrics.stage("publish"):
            await asyncio.to_thread(services.checkpoints.publish, staged, id)
    except (OSError, VmmError, CorruptError) as error:
        if isinstance(error, CorruptError) and memory_base:
            services.verified.forget(memory_base.path)
        raise AgentError(Reason.CAPTURE_FAILED, f"Cannot capture {who.name}: {error}") from error
    finally:
        await asyncio.to_thread(durable.discard, staged)
    return ref


async def keep_warm(services: Services, vm: Vm, captured: CheckpointRef) -> None:
    with metrics.stage("hint"):
        wanted = await asyncio.to_thread(
            working_set.of, vm.record.process.pid, captured.size.memory_mib * MIB
        )
    # Nothing waits for this.
    memory = services.checkpoints.directory(captured.id) / checkpoints.MEMORY
    asyncio.get_running_loop().run_in_executor(None, working_set.fetch, memory, wanted)


def _bases(services: Services, record: SandboxRecord) -> tuple[Base | None, Base | None]:
    """The previous memory and disk. Most damage to them only makes this capture a complete one."""
    if not record.checkpoint:
        return None, None
    try:
        previous = services.checkpoints.open(record.checkpoint)
        memory_table = previous.table(checkpoints.MEMORY)
        memory = Base(_verified_memory(previous, record.maps_checkpoint), memory_table)
        return memory, Base(previous.verified(checkpoints.DISK), previous.table(checkpoints.DISK))
    except CorruptError as error:
        log.warning("not building on checkpoint %s: %s", record.checkpoint.id, error)
        return None, None


def _verified_memory(previous: Checkpoint, is_mapped: bool) -> Path:
    try:
        return previous.verified(checkpoints.MEMORY)
    except CorruptError as error:
        # A Full would read the damage through the VMM's mapping, and give it a fresh digest.
        if is_mapped and (previous.directory / checkpoints.MEMORY).exists():
            raise StalledError(
                Reason.CHECKPOINT_CORRUPT,
                f"{error}, and the running guest's memory is loaded from it. Put the file back as it was,"
                " or set spec.state to Stopped to keep the disk alone.",
            ) from error
        raise
