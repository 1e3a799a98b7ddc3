"""What the operator is told about a sandbox. It is a pure function of the arguments."""

from dataclasses import dataclass, field
from datetime import datetime

from emberbox_agent.lifecycle.sandbox import plan
from emberbox_agent.lifecycle.sandbox.plan import Step
from emberbox_agent.lifecycle.sandbox.record import SandboxRecord, Stage, Start
from emberbox_agent.workload import spec
from emberbox_api.network import Ingress, Network
from emberbox_api.sandbox import Phase, State
from emberbox_api.status import Reason
from emberbox_node.wire import (
    Desired,
    DesiredSandbox,
    Inspection,
    Need,
    ObservedSandbox,
    Problem,
    Room,
    Size,
    UploadState,
)

_SUSPENDED = Problem(
    reason=Reason.NODE_SUSPENDED,
    message="Its node is shutting down. The sandbox will go on when the node is back.",
)
_STORE_FULL = Problem(
    reason=Reason.STORE_FULL,
    message="It is frozen, since its node's store is nearly full and a write could fail. Nothing is lost. It"
    " goes on when there is room: delete sandboxes or Checkpoints on that node, or enlarge its disk.",
)
_NOT_PROBED = Problem(reason=Reason.PROBE_PENDING, message="The readiness probe has not passed.")


@dataclass(frozen=True)
class Live:
    """What a worker knows, and its record does not."""

    step: Step | None = None
    problem: Problem | None = None
    progress: str = ""
    is_being_captured: bool = False
    needs: list[Need] = field(default_factory=list)
    bindings: str | None = None
    claimed: Size | None = None
    has_vm: bool = False
    vm_alive: bool = False
    limits_pending: bool = False
    frozen_for_space: bool = False
    frozen_by_deadline: bool = False
    idle: bool = False
    node_suspended: bool = False
    node_class: str | None = None
    needs_ticket: bool = False
    lacks_contexts: list[str] = field(default_factory=list)
    is_fenced: bool = False
    uploads: list[UploadState] = field(default_factory=list)
    lacks_room: Room | None = None
    wants_point: datetime | None = None
    inspection: Inspection | None = None
    has_shut_down: bool = False
    """Its guest has rebooted or powered off, which the record does not say yet."""


def observe(desired: DesiredSandbox, record: SandboxRecord, live: Live) -> ObservedSandbox:
    if record.stage is Stage.RUNNING and not live.vm_alive:
        record = record.stopping() if live.has_shut_down else record.lost()
    stage, machine = record.stage, record.machine
    step = live.step or plan.next_step(desired, record, live.node_suspended, live.is_fenced)
    is_fenced = live.is_fenced and not step and bool(plan.next_step(desired, record, live.node_suspended))
    is_unfinished = bool(plan.wanted_step(desired, record))
    problem = live.problem or (_NOT_PROBED if step is Step.PROBE else None)
    if step is Step.RESTART and not problem:
        problem = restarting(record)
    if live.frozen_for_space and stage in (Stage.RUNNING, Stage.STOPPING) and not desired.leaving:
        problem = _STORE_FULL
    if live.node_suspended and is_unfinished and not problem:
        problem = _SUSPENDED
    return ObservedSandbox(
        **{name: getattr(desired, name) for name in Desired.model_fields},
        phase=_phase(record, desired.state, None if problem else step),
        problem=problem,
        progress=live.progress,
        is_being_captured=live.is_being_captured,
        needs=live.needs,
        bindings=live.bindings,
        needs_ticket=live.needs_ticket,
        lacks_contexts=live.lacks_contexts,
        rested_at=plan.rested_at(desired, record, step),
        uploads=live.uploads,
        lacks_room=Room.STORE if live.frozen_for_space else live.lacks_room,
        is_fenced=is_fenced,
        settled=not (step or problem or live.limits_pending or is_fenced),
        held_back=is_unfinished and not step,
        has_content=stage is not Stage.NEW,
        has_vm=live.has_vm,
        frozen=live.frozen_by_deadline,
        idle=live.idle,
        image_digest=machine.image.digest if machine else None,
        size=machine.size if machine else None,
        attached=machine.attached if machine else [],
        load=live.claimed or _expected_load(desired, record, step, live.problem),
        restarts=record.restarts,
        checkpoint=record.checkpoint.summary if record.checkpoint and stage is Stage.PAUSED else None,
        deferred=spec.deferred(desired.guest, record.applied)
        if stage in (Stage.RUNNING, Stage.PAUSED)
        else [],
        has_command=bool(machine and machine.workload.commands),
        exit_code=record.exit_code,
        command_restarts=record.command_restarts,
        awaits_restart=plan.awaits_restart(desired, record),
        network=_network(desired, record) if machine and not live.limits_pending else None,
        node_class=_node_class(record, live),
        wants_point=live.wants_point if desired.point_seconds else None,
        rewind=None if step is Step.REWIND else record.rewind,
        powered_off_at=record.powered_off_at,
        volumes=[each.name for each in record.volumes if each.lease],
        unsaved_volumes={
            each.name: each.lease or "" for each in record.volumes if each.is_writer and not each.is_saved
        },
        inspection=live.inspection,
        is_leaving=bool(desired.leaving),
        can_leave=bool(
            desired.leaving and not (live.step or live.has_vm or plan.step_to_leave(desired.leaving, record))
        ),
    )


