"""Capturing a guest that goes on running, and the parts of a capture that `steps/pause.py` uses too."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from datetime import UTC, datetime

from emberbox_agent import metrics
from emberbox_agent.admission.quotas import Purpose
from emberbox_agent.errors import AgentError, CorruptError, StalledError
from emberbox_agent.lifecycle.sandbox import plan
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.lifecycle.worker import Content
from emberbox_agent.store import assembly, durable, usage
from emberbox_agent.store.assembly import Base, Snapshot
from emberbox_agent.store.checkpoint import DISK, MEMORY
from emberbox_agent.store.manifest import CheckpointRef, Provenance
from emberbox_agent.vmm import runtime, working_set
from emberbox_agent.vmm.api import VmmError
from emberbox_agent.workload import hooks
from emberbox_agent.workload.hooks import AfterRestore
from emberbox_api.network import RateLimits
from emberbox_api.sizes import MIB
from emberbox_api.status import Reason

log = logging.getLogger(__name__)


async def capture_live(sandbox: SandboxWorker, is_for_move: bool) -> Content:
    """Capture a guest for a copy, or for the first pass of its move."""
    began = asyncio.get_running_loop().time()
    await reserve_room(sandbox, Purpose.DEPARTURE if is_for_move else Purpose.COPY)
    await prepare_guest(sandbox, must_go_on=is_for_move)
    try:
        return await _capture_and_thaw(sandbox, began)
    finally:
        # Nobody asked for this capture, so the guest gets back what its hook has dropped.
        spec = sandbox.workload.hooks
        if is_for_move and spec and spec.before_capture and spec.after_restore:
            sandbox.after_restore.cancel()
            sandbox.after_restore = AfterRestore()
            await sandbox.commit(sandbox.record.with_after_restore_pending())


async def _capture_and_thaw(sandbox: SandboxWorker, began: float) -> Content:
    """A crash leaves what it would in a pause, but the guest thaws early."""
    vm = sandbox.running_vm
    async with capturing(sandbox) as capture:
        await sandbox.commit(sandbox.record.capture_begun(sandbox.reserved_bytes))
        async with capture.snapshot() as snapshot:
            await capture.clone_disk()
            await vm.thaw()
            checkpoint = await capture.assemble(snapshot)
        await capture.publish(checkpoint)
    await sandbox.commit(sandbox.record.captured(checkpoint))
    sandbox.last_capture_began = began
    await read_ahead(sandbox, checkpoint)
    return Content(checkpoint, sandbox.workload.network)


async def reserve_room(sandbox: SandboxWorker, purpose: Purpose) -> None:
    # When the node is shutting down, a refusal would cost the memory. Only a full disk can stop that pause.
    if not sandbox.node.suspended:
        at_most = sandbox.machine.size.memory_mib * MIB + usage.allocated(sandbox.disk)
        await sandbox.node.quotas.reserve(
            sandbox, at_most, Purpose.DEPARTURE if sandbox.desired.leaving else purpose
        )


async def prepare_guest(sandbox: SandboxWorker, must_go_on: bool = False) -> None:
    """Run the hook `beforeCapture`, and note any disk errors, which the checkpoint inherits."""
    vm, spec = sandbox.running_vm, sandbox.workload.hooks
    if sandbox.frozen_by_deadline:
        await vm.thaw()
    try:
        if spec and spec.before_capture and not sandbox.record.pending_setup:
            if vm.frozen_for_space:
                raise AgentError(Reason.STORE_FULL, "Its hook cannot run while its node's store is full.")
            hook = hooks.run(sandbox.runner, "beforeCapture", spec.before_capture, spec.timeout_seconds)
            with sandbox.progress.waiting_for("hooks.beforeCapture"):
                await sandbox.unless_deleted(hook)
    except AgentError as error:
        if not (must_go_on or plan.must_rest(sandbox.desired, sandbox.node.suspended)):
            raise
        log.warning("%s: capturing it all the same: %s", sandbox, error)
    if sandbox.desired.flushes and not (sandbox.record.pending_setup or vm.frozen_for_space):
        await sandbox.unless_deleted(sandbox.runner.flush_disk())
    vm.look_for_disk_errors()
    await sandbox.record_disk_errors()


class Capture:
    """A checkpoint that is being made in the store's scratch directory."""

    def __init__(self, sandbox: SandboxWorker, memory_base: Base | None, disk_base: Base | None) -> None:
        self._sandbox, self._vm = sandbox, sandbox.running_vm
        self.directory = sandbox.store.layout.scratch / f"capture-{secrets.token_hex(8)}"
        # After a cold boot there is no base, and a Diff is relative to zeros.
        has_baseline = sandbox.record.baseline_known and bool(memory_base or not sandbox.record.checkpoint)
        can_diff = sandbox.deps.diff_snapshots and runtime.writes_sound_diffs(self._vm.record.runtime)
        self._is_diff = has_baseline and can_diff
        self._bases = memory_base if self._is_diff else None, disk_base
        self._provenance = Provenance(
            sandbox_uid=sandbox.uid,
            sandbox_name=sandbox.desired.name,
            namespace=sandbox.namespace,
            index=self._vm.index,
            created_at=datetime.now(UTC),
            machine=sandbox.machine.model_copy(update={"workload": sandbox.workload}),
            runtime=self._vm.record.runtime,
            compatibility=sandbox.deps.host.compatibility(self._vm.record.runtime),
            throttled=self._vm.rate_limits != RateLimits(),
        )

    def snapshot(self) -> AbstractAsyncContextManager[Snapshot]:
        return self._vm.frozen_snapshot(self._is_diff)

    async def clone_disk(self) -> None:
        with metrics.stage("disk"):
            await asyncio.to_thread(assembly.stage_disk, self.directory, self._sandbox.disk)

    async def assemble(self, snapshot: Snapshot) -> CheckpointRef:
        with metrics.stage("assemble"):
            return await asyncio.to_thread(
                assembly.assemble, self.directory, snapshot, *self._bases, self._provenance
            )

    async def publish(self, checkpoint: CheckpointRef) -> None:
        with metrics.stage("publish"):
            await self._sandbox.store.checkpoints.publish(self.directory, checkpoint, self._sandbox.uid)
        self._sandbox.release_reservation()


