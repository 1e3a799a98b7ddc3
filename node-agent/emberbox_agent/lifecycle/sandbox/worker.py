"""A sandbox's state in memory, above all its VM. The steps in `steps/` change it."""

import asyncio
import logging
from datetime import UTC, datetime
from pathlib import Path

from emberbox_agent.builds.log import name_of
from emberbox_agent.builds.plan import export_key, exports_of
from emberbox_agent.errors import AgentError
from emberbox_agent.lifecycle.progress import CAPTURE
from emberbox_agent.lifecycle.sandbox import plan
from emberbox_agent.lifecycle.sandbox.backoff import Backoff
from emberbox_agent.lifecycle.sandbox.idle import IdleTimer
from emberbox_agent.lifecycle.sandbox.inspection_requests import InspectionRequests
from emberbox_agent.lifecycle.sandbox.last_words import LastWords
from emberbox_agent.lifecycle.sandbox.observe import Live, observe
from emberbox_agent.lifecycle.sandbox.plan import Step
from emberbox_agent.lifecycle.sandbox.points import PointTimer
from emberbox_agent.lifecycle.sandbox.record import WITHOUT_MEMORY, SandboxRecord, Stage, Start
from emberbox_agent.lifecycle.sandbox.secrets import SecretRequests
from emberbox_agent.lifecycle.worker import Content, NodeContext, Worker
from emberbox_agent.network.audit import Audit
from emberbox_agent.network.credentials import Credentials
from emberbox_agent.store import disks
from emberbox_agent.store.blobs import Blob
from emberbox_agent.store.checkpoint import DISK, Checkpoint
from emberbox_agent.store.manifest import VOLUMES, CheckpointRef, Machine, Workload
from emberbox_agent.vmm import console, ending
from emberbox_agent.vmm.api import VmmError
from emberbox_agent.vmm.vm import Limits, Vm
from emberbox_agent.workload import spec
from emberbox_agent.workload.hooks import AfterRestore
from emberbox_agent.workload.redact import Redactor
from emberbox_agent.workload.runner import Runner
from emberbox_api.checkpoint import Contents
from emberbox_api.names import Kind
from emberbox_api.sandbox import State
from emberbox_api.status import Reason
from emberbox_node.wire import Bindings, DesiredSandbox, ObservedSandbox, Problem, Size, sandbox_id

log = logging.getLogger(__name__)