def restarting(record: SandboxRecord) -> Problem:
    message = f"Its command exited with {record.exit_code}, and will be started again. See its logs."
    return Problem(reason=Reason.RESTARTING, message=message)


def _node_class(record: SandboxRecord, live: Live) -> str | None:
    if record.stage in (Stage.RUNNING, Stage.STOPPING):
        return live.node_class
    compatibility = record.checkpoint.summary.compatibility if record.checkpoint else None
    return compatibility.node_class if compatibility else None


def _phase(record: SandboxRecord, goal: State, step: Step | None) -> Phase:
    """`step` is the one under way or about to be. It is None at rest, and while a failed one is retried."""
    match step:
        case Step.PAUSE:
            return Phase.PAUSING
        case Step.STOP:
            return Phase.STOPPING
        case Step.REWIND if goal is State.RUNNING:
            return Phase.RESUMING
        case Step.FETCH | Step.OPEN_STAGE | Step.BOOT | Step.RESTORE | Step.ATTACH:
            has_never_run = record.stage in (Stage.NEW, Stage.PREPARED, Stage.COPIED)
            return Phase.CREATING if has_never_run else Phase.RESUMING
    if record.stage is Stage.RUNNING and record.pending_setup:
        return Phase.CREATING if record.pending_setup in (Start.FIRST_BOOT, Start.COPY) else Phase.RESUMING
    return {
        Stage.NEW: Phase.PENDING,
        Stage.PREPARED: Phase.STOPPED if goal is State.STOPPED else Phase.PENDING,
        Stage.COPIED: Phase.PENDING,
        Stage.RUNNING: Phase.RUNNING,
        Stage.PAUSED: Phase.PAUSED,
        Stage.STOPPING: Phase.STOPPING,
        Stage.STOPPED: Phase.STOPPED,
        Stage.LOST: Phase.FAILED,
    }[record.stage]


def _expected_load(
    desired: DesiredSandbox, record: SandboxRecord, step: Step | None, problem: Problem | None
) -> Size:
    """Its whole size if it is about to start, and otherwise its disk alone."""
    size = record.machine.size if record.machine else None
    if not (size and record.checkpoint):
        size = desired.size_at_boot(size)
    will_start = step and desired.state is not State.STOPPED and not (problem and problem.stalled)
    if desired.is_disposable:
        will_start = desired.is_to_run
    return size if will_start else Size(cpu=0, memory_mib=0, disk_mib=size.disk_mib)


def _network(desired: DesiredSandbox, record: SandboxRecord) -> Network:
    workload = plan.workload(desired, record)
    is_closed = spec.unknown_network_fields(workload, desired)
    ingress = Ingress() if is_closed else (workload.network or Network()).ingress
    return Network(egress=plan.limits(desired, record).egress, ingress=ingress)