@asynccontextmanager
async def capturing(sandbox: SandboxWorker) -> AsyncIterator[Capture]:
    """Choose between a Diff and a Full. Afterwards, discard whatever was not published."""
    memory_base, disk_base = await asyncio.to_thread(_bases, sandbox)
    capture = Capture(sandbox, memory_base, disk_base)
    try:
        yield capture
    except (OSError, VmmError, CorruptError) as error:
        if isinstance(error, CorruptError) and memory_base:
            sandbox.store.verified.forget(memory_base.path)
        raise AgentError(Reason.CAPTURE_FAILED, f"Cannot capture {sandbox.desired.name}: {error}") from error
    finally:
        await asyncio.to_thread(durable.discard, capture.directory)


async def read_ahead(sandbox: SandboxWorker, checkpoint: CheckpointRef) -> None:
    """Have the kernel cache the pages that the guest has used, so that the next restore finds them."""
    if sandbox.node.suspended or sandbox.desired.leaving:
        return
    pid, length = sandbox.running_vm.record.process.pid, checkpoint.size.memory_mib * MIB
    with metrics.stage("hint"):
        wanted = await asyncio.to_thread(working_set.of, pid, length)
    # Nothing waits for this.
    memory = sandbox.store.checkpoints.directory(checkpoint.id) / MEMORY
    asyncio.get_running_loop().run_in_executor(None, working_set.fetch, memory, wanted)


def _bases(sandbox: SandboxWorker) -> tuple[Base | None, Base | None]:
    """The previous memory and disk. Most damage to them only makes this capture a Full."""
    if not (ref := sandbox.record.checkpoint):
        return None, None
    try:
        previous = sandbox.store.checkpoints.open(ref.id)
        memory_table = previous.table(MEMORY)
        try:
            memory = previous.verified_path(MEMORY)
        except CorruptError as error:
            # A Full would read the damage through the VMM's mapping, and give it a new digest.
            if sandbox.record.maps_checkpoint and (previous.directory / MEMORY).exists():
                message = (
                    f"{error}, and the running guest's memory is loaded from it. Restore the file from a"
                    " backup, or set spec.state to Stopped to keep the disk alone."
                )
                raise StalledError(Reason.CHECKPOINT_CORRUPT, message) from error
            raise
        return Base(memory, memory_table), Base(previous.verified_path(DISK), previous.table(DISK))
    except CorruptError as error:
        log.warning("not building on checkpoint %s: %s", ref.id, error)
        return None, None
