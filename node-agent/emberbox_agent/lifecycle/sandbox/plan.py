"""What a sandbox should do next. These are pure functions of its desired state and its record."""

from datetime import datetime
from enum import Enum, auto

from emberbox_agent.builds.plan import has_steps_left
from emberbox_agent.lifecycle.sandbox import volume_plan
from emberbox_agent.lifecycle.sandbox.record import WITHOUT_MEMORY, SandboxRecord, Stage, Start
from emberbox_agent.store.manifest import Workload
from emberbox_agent.vmm.vm import Limits
from emberbox_agent.workload import spec, trust
from emberbox_api.network import CLOSED, RateLimits
from emberbox_api.sandbox import State
from emberbox_node.wire import DesiredSandbox, Leaving


class Step(Enum):
    FETCH = auto()
    BOOT = auto()
    RESTORE = auto()
    SET_UP = auto()
    OPEN_STAGE = auto()
    RUN_STEPS = auto()
    BUILD = auto()
    TRUST = auto()
    PROBE = auto()
    PAUSE = auto()
    STOP = auto()
    RECOVER = auto()
    PACK = auto()
    ARRIVE = auto()
    SUCCEED = auto()
    REWIND = auto()
    AFTER_CAPTURE = auto()
    RESTART = auto()
    ATTACH = auto()
    DETACH = auto()


def next_step(
    desired: DesiredSandbox, record: SandboxRecord, node_suspended: bool, is_fenced: bool = False
) -> Step | None:
    """The step that it may take now."""
    if desired.replica:
        return Step.ARRIVE if record.stage is Stage.NEW else None
    if desired.leaving and not (node_suspended or desired.orphaned):
        return step_to_leave(desired.leaving, record)
    if record.stage is Stage.NEW and (desired.source.bucket or desired.source.predecessor):
        return None if desired.orphaned else Step.ARRIVE if desired.source.bucket else Step.SUCCEED
    if volume_plan.to_detach(desired, record):
        return Step.DETACH
    if is_to_rewind(desired, record) and not (node_suspended or desired.orphaned or is_fenced):
        return Step.STOP if record.stage is Stage.STOPPING else Step.REWIND
    if is_to_rewind(desired, record) and record.stage is Stage.NEW:
        return None
    if must_rest(desired, node_suspended):
        step = _step_toward(desired.state, record.stage, None)
        if step in (Step.STOP, Step.RECOVER):
            return step
        return Step.PAUSE if record.stage is Stage.RUNNING else None
    step = wanted_step(desired, record)
    may_not_start = is_fenced or (desired.hold and not desired.hold.state)
    if step not in (Step.BOOT, Step.RESTORE):
        return step
    if may_not_start or (step is Step.BOOT and record.powered_off_at not in (None, desired.powered_off_at)):
        return None
    if desired.state is not State.STOPPED and not all(each.is_held for each in desired.volumes or ()):
        return None
    return Step.ATTACH if volume_plan.to_attach(desired, record) else step


def is_to_rewind(desired: DesiredSandbox, record: SandboxRecord) -> bool:
    return bool(desired.rewind and desired.rewind.request != (record.rewind and record.rewind.request))


def rested_at(desired: DesiredSandbox, record: SandboxRecord, next_step: Step | None) -> datetime | None:
    """None unless the sandbox is this node's own, and will stay as it is."""
    is_releasing = record.stage in WITHOUT_MEMORY and any(each.lease for each in record.volumes)
    return None if next_step or desired.is_disposable or is_releasing else record.rested_at


def step_to_leave(leaving: Leaving, record: SandboxRecord) -> Step | None:
    """What it must still do before all that it has is in its checkpoint."""
    if record.stage in WITHOUT_MEMORY:
        return None if record.checkpoint else Step.PACK
    if record.stage is Stage.NEW:
        return None
    if leaving is Leaving.WITHOUT_MEMORY or record.stage is Stage.STOPPING:
        return _step_toward(State.STOPPED, record.stage, None)
    return Step.PAUSE if record.stage is Stage.RUNNING else None


def wanted_step(desired: DesiredSandbox, record: SandboxRecord) -> Step | None:
    """The step that it would take if nothing held it back."""
    is_between_stages = record.stage in (Stage.NEW, Stage.PREPARED) and not record.position.is_open
    if is_between_stages and has_steps_left(desired.build, record.position):
        return Step.OPEN_STAGE
    return _step_toward(desired.state, record.stage, guest_step(desired, record))


