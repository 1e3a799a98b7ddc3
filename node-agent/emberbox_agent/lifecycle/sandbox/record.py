"""What is stored about a sandbox. A record changes only by the transitions here."""

from collections.abc import Iterable, Set
from datetime import datetime
from enum import StrEnum
from typing import Self

from pydantic import Field

from emberbox_agent.builds.plan import Position
from emberbox_agent.lifecycle.worker import Record
from emberbox_agent.store.manifest import CheckpointRef, Image, Machine, Manifest, Mount, Trust, Workload
from emberbox_agent.vmm.ending import Ending
from emberbox_agent.vmm.vm import VmRecord
from emberbox_api.workload import GuestSpec, Probe
from emberbox_node.wire import DesiredRewind, Problem, RewindOutcome, Size


class Stage(StrEnum):
    NEW = "New"
    """Only the desired state is stored."""
    PREPARED = "Prepared"
    """Has an image and perhaps a copied disk, and has never run."""
    COPIED = "Copied"
    """Holds its source's checkpoint, and has never run."""
    RUNNING = "Running"
    PAUSED = "Paused"
    STOPPING = "Stopping"
    """Has been told to shut down, so the end of its VM is no loss."""
    STOPPED = "Stopped"
    LOST = "Lost"
    """Its VM ended unasked. The disk is as a power cut would leave it."""


WITHOUT_MEMORY = frozenset({Stage.PREPARED, Stage.STOPPED, Stage.LOST})
"""The stages in which the disk is all that a sandbox has."""
AT_REST = frozenset({Stage.PREPARED, Stage.COPIED, Stage.PAUSED, Stage.STOPPED})


class Start(StrEnum):
    FIRST_BOOT = "FirstBoot"
    BOOT = "Boot"
    COPY = "Copy"
    RESUME = "Resume"


_PORTABLE = (
    *("inherited", "restarts", "applied", "pending_setup", "files_written", "scripts_done", "position"),
    *("passed_probe", "pause_when_ready", "exit_code", "command_restarts", "rested_at"),
    *("rewind", "rewinds", "is_rewound", "point_taken_at", "powered_off_at"),
)


