"""Restore: resume a paused guest, or start a copy, from a checkpoint."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from emberbox_agent import metrics
from emberbox_agent.errors import AgentError, StalledError, UnusableCheckpointError
from emberbox_agent.lifecycle.checkpoint import CheckpointWorker
from emberbox_agent.lifecycle.sandbox import plan
from emberbox_agent.lifecycle.sandbox.record import Stage, Start
from emberbox_agent.lifecycle.sandbox.steps import start
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.lifecycle.worker import AnyWorker
from emberbox_agent.store import disks
from emberbox_agent.store.checkpoint import MEMORY, STATE, Checkpoint
from emberbox_agent.store.manifest import CheckpointRef
from emberbox_agent.vmm import api, jail
from emberbox_agent.vmm.launcher import raise_failed_start
from emberbox_agent.vmm.vm import Vm
from emberbox_agent.vmm.warm import WarmGuest
from emberbox_api.network import RateLimits
from emberbox_api.sandbox import OnMemoryLoss, State
from emberbox_api.status import Reason

log = logging.getLogger(__name__)

_SILENT_RESTORE_LIMIT = 3
_ADVICE = "Nothing was changed. Fix that, or set spec.onMemoryLoss to ColdBoot to boot from the disk alone."


async def restore(sandbox: SandboxWorker) -> None:
    desired, is_copy = sandbox.desired, sandbox.record.stage is Stage.COPIED
    record = await start.with_new_workload(sandbox, desired) if is_copy else sandbox.record
    sandbox.node.capacity.claim(sandbox, sandbox.machine.size)
    try:
        vm = await _restore_vm(sandbox)
    except UnusableCheckpointError as error:
        return await _discard_memory(sandbox, error)
    except AgentError as error:
        if sandbox.machine.image.table in sandbox.store.blobs.partial:
            # Its silence may only be a wait for its image.
            raise
        # A guest that had hung when it was captured restores perfectly, and never answers.
        sandbox.silent_restores += error.reason is Reason.GUEST_UNRESPONSIVE
        if error.reason is Reason.GUEST_UNRESPONSIVE and sandbox.silent_restores >= _SILENT_RESTORE_LIMIT:
            return await _discard_memory(sandbox, error)
        raise
    sandbox.silent_restores = 0
    sandbox.own_vm(vm)
    record = record.restored(
        vm.record, plan.pending_setup(Start.COPY if is_copy else Start.RESUME, desired, record)
    )
    # No quota holds up a start that only leads to a stop, so that stop cannot be called off.
    await sandbox.commit(record.stopping() if desired.state is State.STOPPED else record)
    return None


def verified_files(worker: AnyWorker, ref: CheckpointRef) -> tuple[Checkpoint, dict[str, Path]]:
    """Verify all of a checkpoint, and that this node can use it. Return the files that a VMM loads."""
    checkpoint = worker.store.checkpoints.open(ref.id)
    manifest = checkpoint.manifest
    if manifest.compatibility and manifest.runtime:
        any_class = isinstance(worker, SandboxWorker) and worker.desired.any_class
        worker.deps.host.require_match(manifest.compatibility, manifest.runtime, any_class)
    checkpoint.verify()
    files = {api.STATE: checkpoint.directory / STATE, api.MEMORY: checkpoint.directory / MEMORY}
    return checkpoint, files | {jail.IMAGE: checkpoint.image_path()}


async def _restore_vm(sandbox: SandboxWorker) -> Vm:
    ref = sandbox.record.checkpoint
    assert ref
    with metrics.stage("verify"):
        checkpoint, files = await asyncio.to_thread(verified_files, sandbox, ref)
    manifest = checkpoint.manifest
    is_copy = manifest.sandbox_uid != sandbox.uid
    warm = sandbox.deps.warm.take(ref.id, sandbox.limits.egress) if _may_start_warm(sandbox) else None
    async with _thawed(sandbox, warm) if warm else _loaded(sandbox, checkpoint, files) as vm:
        vm.rate_limits, vm.index = None if manifest.throttled else RateLimits(), manifest.index
        await start.greet(sandbox, vm, is_new=is_copy)
    if is_copy or sandbox.record.is_rewound:
        vm.readers.take_over(expected_back=False)
    return vm


def _may_start_warm(sandbox: SandboxWorker) -> bool:
    """Checkpoints can share content, and only its own source says whether its processes may have run."""
    record, source = sandbox.record, sandbox.node.find(sandbox.desired.source.checkpoint or "")
    is_allowed = isinstance(source, CheckpointWorker) and source.warm_guests_wanted > 0
    # A volume must be in the jail from the start.
    return is_allowed and record.stage is Stage.COPIED and not (record.is_rewound or record.volumes)


@asynccontextmanager
async def _loaded(
    sandbox: SandboxWorker, checkpoint: Checkpoint, files: dict[str, Path]
) -> AsyncIterator[Vm]:
    manifest = checkpoint.manifest
    assert manifest.runtime
    with metrics.stage("verify"):
        await asyncio.to_thread(sandbox.replace_drives, checkpoint)
    async with sandbox.deps.launcher.starting(
        sandbox.id,
        manifest.runtime,
        manifest.machine.size,
        sandbox.drives,
        files,
        sandbox.limits.egress,
        sandbox.credentials,
    ) as vm:
        with metrics.stage("load"):
            await vm.api.restore()
        yield vm


@asynccontextmanager
async def _thawed(sandbox: SandboxWorker, warm: WarmGuest) -> AsyncIterator[Vm]:
    """Its rules are in force before it runs again."""
    try:
        with metrics.stage("claim"):
            await sandbox.deps.launcher.hand_over(
                warm.vm, sandbox.id, sandbox.limits.egress, sandbox.credentials
            )
            await asyncio.to_thread(disks.move, warm.disk, sandbox.disk)
            await warm.vm.thaw()
        yield warm.vm
    except Exception as error:
        printed = warm.vm.console()
        await sandbox.deps.warm.discard(warm)
        raise_failed_start(error, printed)


async def _discard_memory(sandbox: SandboxWorker, cause: AgentError) -> None:
    """Fall back to the disk alone, but only if the user has allowed that."""
    if sandbox.desired.on_memory_loss is not OnMemoryLoss.COLD_BOOT:
        raise StalledError(cause.reason, f"{cause}. {_ADVICE}") from cause
    log.warning("%s: discarding its memory: %s", sandbox, cause)
    if sandbox.record.checkpoint and (sandbox.record.stage is Stage.COPIED or sandbox.record.is_rewound):
        await sandbox.clone_drives(sandbox.record.checkpoint)
    await sandbox.commit(sandbox.record.memory_discarded())
