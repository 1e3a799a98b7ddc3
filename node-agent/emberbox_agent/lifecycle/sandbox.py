"""One sandbox, and each step of its life. `resident.py` has the rules that the steps rely on."""

import asyncio
import logging
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from emberbox_agent import metrics
from emberbox_agent.errors import AgentError, StalledError, UnusableCheckpointError
from emberbox_agent.guest.channel import SilenceError
from emberbox_agent.guest.protocol import Op
from emberbox_agent.lifecycle import plan, starting, workload
from emberbox_agent.lifecycle.activity import Activity
from emberbox_agent.lifecycle.capture import capture, keep_warm
from emberbox_agent.lifecycle.duties import Duties
from emberbox_agent.lifecycle.plan import Life, SandboxRecord, Start, Step
from emberbox_agent.lifecycle.resident import Neighbours, Resident
from emberbox_agent.lifecycle.secrets import Mailbox
from emberbox_agent.store import checkpoints, disks, usage
from emberbox_agent.store.blobs import Blob
from emberbox_agent.store.manifest import CheckpointRef, Machine, Workload
from emberbox_agent.vmm.api import VmmError
from emberbox_agent.vmm.vm import Vm
from emberbox_api.network import Network
from emberbox_api.sandbox import OnMemoryLoss, State
from emberbox_api.status import Reason
from emberbox_node.wire import DesiredSandbox, Need, ObservedSandbox, Problem, Size, sandbox_id

log = logging.getLogger(__name__)

_SILENT_RESTORE_LIMIT = 3
_SUSPENDED = Problem(
    reason=Reason.NODE_SUSPENDED, message="The node is going down. It goes on when it is back."
)
_HELD = Problem(
    reason=Reason.STORE_FULL,
    message="It is frozen, since its node's store is nearly full and a write could fail. Nothing is lost. It"
    " goes on when there is room: delete sandboxes or Checkpoints on that node, or enlarge its disk.",
)
_NO_ROOM = "Its node's store is nearly full. It starts when there is room."
_DISK_FAILED = (
    "The guest has met an error on its disk, so recent writes may be lost and later ones may fail. Save what"
    " you need, and check the node's disk. Then set spec.state to Stopped and then Running."
)
_WAITS = {
    Step.FETCH: "its image, or for its source to be captured",
    Step.BOOT: "its guest to boot",
    Step.RESTORE: "its checkpoint to be verified and restored",
    Step.SET_UP: "its files to be written and its command to start",
    Step.PROBE: "its readiness probe",
    Step.PAUSE: "its memory to be stored",
    Step.STOP: "its guest to shut down",
    Step.RECOVER: "its record to be saved",
}
_UNPROBED = Problem(reason=Reason.PROBE_PENDING, message="The readiness probe has not passed.")
_LOST = (
    "The VM ended: the guest shut down or crashed, or the node restarted. The disk is kept. To boot from it,"
    " set spec.state to Stopped and then Running, or set spec.onMemoryLoss to ColdBoot."
)
_HUNG = (
    "The VM is there, but its guest does not answer: it has hung or halted, or is overloaded. This clears if"
    " it answers again. To give up its memory and keep its disk, set spec.state to Stopped."
)
_WAY_OUT = (
    "Nothing was touched. Put that right, or set spec.onMemoryLoss to ColdBoot to boot from the disk alone."
)


