"""Capturing a guest that goes on running, and the parts of a capture that `steps/pause.py` uses too."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from datetime import UTC, datetime
from enum import Enum, auto

from emberbox_agent import metrics
from emberbox_agent.admission.quotas import Purpose
from emberbox_agent.errors import AgentError, CorruptError, StalledError
from emberbox_agent.guest.channel import GuestError
from emberbox_agent.lifecycle.sandbox import plan
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.lifecycle.worker import Content
from emberbox_agent.store import assembly, durable, usage
from emberbox_agent.store.assembly import Base, Snapshot
from emberbox_agent.store.checkpoint import DISK, MEMORY
from emberbox_agent.store.manifest import CheckpointRef, Provenance
from emberbox_agent.vmm import runtime, working_set
from emberbox_agent.vmm.api import VmmError
from emberbox_agent.workload import drives, hooks
from emberbox_api.network import RateLimits
from emberbox_api.sizes import MIB
from emberbox_api.status import Reason

log = logging.getLogger(__name__)


class Occasion(Enum):
    COPY = auto()
    MOVE = auto()
    """Its first pass."""
    POINT = auto()


async def capture_live(sandbox: SandboxWorker, occasion: Occasion) -> Content:
    """Unless someone has asked for the capture, the guest gets back what its hook has dropped."""
    began, spec = asyncio.get_running_loop().time(), sandbox.workload.hooks
    drops, restores = bool(spec and spec.before_capture), bool(spec and spec.after_restore)
    if occasion is Occasion.POINT and drops and not restores:
        raise StalledError(
            Reason.HOOK_FAILED, "Add hooks.afterRestore, to put back what beforeCapture drops."
        )
    await reserve_room(sandbox, Purpose.DEPARTURE if occasion is Occasion.MOVE else Purpose.COPY)
    gives_back = occasion is not Occasion.COPY and drops and restores and not sandbox.record.pending_setup
    async with _between_hooks(sandbox) if gives_back else nullcontext():
        await prepare_guest(sandbox, occasion)
        return await _capture_and_thaw(sandbox, began)


async def run_after_restore(sandbox: SandboxWorker) -> None:
    if (spec := sandbox.workload.hooks) and spec.after_restore:
        await sandbox.running_vm.thaw()
        hook = hooks.run(sandbox.runner, "afterRestore", spec.after_restore, spec.timeout_seconds)
        await sandbox.unless_deleted(hook)
    await sandbox.commit(sandbox.record.with_after_restore(False))


@asynccontextmanager
async def _between_hooks(sandbox: SandboxWorker) -> AsyncIterator[None]:
    """New commands wait meanwhile. After a failure or a crash, the record has the hook run as a step."""
    sandbox.is_between_hooks = True
    try:
        await sandbox.commit(sandbox.record.with_after_restore(True))
        yield
        with suppress(AgentError):
            await run_after_restore(sandbox)
    finally:
        sandbox.is_between_hooks = False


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
        at_most = sandbox.machine.size.memory_mib * MIB + sum(map(usage.allocated, sandbox.drives.values()))
        await sandbox.node.quotas.reserve(
            sandbox, at_most, Purpose.DEPARTURE if sandbox.desired.leaving else purpose
        )


async def prepare_guest(sandbox: SandboxWorker, occasion: Occasion | None = None) -> None:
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
        must_go_on = occasion is Occasion.MOVE or plan.must_rest(sandbox.desired, sandbox.node.suspended)
        if occasion is Occasion.POINT or not must_go_on:
            raise
        log.warning("%s: capturing it all the same: %s", sandbox, error)
    if sandbox.desired.flushes and not (sandbox.record.pending_setup or vm.frozen_for_space):
        await sandbox.unless_deleted(sandbox.runner.flush_disk())
    await free_unused(sandbox)
    vm.look_for_disk_errors()
    await sandbox.record_disk_errors()


async def free_unused(sandbox: SandboxWorker) -> None:
    """Give the node back the room of what the guest has deleted. A failure only leaves that for later."""
    vm, overheads = sandbox.running_vm, sandbox.overheads
    if vm.frozen_for_space or vm.may_be_hung or sandbox.node.suspended:
        return
    try:
        for name, path in sandbox.drives.items():
            if name == DISK or any(each.file == name and each.is_mounted for each in sandbox.record.volumes):
                overheads[name] = await drives.free_unused(
                    vm, sandbox.runner, name, path, overheads.get(name, 0)
                )
    except (GuestError, VmmError, OSError) as error:
        log.warning("%s: cannot free its unused blocks: %r", sandbox, error)


def provenance_of(sandbox: SandboxWorker) -> Provenance:
    return Provenance(
        sandbox_uid=sandbox.uid,
        sandbox_name=sandbox.desired.name,
        namespace=sandbox.namespace,
        created_at=datetime.now(UTC),
        machine=sandbox.machine.model_copy(update={"workload": sandbox.workload}),
        inherited=sandbox.record.inherited,
        applied=sandbox.record.applied,
    )


async def drive_bases(sandbox: SandboxWorker) -> dict[str, Base]:
    """For each drive, an earlier file that shares blocks with it, so that only the others are hashed."""
    held = sandbox.store.checkpoints.held()
    origins = {each.file: held[each.origin] for each in sandbox.record.volumes if each.origin in held}
    # Until the next `clean_up`, since a drain removes a volume's Checkpoint while its writer is captured.
    for origin in origins.values():
        sandbox.store.checkpoints.hold(origin, sandbox.uid)
    return await asyncio.to_thread(_verified_bases, sandbox, origins)


def _verified_bases(sandbox: SandboxWorker, origins: dict[str, CheckpointRef]) -> dict[str, Base]:
    bases, open_checkpoint = {}, sandbox.store.checkpoints.open
    for name, origin in origins.items():
        with suppress(CorruptError):
            bases[name] = Base.of(open_checkpoint(origin.id), DISK)
    with suppress(CorruptError):
        if ref := sandbox.record.checkpoint:
            previous = open_checkpoint(ref.id)
            bases |= {
                name: Base.of(previous, name) for name in sandbox.drives.keys() & previous.chunked_files
            }
    return bases


class Capture:
    """A checkpoint that is being made in the store's scratch directory."""

    def __init__(self, sandbox: SandboxWorker, memory_base: Base | None, bases: dict[str, Base]) -> None:
        self._sandbox, self._vm = sandbox, sandbox.running_vm
        self.directory = sandbox.store.layout.scratch / f"capture-{secrets.token_hex(8)}"
        # After a cold boot there is no base, and a Diff is relative to zeros.
        has_baseline = sandbox.record.baseline_known and bool(memory_base or not sandbox.record.checkpoint)
        can_diff = sandbox.deps.diff_snapshots and runtime.writes_sound_diffs(self._vm.record.runtime)
        self._is_diff = has_baseline and can_diff
        self._bases = bases | ({MEMORY: memory_base} if memory_base and self._is_diff else {})
        about_the_vm = {
            "index": self._vm.index,
            "runtime": self._vm.record.runtime,
            "compatibility": sandbox.deps.host.compatibility(self._vm.record.runtime),
            "throttled": self._vm.rate_limits != RateLimits(),
        }
        self._provenance = provenance_of(sandbox).model_copy(update=about_the_vm)

    def snapshot(self) -> AbstractAsyncContextManager[Snapshot]:
        return self._vm.frozen_snapshot(self._is_diff)

    async def clone_disk(self) -> None:
        with metrics.stage("disk"):
            await asyncio.to_thread(assembly.stage_drives, self.directory, self._sandbox.drives)

    async def assemble(self, snapshot: Snapshot) -> CheckpointRef:
        with metrics.stage("assemble"):
            return await asyncio.to_thread(
                assembly.assemble, self.directory, snapshot, self._bases, self._provenance
            )

    async def publish(self, checkpoint: CheckpointRef) -> None:
        with metrics.stage("publish"):
            await self._sandbox.store.checkpoints.publish(self.directory, checkpoint, self._sandbox.uid)
        self._sandbox.release_reservation()


@asynccontextmanager
async def capturing(sandbox: SandboxWorker) -> AsyncIterator[Capture]:
    """Choose between a Diff and a Full. Afterwards, discard whatever was not published."""
    memory_base = await asyncio.to_thread(_memory_base, sandbox)
    capture = Capture(sandbox, memory_base, await drive_bases(sandbox))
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


def _memory_base(sandbox: SandboxWorker) -> Base | None:
    """The previous memory. Most damage to it only makes this capture a Full."""
    if not (ref := sandbox.record.checkpoint):
        return None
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
        return Base(memory, memory_table)
    except CorruptError as error:
        log.warning("not building on checkpoint %s: %s", ref.id, error)
        return None