def must_rest(desired: DesiredSandbox, node_suspended: bool) -> bool:
    """Whether it must not run for now, whatever its spec says."""
    is_held = bool(desired.hold and desired.hold.state is State.PAUSED)
    return node_suspended or desired.orphaned or is_held or bool(desired.leaving)


def guest_step(desired: DesiredSandbox, record: SandboxRecord) -> Step | None:
    """What must still be done inside the guest before the sandbox is in its desired state."""
    goal, pending = desired.state, record.pending_setup
    if goal is State.STOPPED:
        return None
    if has_steps_left(desired.build, record.position):
        return Step.RUN_STEPS
    if pending and (goal is State.RUNNING or pending is not Start.RESUME):
        return Step.BUILD if desired.is_build else Step.SET_UP
    if goal is State.RUNNING and record.lacks_after_restore and record.stage is Stage.RUNNING:
        return Step.AFTER_CAPTURE
    if goal is State.RUNNING and desired.guest.credentials and lacks_trust(desired, record):
        return Step.TRUST
    must_be_ready = goal is State.RUNNING or record.pause_when_ready
    if must_be_ready and record.stage is Stage.RUNNING and awaits_restart(desired, record):
        return Step.RESTART
    probe = workload(desired, record).readiness_probe
    return Step.PROBE if must_be_ready and probe and probe != record.passed_probe else None


def awaits_restart(desired: DesiredSandbox, record: SandboxRecord) -> bool:
    """Whether its command has ended, and is to be started again. A template's must succeed at once."""
    policy, exit_code = workload(desired, record).restart_policy, record.exit_code
    return bool(
        policy and exit_code is not None and policy.restarts_after(exit_code) and not desired.is_build
    )


def pending_setup(start: Start, desired: DesiredSandbox, record: SandboxRecord) -> Start | None:
    """What the record must say after this start. A guest with nothing to set up saves a step."""
    present, guest = workload(desired, record), desired.guest
    has_hook = start in (Start.COPY, Start.RESUME) and present.hooks and present.hooks.after_restore
    must_mount = any(
        start in (Start.FIRST_BOOT, Start.BOOT) or not each.is_mounted for each in record.volumes
    )
    is_due = has_hook or must_mount or needs_trust_at(start, desired, record)
    if start is Start.RESUME:
        return record.pending_setup or (start if is_due else None)
    return (
        start
        if is_due or present.commands or guest.files or guest.user or desired.setup or desired.build
        else None
    )


def lacks_trust(desired: DesiredSandbox, record: SandboxRecord) -> bool:
    """Whether the guest has yet to be given the broker's authority."""
    present = record.machine.workload.trust if record.machine else None
    return bool(desired.authority and (present and present.authority) != trust.digest_of(desired.authority))


def needs_trust_at(start: Start | None, desired: DesiredSandbox, record: SandboxRecord) -> bool:
    """A spec's own files and variables can replace the bundle that has the authority."""
    guest = desired.guest
    replaces = guest.files or any(each.name in spec.BUNDLE_VARIABLES for each in guest.env or ())
    return lacks_trust(desired, record) or bool(desired.authority and replaces and start is not Start.RESUME)


def workload(desired: DesiredSandbox, record: SandboxRecord) -> Workload:
    started = record.machine.workload if record.machine else Workload()
    return spec.with_live_fields(started, record.inherited, desired.guest)


def limits(desired: DesiredSandbox, record: SandboxRecord) -> Limits:
    """What its VM must be held to. When in doubt, the network is closed."""
    present = workload(desired, record)
    is_building = record.scripts_done < len(desired.setup or ())
    is_building |= has_steps_left(desired.build, record.position)
    egress = (desired.setup_egress if is_building else None) or (present.network and present.network.egress)
    if not egress or spec.unknown_network_fields(present, desired):
        egress = CLOSED
    return Limits(egress, present.rate_limits or RateLimits())


def _step_toward(goal: State, stage: Stage, in_guest: Step | None) -> Step | None:
    match stage:
        case Stage.NEW:
            return Step.FETCH
        case Stage.PREPARED | Stage.STOPPED:
            return None if goal is State.STOPPED else Step.BOOT
        case Stage.COPIED:
            return Step.RESTORE
        case Stage.PAUSED:
            return None if goal is State.PAUSED and not in_guest else Step.RESTORE
        case Stage.RUNNING:
            return in_guest or {State.RUNNING: None, State.PAUSED: Step.PAUSE, State.STOPPED: Step.STOP}[goal]
        case Stage.STOPPING:
            return Step.STOP
        case Stage.LOST:
            return Step.RECOVER