class Sandbox(Resident[DesiredSandbox, SandboxRecord]):
    def __init__(
        self, node: Neighbours, directory: Path, desired: DesiredSandbox, record: SandboxRecord
    ) -> None:
        super().__init__(node, directory, desired, record)
        self.vm: Vm | None = None
        self.mailbox = Mailbox(self)
        self.duties = Duties(self, self.mailbox)
        self.activity = Activity(lambda: node.announce(desired.uid))
        self.claimed: Size | None = None
        self._pause_failed = False
        self._disk = directory / "disk.ext4"
        self._under_way: Step | None = None
        self._last_capture_began = float("-inf")
        self._silent_restores = 0
        self._suspected: Vm | None = None
        self._disk_failed_in: Vm | None = None
        self._just_adopted = bool(record.vm)
        self.claimed_disk_mib = record.machine.size.disk_mib if record.machine else 0
        if record.vm:
            # Its VMM may still be writing a snapshot.
            self.reserved_bytes = record.reserved_bytes
            self._own(self.services.launcher.adopt(record.vm))
            self.claimed = self.machine.size
            self._restart_idle_clock()

    @property
    def machine(self) -> Machine:
        assert self.record.machine
        return self.record.machine

    @property
    def _live_vm(self) -> Vm:
        assert self.vm
        return self.vm

    @property
    def blobs(self) -> list[Blob]:
        """Those that it needs apart from its checkpoint's."""
        image = [self.record.machine.image.rootfs] if self.record.machine else []
        return image + (self.vm.record.runtime.blobs if self.vm else [])

    def observe(self) -> ObservedSandbox:
        life, machine = self.record.life, self.record.machine
        if life is Life.RUNNING and not (self.vm and self.vm.alive):
            life = Life.LOST
        step = self._under_way or self._next_step(life)
        problem = self.problem or (_UNPROBED if step is Step.PROBE else None)
        if self._is_held and life in (Life.RUNNING, Life.STOPPING):
            problem = _HELD
        has_further_to_go = bool(plan.next_step(life, self.desired.state, self._chore()))
        if self.node.suspended and not problem and has_further_to_go:
            problem = _SUSPENDED
        has_memory = life in (Life.RUNNING, Life.PAUSED)
        is_governed = not self.vm or self.vm.limits_applied(*self.duties.rules)
        paused_in = self.record.checkpoint if life is Life.PAUSED else None
        return ObservedSandbox(
            **self.observed_fields(),
            has_content=life is not Life.NEW,
            problem=problem,
            phase=plan.phase(life, self.desired.state, None if problem else step, self.record.due),
            settled=not step and not problem and is_governed,
            image_digest=machine.image.digest if machine else None,
            size=machine.size if machine else None,
            restarts=self.record.restarts,
            checkpoint=paused_in.summary if paused_in else None,
            needs=self.mailbox.needs,
            deferred=workload.deferred(self.desired.guest, self.record.applied) if has_memory else [],
            has_command=bool(machine and machine.workload.commands),
            exit_code=self.record.exit_code,
            has_vm=bool(self.vm),
            frozen=self.is_frozen,
            held_back=has_further_to_go and not step,
            idle=self.activity.is_idle,
            load=self._load(step),
            network=self.duties.network if machine and is_governed else None,
        )

    def _load(self, step: Step | None) -> Size:
        if self.claimed:
            return self.claimed
        size = self.record.machine.size if self.record.machine else None
        if not self.record.checkpoint:
            size = self.desired.size_at_boot(size)
        assert size
        is_bound_to_run = step and self.desired.state is not State.STOPPED
        is_stalled = self.problem and self.problem.stalled
        return (
            size if is_bound_to_run and not is_stalled else Size(cpu=0, memory_mib=0, disk_mib=size.disk_mib)
        )

    def want(self, desired: DesiredSandbox) -> None:
        self._pause_failed &= desired.hold == self.desired.hold
        super().want(desired)
        self._restart_idle_clock()

    @property
    def is_frozen(self) -> bool:
        """A deadline holds even when there is no room for a checkpoint."""
        hold = self.desired.hold
        return bool(self.vm and self._pause_failed and hold and hold.reason is Reason.EXPIRED)

    @property
    def _is_held(self) -> bool:
        return bool(self.vm and self.vm.frozen_for_space)

    def begin_removal(self) -> None:
        super().begin_removal()
        self.hold_changed()

    def hold_changed(self) -> None:
        # A step may be waiting for the frozen guest, and must not delay the deletion that would make room.
        if self.vm and self.vm.frozen_for_space and self.deleted.is_set():
            self.vm.process.signal_kill()
        self.wake()

    def look_for_disk_errors(self) -> None:
        vm = self.vm
        if vm and not self._has_disk_errors and vm.has_disk_errors():
            self._disk_failed_in = vm
            self.wake()

    @property
    def _has_disk_errors(self) -> bool:
        return bool(self.vm and (self.vm is self._disk_failed_in or self.machine.disk_failed))

    def _restart_idle_clock(self) -> None:
        takes_commands = self.vm and not self.record.due
        self.activity.restart(self.desired.idle_seconds if takes_commands else None)

    async def step(self) -> bool:
        if self.record.pause_when_ready and self.desired.state is State.RUNNING:
            await self.save(pause_when_ready=False)
        step = self._next_step(self.record.life)
        if self.vm:
            # Rules that cannot be set must not keep a VM from ending.
            with suppress(AgentError, VmmError) if step in (Step.PAUSE, Step.STOP) else nullcontext():
                await self.vm.apply_limits(*self.duties.rules)
        if self._is_held and step is not Step.PAUSE:
            return False
        if self.node.is_short_of_room and step in (Step.FETCH, Step.BOOT, Step.RESTORE):
            raise AgentError(Reason.STORE_FULL, _NO_ROOM)
        if not step:
            self.duties.require_clear_rules()
            if self._has_disk_errors:
                raise StalledError(Reason.DISK_ERROR, _DISK_FAILED)
            await (self._knock_if_suspected(self.vm) if self.vm else self.verify_if_due())
            return False
        self._under_way = step
        try:
            take = {
                Step.FETCH: self._pull if self.desired.source.image else self._copy,
                Step.BOOT: self._boot,
                Step.RESTORE: self._restore,
                Step.SET_UP: lambda: self.duties.set_up(self._live_vm),
                Step.PROBE: lambda: self.duties.probe(self._live_vm),
                Step.PAUSE: self._pause,
                Step.STOP: self._stop,
                Step.RECOVER: self._recover,
            }[step]
            with metrics.operation(step.name.lower()), self.waiting_for(_WAITS[step]):
                await take()
                with metrics.stage("tidy"):
                    await self.tidy()
            self._restart_idle_clock()
        finally:
            self._under_way = None
        log.info("%s: %s done, now %s", self, step.name.lower(), self.record.life)
        return True

    def suspect_hang(self) -> None:
        self._suspected = self.vm
        self.wake()

    async def _knock_if_suspected(self, vm: Vm) -> None:
        if vm is self._suspected:
            try:
                await vm.channel.call(Op.HELLO)
            except SilenceError as error:
                raise StalledError(error.reason, _HUNG) from error
        self._suspected = None

    @property
    def _held_at_rest(self) -> bool:
        hold = self.desired.hold
        return self.node.suspended or self.desired.orphaned or bool(hold and hold.state is State.PAUSED)

    def _chore(self) -> Step | None:
        return plan.chore(self.record, self.desired.state, self.duties.workload.readiness_probe)

    def _next_step(self, life: Life) -> Step | None:
        if self._held_at_rest:
            return plan.next_step_toward_rest(life, self.desired.state)
        step = plan.next_step(life, self.desired.state, self._chore())
        may_not_start = self.desired.hold and not self.desired.hold.state
        return None if may_not_start and step in (Step.BOOT, Step.RESTORE) else step

    async def _pull(self) -> None:
        reference = self.desired.source.image
        assert reference
        secrets = await self.mailbox.ask([Need.LOGINS] if self.desired.has_pull_secrets else [])
        try:
            image = await self.unless_deleted(self.services.images.get(reference, secrets.logins, self.show))
        finally:
            self.show("")
        machine = Machine(image=image, size=self.desired.size_at_boot(None), workload=Workload())
        self.node.quotas.claim_disk(self, machine.size.disk_mib)
        await self.save(life=Life.PREPARED, machine=machine, inherited=workload.of_image(image))

    async def _copy(self) -> None:
        # Asked first too, so that a copy that cannot fit does not freeze its source at every retry.
        if isinstance(source := self.source, Sandbox) and source.record.machine:
            self.node.quotas.claim_disk(self, source.machine.size.disk_mib)
        async with self.copying_source() as (ref, network):
            machine = (await asyncio.to_thread(self.services.checkpoints.open, ref)).manifest.machine
            self.node.quotas.claim_disk(self, machine.size.disk_mib)
            inherited = machine.workload.model_copy(update={"network": network})
            await self.save(life=Life.COPIED, machine=machine, inherited=inherited, checkpoint=ref)

    async def _boot(self) -> None:
        is_first = self.record.life is Life.PREPARED
        if self.desired.setup is not None and not is_first:
            raise StalledError(
                Reason.VM_LOST, "The build was stopped, and what it had set up in memory is gone."
            )
        changes = await self.duties.plan_start(Start.FIRST_BOOT if is_first else Start.BOOT)
        size = self.desired.size_at_boot(self.machine.size)
        self.node.quotas.claim_disk(self, size.disk_mib)
        self.node.capacity.claim(self, size)
        if is_first and not self._disk.exists():
            await disks.create(self._disk, size.disk_mib, self.services.layout.scratch)
        disk_mib = await asyncio.to_thread(disks.grow, self._disk, size.disk_mib)
        size = size.model_copy(update={"disk_mib": disk_mib})
        machine = changes["machine"] = changes["machine"].model_copy(
            update={"size": size, "disk_failed": False}
        )
        vm = await starting.boot(self.services, self.desired, machine, self._disk, self.duties.rules)
        await self._run(vm, **changes)

    async def _restore(self) -> None:
        changes = await self.duties.plan_start(
            Start.COPY if self.record.life is Life.COPIED else Start.RESUME
        )
        self.node.capacity.claim(self, self.machine.size)
        # No cap holds up a start that only leads to a stop, so that stop cannot be called off.
        life = Life.STOPPING if self.desired.state is State.STOPPED else Life.RUNNING
        try:
            await self._run(await self._restored_vm(), life, **changes)
        except UnusableCheckpointError as error:
            if self.desired.on_memory_loss is not OnMemoryLoss.COLD_BOOT:
                raise StalledError(error.reason, f"{error}. {_WAY_OUT}") from error
            log.warning("%s: giving up its memory: %s", self, error)
            if self.record.life is Life.COPIED:
                await asyncio.to_thread(self._take_disk_of_checkpoint)
            await self.save(life=Life.STOPPED, checkpoint=None, restarts=self.record.restarts + 1)

    async def _restored_vm(self) -> Vm:
        assert self.record.checkpoint
        try:
            vm = await starting.restore(
                self.services, self.desired, self.record.checkpoint, self._disk, self.duties.rules
            )
        except AgentError as error:
            # A guest that had hung when it was captured restores perfectly, and never answers.
            self._silent_restores += error.reason is Reason.GUEST_UNRESPONSIVE
            if error.reason is Reason.GUEST_UNRESPONSIVE and self._silent_restores >= _SILENT_RESTORE_LIMIT:
                raise UnusableCheckpointError(error.reason, str(error)) from error
            raise
        self._silent_restores = 0
        return vm

    def _take_disk_of_checkpoint(self) -> None:
        assert self.record.checkpoint
        checkpoint = self.services.checkpoints.open(self.record.checkpoint)
        disks.replace_with_clone(self._disk, checkpoint.verified(checkpoints.DISK))

    async def _run(self, vm: Vm, life: Life = Life.RUNNING, **changes: Any) -> None:
        """Until this record is saved no command reaches the VM, so after a crash it can simply be ended."""
        self._own(vm)
        restored = bool(self.record.checkpoint)
        await self.save(life=life, vm=vm.record, maps_checkpoint=restored, baseline_known=True, **changes)

    async def _pause(self) -> None:
        self.duties.abandon_hook()
        cut_short = self.record.pause_when_ready and bool(self._chore())
        try:
            checkpoint = await self._capture(keep_running=False)
        except Exception:
            self._pause_failed = True
            raise
        # Before this save the sandbox is running, and a failure or crash thaws it. After it, it is paused,
        # and `tidy` or the next agent ends the VMM and releases the checkpoint before this one.
        await self.save(
            life=Life.PAUSED, vm=None, checkpoint=checkpoint, reserved_bytes=0, pause_when_ready=cut_short
        )

    async def _capture(self, keep_running: bool) -> CheckpointRef:
        assert self.vm
        # When the node is going down, a refusal would cost the memory. Only a full disk can stop that pause.
        if not self.node.suspended:
            await self.node.quotas.reserve_capture(
                self, self.machine.size.memory_mib, usage.allocated(self._disk), is_pause=not keep_running
            )
        if self.is_frozen:
            await self.vm.thaw()
        try:
            await self.duties.prepare_capture(self.vm)
        except AgentError as error:
            if not self._held_at_rest:
                raise
            log.warning("%s: pausing it all the same: %s", self, error)
        self.look_for_disk_errors()
        await self._note_disk_errors()
        machine = self.machine.model_copy(update={"workload": self.duties.workload})
        before = self.record.model_copy(update={"machine": machine})
        # The intent. Any snapshot moves the baseline, even one that is never published.
        await self.save(
            baseline_known=False, captures=before.captures + 1, reserved_bytes=self.reserved_bytes
        )
        id = f"{sandbox_id(self.desired.uid)}-{self.record.captures}"
        self.held_checkpoints.add(id)
        captured = await capture(self.services, self.desired, before, self.vm, self._disk, id, keep_running)
        if not self.node.suspended:
            await keep_warm(self.services, self.vm, captured)
        return captured

    async def _stop(self) -> None:
        self.duties.abandon_hook()
        await self.save(life=Life.STOPPING)
        if self.vm:
            await self.vm.shut_down()
        await self.save(life=Life.STOPPED, vm=None, checkpoint=None)

    async def _recover(self) -> None:
        if self.desired.state is State.STOPPED:
            await self.save(life=Life.STOPPED)
        elif self.desired.on_memory_loss is OnMemoryLoss.COLD_BOOT:
            await self.save(life=Life.STOPPED, restarts=self.record.restarts + 1)
        else:
            raise StalledError(Reason.VM_LOST, _LOST)

    def require_content(self) -> None:
        if self.record.life not in (Life.RUNNING, Life.PAUSED) or self.record.due not in (None, Start.RESUME):
            message = f"Sandbox {self.desired.name} has no memory to copy until it is Running or Paused."
            raise AgentError(Reason.SOURCE_NOT_READY, message)

    @property
    def network_to_copy(self) -> Network | None:
        return self.duties.workload.network

    async def checkpoint_to_copy(self, asked_at: float) -> CheckpointRef:
        self.require_content()
        # All who asked before a capture began can share it.
        if self.record.life is Life.RUNNING and asked_at > self._last_capture_began:
            began = asyncio.get_running_loop().time()
            checkpoint = await self._capture(keep_running=True)
            await self.save(
                checkpoint=checkpoint, maps_checkpoint=False, baseline_known=True, reserved_bytes=0
            )
            self._last_capture_began = began
        assert self.record.checkpoint
        return self.record.checkpoint

    async def tidy_vm(self) -> None:
        if self.vm and self.record.life is Life.RUNNING and not self.vm.alive:
            await self.save(life=Life.LOST, vm=None, checkpoint=None)
        if self.vm and not self.record.vm:
            await self._end_vm(f"the sandbox is {self.record.life}")
        if self.vm and self.record.life is Life.RUNNING:
            await (self.vm.freeze() if self.is_frozen else self._keep_running(self.vm))
            await self._note_disk_errors()
        if self.claimed and not self.vm:
            self.claimed = None
            self.node.room_changed()

    async def _note_disk_errors(self) -> None:
        """The console goes with the VM, so the record must carry them over a pause."""
        if self._has_disk_errors and not self.machine.disk_failed:
            await self.save(machine=self.machine.model_copy(update={"disk_failed": True}))

    async def _keep_running(self, vm: Vm) -> None:
        try:
            await vm.thaw()
        except VmmError as error:
            if self.desired.state is not State.STOPPED:
                raise AgentError(Reason.NODE_ERROR, f"The guest may be frozen: {error}") from error
        if self._just_adopted:
            self._just_adopted = False
            await asyncio.to_thread(vm.discard_snapshot_files)
        if not self.record.due:
            vm.readers.take_over(expected_back=True)
            await self.duties.follow_command(vm)

    async def remove(self) -> None:
        await self._end_vm("the sandbox was deleted")
        # A start that failed may also have failed to clean up.
        for jail in self.services.launcher.jail_ids():
            if jail.startswith(sandbox_id(self.desired.uid)):
                await self.services.launcher.remove_jail(jail)
        await super().remove()

    def _own(self, vm: Vm) -> None:
        self.vm, self._pause_failed = vm, False
        vm.process.exited.add_done_callback(lambda _: self.wake())

    async def _end_vm(self, because: str) -> None:
        if self.vm:
            self.vm.channel.close(because)
            await self.services.launcher.destroy(self.vm)
            self.vm = None