class SandboxWorker(Worker[DesiredSandbox, SandboxRecord]):
    kind = Kind.SANDBOX

    def __init__(
        self, node: NodeContext, directory: Path, desired: DesiredSandbox, record: SandboxRecord
    ) -> None:
        super().__init__(node, directory, desired, record)
        self.id = sandbox_id(self.uid)
        self.disk = directory / "disk.ext4"
        self.vm: Vm | None = None
        self.step: Step | None = None
        """The one under way."""
        self.secrets = SecretRequests(self)
        self.credentials = Credentials(
            self.namespace, Audit(str(self), self.deps.settings.broker.log_requests)
        )
        self.credentials.want(desired.guest.credentials or [])
        self.idle_timer = IdleTimer(self.announce)
        self.point_timer = PointTimer(self.wake)
        self.last_words = LastWords(directory)
        self.after_restore = AfterRestore()
        self.backoff = Backoff()
        self.last_said: tuple[str, ...] = ()
        self.redactors: dict[int, Redactor] = {}
        """These two are for a build's log. There is a redactor for each process of the present VM."""
        self.is_between_hooks = False
        self.overheads: dict[str, int] = {}
        """What each drive's file had beyond the guest's data, when its free blocks were last made holes."""
        self.inspecting = asyncio.Lock()
        self.inspection_requests = InspectionRequests(self.announce)
        self.claimed: Size | None = None
        self.claimed_disk_mib = record.machine.size.disk_mib if record.machine else 0
        self.pause_failed = False
        self.last_capture_began = float("-inf")
        self.silent_restores = 0
        self.is_fenced = False
        """It may have been recovered elsewhere while this node was down, so it starts only when told to."""
        self._command_exit: asyncio.Task[int | None] | None = None
        self._just_adopted = bool(record.vm)
        if record.vm:
            # Its VMM may still be writing a snapshot.
            self.reserved_bytes, self.claimed = record.reserved_bytes, self.machine.size
            self.own_vm(self.deps.launcher.adopt(record.vm, self.machine.size, self.credentials))
            self.restart_idle_timer()

    @property
    def machine(self) -> Machine:
        assert self.record.machine
        return self.record.machine

    @property
    def drives(self) -> dict[str, Path]:
        """Its writable files, by their names in a checkpoint."""
        return {DISK: self.disk} | {each.file: self.directory / each.file for each in self.record.volumes}

    @property
    def volume_mib(self) -> int:
        return self.record.machine.volume_mib if self.record.machine else 0

    @property
    def running_vm(self) -> Vm:
        assert self.vm
        return self.vm

    @property
    def workload(self) -> Workload:
        return plan.workload(self.desired, self.record)

    @property
    def limits(self) -> Limits:
        return plan.limits(self.desired, self.record)

    @property
    def runner(self) -> Runner:
        return self.runner_in(self.running_vm)

    @property
    def blobs(self) -> list[Blob]:
        """Those that it needs apart from its checkpoint's."""
        image = [self.record.machine.image.rootfs] if self.record.machine else []
        return image + (self.vm.record.runtime.blobs if self.vm else [])

    @property
    def build_entries(self) -> list[str]:
        if not (build := self.desired.build):
            return []
        position = self.record.position
        layers = [position.results.get(each.name, position.layer) for each in build.stages]
        exports = [
            export_key(layer, path) for at, layer in enumerate(layers) for path in exports_of(build, at)
        ]
        return [*super().build_entries, name_of(build.log), *exports]

    @property
    def next_step(self) -> Step | None:
        return plan.next_step(self.desired, self.record, self.node.suspended, self._awaits_request)

    @property
    def rested_at(self) -> datetime | None:
        return plan.rested_at(self.desired, self.record, self.step or self.next_step)

    @property
    def frozen_by_deadline(self) -> bool:
        """An expired sandbox must not run, even when there is no room for its checkpoint."""
        hold = self.desired.hold
        return bool(self.vm and self.pause_failed and hold and hold.reason is Reason.EXPIRED)

    @property
    def frozen_for_space(self) -> bool:
        return bool(self.vm and self.vm.frozen_for_space)

    @property
    def has_disk_errors(self) -> bool:
        return bool(self.vm and (self.vm.had_disk_errors or self.machine.disk_failed))

    def observe(self) -> ObservedSandbox:
        live = Live(
            step=self.step,
            problem=self._image_problem or self.problem,
            progress=str(self.progress),
            is_being_captured=self.progress.has_waited_long_for(CAPTURE),
            needs=self.secrets.needs,
            bindings=self.credentials.stamp,
            claimed=self.claimed,
            has_vm=bool(self.vm),
            vm_alive=bool(self.vm and self.vm.alive),
            limits_pending=bool(self.vm and not self.vm.limits_applied(self.limits)),
            frozen_for_space=self.frozen_for_space,
            frozen_by_deadline=self.frozen_by_deadline,
            idle=self.idle_timer.is_idle,
            node_suspended=self.node.suspended,
            node_class=self.deps.host.classes[0],
            needs_ticket=self.needs_ticket,
            lacks_contexts=self.lacks_contexts,
            is_fenced=self._awaits_request,
            uploads=list(self.uploads.values()),
            lacks_room=self.lacks_room,
            wants_point=self.point_timer.wanted_at,
            inspection=self.inspection_requests.current,
            has_shut_down=bool(self._ending()),
        )
        # The hooks around a point are not worth a change of status.
        record = self.record.with_after_restore(False) if self.is_between_hooks else self.record
        return observe(self.desired, record, live)

    def runner_in(self, vm: Vm) -> Runner:
        workload = spec.with_credentials(self.workload, self.desired.guest)
        return Runner(vm, workload, self.deps.settings.timeouts.guest)

    def gives_disk(self, contents: Contents | None) -> bool:
        """Whether a copy that asks for this gets the disk alone."""
        is_stopped = self.record.stage in WITHOUT_MEMORY and self.desired.state is State.STOPPED
        return contents is Contents.DISK or (not contents and is_stopped)

    def content(self, since: float, contents: Contents | None) -> Content | None:
        stage, checkpoint, name = self.record.stage, self.record.checkpoint, self.desired.name
        is_set_up = self.record.pending_setup in (None, Start.RESUME)
        if self.gives_disk(contents):
            # A paused guest has some of its writes only in memory. Only a builder flushes them first.
            is_flushed = stage in WITHOUT_MEMORY or (stage is Stage.PAUSED and self.desired.flushes)
            if not is_flushed and not (stage is Stage.RUNNING and is_set_up):
                message = (
                    f"The disk of Sandbox {name} can be copied alone only while it is Running or Stopped."
                )
                raise AgentError(Reason.SOURCE_NOT_READY, message)
            return None
        if stage not in (Stage.RUNNING, Stage.PAUSED) or not is_set_up:
            message = f"Sandbox {name} has no memory to copy until it is Running or Paused."
            raise AgentError(Reason.SOURCE_NOT_READY, message)
        is_current = stage is Stage.PAUSED or self.last_capture_began >= since
        return Content(checkpoint, self.workload.network) if checkpoint and is_current else None

    def require_running(self) -> None:
        """A point shares no other capture, which may have gone on although `beforeCapture` had failed."""
        if self.record.stage is not Stage.RUNNING or self.record.pending_setup:
            raise AgentError(Reason.SOURCE_NOT_READY, f"Sandbox {self.desired.name} is not Running.")

    def want(self, desired: DesiredSandbox) -> None:
        self.pause_failed &= desired.hold == self.desired.hold
        super().want(desired)
        self.credentials.want(desired.guest.credentials or [])
        self.restart_idle_timer()

    def bind(self, bindings: Bindings) -> None:
        """A node has the values only while it has the VM."""
        if self.vm:
            self.credentials.bind(bindings)
            self.announce()
            if self.vm.uplink:
                self.vm.uplink.start_broker()

    async def commit(self, record: SandboxRecord) -> None:
        await super().commit(record.stamped(datetime.now(UTC)))

    def begin_removal(self) -> None:
        super().begin_removal()
        self.space_changed()

    def space_changed(self) -> None:
        # A step may be waiting for the frozen guest, and must not delay the deletion that would make room.
        if self.frozen_for_space and self.deleted.is_set():
            self.running_vm.process.signal_kill()
        self.wake()

    def restart_idle_timer(self) -> None:
        takes_commands = self.vm and not self.record.pending_setup
        self.idle_timer.restart(self.desired.idle_seconds if takes_commands else None)

    def own_vm(self, vm: Vm) -> None:
        self.after_restore.cancel()
        self.vm, self.after_restore, self.pause_failed, self._command_exit = vm, AfterRestore(), False, None
        self.backoff = Backoff()
        vm.process.exited.add_done_callback(lambda _: self.wake())

    def command_restarted(self) -> None:
        self._command_exit = None
        self.backoff.started()
        self.last_words.begin_again()

    async def end_vm(self, because: str) -> None:
        if self.vm:
            self.vm.channel.close(because)
            self.point_timer.reset()
            self.redactors.clear()
            # The logs are flushed while the VM is torn down, so that a pause does not wait twice.
            saving = asyncio.create_task(self.last_words.end(self.vm.console(), not self.deleted.is_set()))
            try:
                await self.deps.launcher.destroy(self.vm)
            finally:
                await saving
            self.vm = None
            self.credentials.bind(None)

    async def clone_drives(self, ref: CheckpointRef) -> None:
        await asyncio.to_thread(lambda: self.replace_drives(self.store.checkpoints.open(ref.id)))

    def replace_drives(self, checkpoint: Checkpoint) -> None:
        """Make its disk and its volumes clones of a checkpoint's."""
        disks.replace_with_clone(self.disk, checkpoint.verified_path(DISK))
        for name in checkpoint.manifest.volumes:
            if name in self.drives or not self.record.machine:
                disks.replace_with_clone(self.directory / name, checkpoint.verified_path(name))

    async def record_disk_errors(self) -> None:
        """They are read from the VM's console, so only the record can carry them over a pause."""
        if self.has_disk_errors and not self.machine.disk_failed:
            await self.commit(self.record.with_disk_errors())

    async def remove(self) -> None:
        await self.end_vm("the sandbox was deleted")
        # A start that failed may also have failed to clean up.
        for jail in self.deps.launcher.jail_ids():
            if jail.startswith(self.id):
                await self.deps.launcher.remove_jail(jail)
        await super().remove()

    @property
    def _image_problem(self) -> Problem | None:
        """The cause of any other that it has, since a VMM does nothing else while it waits for a read."""
        is_reading = self.record.machine and (self.vm or self.step or self.problem)
        return self.deps.exchange.problem_with(self.machine.image) if is_reading else None

    @property
    def _awaits_request(self) -> bool:
        """One that has come from the bucket must not run while its status still says that it is parked."""
        return self.is_fenced or bool(self.desired.source.bucket)

    def _ending(self) -> ending.Ending | None:
        """A build cannot go on after either, so there they count as a loss."""
        has_ended = self.vm and self.record.stage is Stage.RUNNING and not self.vm.alive
        return ending.read(self.disk) if has_ended and not self.desired.is_build else None

    async def _clean_up_vm(self) -> None:
        if self.vm and self.record.stage is Stage.RUNNING and not self.vm.alive:
            if not (ended := self._ending()):
                # A builder is deleted at once, and its console with it.
                log.warning(
                    "%s: its VM ended: %s", self, console.crash(self.vm.console()) or "no cause shown"
                )
            await self.commit(self.record.ended(ended, datetime.now(UTC)))
        if not self.record.vm:
            await self.end_vm(f"the sandbox is {self.record.stage}")
        if self.vm and self.record.stage is Stage.RUNNING:
            await (self.vm.freeze() if self.frozen_by_deadline else self._keep_running(self.vm))
            await self.record_disk_errors()
        if self.record.checkpoint and self.record.stage in WITHOUT_MEMORY and not self.desired.leaving:
            if self.record.is_rewound:
                await self.clone_drives(self.record.checkpoint)
            await self.commit(self.record.packed(None))
        if self.desired.volumes or self.record.is_rewound:
            for path in {self.directory / each for each in VOLUMES} - set(self.drives.values()):
                if path.exists():
                    await asyncio.to_thread(path.unlink)
        # A replica keeps its room, so that it can start as soon as it is handed over.
        if self.claimed and not (self.vm or self.desired.replica):
            self.claimed = None
            self.node.room_changed()

    async def _keep_running(self, vm: Vm) -> None:
        try:
            await vm.thaw()
        except VmmError as error:
            if self.desired.state is not State.STOPPED:
                raise AgentError(Reason.NODE_ERROR, f"The guest may be frozen: {error}") from error
        if self._just_adopted:
            self._just_adopted = False
            await asyncio.to_thread(vm.discard_snapshot_files)
        if not self.record.pending_setup:
            vm.readers.take_over(expected_back=True)
            if command := self.runner.last_command:
                self.last_words.follow(command)
            await self._follow_command()

    async def _follow_command(self) -> None:
        """Wait in the background for the spec's command to end, and record its exit code when it has."""
        if self.record.exit_code is not None or not self.machine.workload.commands:
            return
        if not self._command_exit:
            self._command_exit = asyncio.create_task(self.runner.command_exit_code())
            self._command_exit.add_done_callback(lambda _: self.wake())
        if self._command_exit.done() and (exit_code := self._command_exit.result()) is not None:
            await self.commit(self.record.with_exit_code(exit_code))