class SandboxRecord(Record):
    """`checkpoint` is what a paused sandbox resumes from, and the base of a running one's next Diff.

    One without memory has a checkpoint only while it is leaving, or has just been rewound."""

    stage: Stage = Field(default=Stage.NEW, alias="life")
    machine: Machine | None = None
    inherited: Workload = Field(default_factory=Workload)
    """From the image or the source. Each cold boot lays the spec over it anew."""
    restarts: int = 0

    vm: VmRecord | None = None
    maps_checkpoint: bool = False
    """True while `checkpoint` is the one that the VM was restored from, and still loads pages from."""
    baseline_known: bool = True
    """False if a snapshot may have been taken and thrown away, so that a Diff would miss pages."""
    reserved_bytes: int = 0
    """The room that a capture in progress may take."""

    applied: GuestSpec = Field(default_factory=GuestSpec)
    """The part of the spec that the guest was started with, and that cannot change while it lives."""
    pending_setup: Start | None = Field(default=None, alias="due")
    """The start whose setup is unfinished. Until it is finished, the sandbox takes no command."""
    files_written: bool = False
    position: Position = Field(default_factory=Position)
    """In a template's steps."""
    scripts_done: int = Field(default=0, alias="setupDone")
    """How many of a template's setup scripts have succeeded."""
    passed_probe: Probe | None = None
    pause_when_ready: bool = False
    """True if it was started only to be paused, so that the pause waits for the probe."""
    exit_code: int | None = None
    command_restarts: int = 0
    rested_at: datetime | None = None
    """When it came to this stage, if that is one at rest."""
    lacks_after_restore: bool = False
    """True from `beforeCapture` until `afterRestore`, around a capture that nobody has asked for."""
    point_taken_at: datetime | None = None
    rewind: RewindOutcome | None = None
    rewinds: int = 0
    is_rewound: bool = False
    """True from a rewind until the next start. Its drives may then differ from those of `checkpoint`."""
    powered_off_at: datetime | None = None
    """Until its next start."""

    @property
    def volumes(self) -> list[Mount]:
        return self.machine.volumes if self.machine else []

    def stamped(self, now: datetime) -> Self:
        return self._with(rested_at=now) if self.stage in AT_REST and not self.rested_at else self

    def prepared(self, machine: Machine, inherited: Workload) -> Self:
        return self._move({Stage.NEW}, Stage.PREPARED, machine=machine, inherited=inherited)

    def stage_opened(self, machine: Machine, position: Position) -> Self:
        opened = self._move({Stage.NEW, Stage.PREPARED}, Stage.PREPARED, machine=machine)
        return opened.with_step_done(machine.image, position)

    def with_step_done(self, image: Image, position: Position) -> Self:
        return self._with(position=position)._with_machine(image=image)

    def stage_closed(self, position: Position, inherited: Workload) -> Self:
        """The VM that ran the steps goes, and with it any secret in its memory."""
        closed = self._move(
            {Stage.PREPARED, Stage.RUNNING}, Stage.PREPARED, vm=None, checkpoint=None, pending_setup=None
        )
        return closed._with(position=position, inherited=inherited)._with_machine(workload=Workload())

    def copied(self, checkpoint: CheckpointRef, machine: Machine, inherited: Workload) -> Self:
        return self._move(
            {Stage.NEW}, Stage.COPIED, checkpoint=checkpoint, machine=machine, inherited=inherited
        )

    def arrived(self, theirs: "SandboxRecord", checkpoint: CheckpointRef, machine: Machine) -> Self:
        """Take on the record from another node. All that names a file or a process is this node's own."""
        if theirs.stage not in ({Stage.COPIED, Stage.PAUSED} if checkpoint.has_memory else WITHOUT_MEMORY):
            raise ValueError(f"a sandbox cannot arrive as {theirs.stage} with that checkpoint")
        # A volume that is not in the checkpoint has yet to be used, and is attached again.
        stored = {each.file: each.size_mib for each in machine.volumes}
        machine = machine.with_volumes(
            each for each in theirs.volumes if stored.get(each.file) == each.size_mib
        )
        return self._move(
            {Stage.NEW},
            theirs.stage,
            checkpoint=checkpoint if checkpoint.has_memory else None,
            machine=machine.model_copy(update={"workload": (theirs.machine or machine).workload}),
            **{name: getattr(theirs, name) for name in _PORTABLE},
        )

    def succeeding(self, orphan: "SandboxRecord") -> Self:
        return self._move({Stage.NEW}, orphan.stage, **{k: v for k, v in orphan if k != "stage"})

    def rewound(
        self, wanted: DesiredRewind, target: CheckpointRef, manifest: Manifest, is_own: bool, now: datetime
    ) -> Self:
        """It goes on from its own past as after a pause or a stop. From another's, it starts as a copy."""
        inherited = (manifest.inherited or self.inherited) if is_own else manifest.machine.workload
        if self.machine:
            rules = {"network": self.inherited.network, "rate_limits": self.inherited.rate_limits}
            inherited = inherited.model_copy(update=rules)
        elif not is_own:
            inherited = inherited.model_copy(update={"network": wanted.network})
        stages = (Stage.COPIED, Stage.PAUSED) if target.has_memory else (Stage.PREPARED, Stage.STOPPED)
        return type(self)(
            stage=stages[is_own],
            checkpoint=target,
            machine=manifest.machine,
            inherited=inherited,
            applied=manifest.applied or self.applied,
            files_written=is_own,
            restarts=self.restarts,
            command_restarts=self.command_restarts,
            powered_off_at=self.powered_off_at,
            rewind=RewindOutcome(request=wanted.request, done_at=now),
            rewinds=self.rewinds + 1,
            is_rewound=True,
        )

    def packed(self, checkpoint: CheckpointRef | None) -> Self:
        return self._move(WITHOUT_MEMORY, self.stage, checkpoint=checkpoint)

    def with_new_workload(self, workload: Workload, applied: GuestSpec, pause_when_ready: bool) -> Self:
        """For a boot or a copy, which starts the spec's command. A resume goes on with what it had."""
        reset = self._with(
            applied=applied, pause_when_ready=pause_when_ready, passed_probe=None, exit_code=None
        )
        return reset._with_machine(workload=workload)

    def booted(self, vm: VmRecord, size: Size, pending_setup: Start | None) -> Self:
        running = self._move(
            {Stage.PREPARED, Stage.STOPPED}, Stage.RUNNING, vm=vm, pending_setup=pending_setup
        )
        volumes = [each.model_copy(update={"is_mounted": False}) for each in self.volumes]
        booted = running._with_machine(size=size, disk_failed=False, has_slots=True, volumes=volumes)
        return booted._started(maps_checkpoint=False, point_taken_at=None)

    def restored(self, vm: VmRecord, pending_setup: Start | None) -> Self:
        running = self._move({Stage.COPIED, Stage.PAUSED}, Stage.RUNNING, vm=vm, pending_setup=pending_setup)
        return running._started(maps_checkpoint=True)

    def capture_begun(self, reserved_bytes: int) -> Self:
        """Any snapshot clears Firecracker's log of dirty pages, even one that is never published."""
        return self._move({Stage.RUNNING}, Stage.RUNNING, baseline_known=False, reserved_bytes=reserved_bytes)

    def captured(self, checkpoint: CheckpointRef) -> Self:
        running = self._move({Stage.RUNNING}, Stage.RUNNING, checkpoint=checkpoint, reserved_bytes=0)
        return running._with(maps_checkpoint=False, baseline_known=True)

    def paused(self, checkpoint: CheckpointRef, before_ready: bool) -> Self:
        """`before_ready` is for a pause that came before the guest had been set up and probed."""
        again = self.pause_when_ready and before_ready
        return self.captured(checkpoint)._with(stage=Stage.PAUSED, vm=None, pause_when_ready=again)

    def stopping(self) -> Self:
        return self._move({Stage.RUNNING, Stage.STOPPING}, Stage.STOPPING)

    def stopped(self, against_spec: bool = False) -> Self:
        stopped = self._move({Stage.STOPPING, Stage.LOST}, Stage.STOPPED, vm=None, checkpoint=None)
        return stopped._with(restarts=self.restarts + against_spec)

    def lost(self) -> Self:
        return self._move({Stage.RUNNING}, Stage.LOST, vm=None, checkpoint=None)

    def ended(self, ending: Ending | None, now: datetime) -> Self:
        """For a VM that has ended unasked."""
        if not ending:
            return self.lost()
        return self.stopping().stopped()._with(powered_off_at=now if ending is Ending.POWER_OFF else None)

    def memory_discarded(self) -> Self:
        """For `onMemoryLoss: ColdBoot`."""
        return self._move(
            AT_REST | {Stage.LOST}, Stage.STOPPED, checkpoint=None, restarts=self.restarts + 1, rested_at=None
        )

    def with_files_written(self) -> Self:
        return self._with(files_written=True)

    def with_trust(self, trust: Trust) -> Self:
        assert self.machine
        return self._with_machine(workload=self.machine.workload.model_copy(update={"trust": trust}))

    def with_script_done(self) -> Self:
        return self._with(scripts_done=self.scripts_done + 1)

    def with_after_restore(self, is_lacking: bool) -> Self:
        return self._with(lacks_after_restore=is_lacking)

    def with_point_taken(self, now: datetime) -> Self:
        return self._with(point_taken_at=now)

    def with_rewind_refused(self, request: str, problem: Problem) -> Self:
        return self._with(rewind=RewindOutcome(request=request, problem=problem))

    def with_volumes(self, volumes: Iterable[Mount]) -> Self:
        return self._with_machine(volumes=list(volumes))._with(rested_at=None)

    def with_volume(self, name: str, **changes: bool) -> Self:
        return self.with_volumes(
            each.model_copy(update=changes) if each.file == name else each for each in self.volumes
        )

    def with_setup_finished(self) -> Self:
        return self._with(pending_setup=None)

    def with_probe_passed(self, probe: Probe) -> Self:
        return self._with(passed_probe=probe)

    def with_pause_called_off(self) -> Self:
        return self._with(pause_when_ready=False)

    def with_exit_code(self, exit_code: int) -> Self:
        return self._with(exit_code=exit_code)

    def with_command_restarted(self) -> Self:
        return self._with(exit_code=None, command_restarts=self.command_restarts + 1, passed_probe=None)

    def with_disk_errors(self) -> Self:
        return self._with_machine(disk_failed=True)

    def _started(self, **changes: object) -> Self:
        in_use = self.with_volumes(each.model_copy(update={"is_saved": False}) for each in self.volumes)
        return in_use._with(
            baseline_known=True, lacks_after_restore=False, is_rewound=False, powered_off_at=None, **changes
        )

    def _move(self, allowed: Set[Stage], stage: Stage, **changes: object) -> Self:
        if self.stage not in allowed:
            raise ValueError(f"a sandbox cannot go from {self.stage} to {stage}")
        rested_at = self.rested_at if stage is self.stage else None
        return self._with(stage=stage, **{"rested_at": rested_at} | changes)

    def _with_machine(self, **changes: object) -> Self:
        assert self.machine
        return self._with(machine=self.machine.model_copy(update=changes))

    def _with(self, **changes: object) -> Self:
        return self.model_copy(update=changes)
