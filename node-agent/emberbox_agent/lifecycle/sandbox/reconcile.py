"""Taking a sandbox's next step, or checking on one that has none to take."""

import logging
from contextlib import nullcontext, suppress

from emberbox_agent import metrics
from emberbox_agent.errors import AgentError, NoRoomError, StalledError
from emberbox_agent.guest.channel import GuestTimeoutError
from emberbox_agent.guest.protocol import Op
from emberbox_agent.lifecycle.sandbox import capture
from emberbox_agent.lifecycle.sandbox.plan import Step
from emberbox_agent.lifecycle.sandbox.record import AT_REST
from emberbox_agent.lifecycle.sandbox.steps import (
    boot,
    build,
    fetch,
    move,
    pause,
    restart,
    restore,
    rewind,
    setup,
    stages,
    stop,
    volumes,
)
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.vmm.api import VmmError
from emberbox_agent.workload import spec
from emberbox_api.sandbox import State
from emberbox_api.status import Reason
from emberbox_node.wire import Room

log = logging.getLogger(__name__)

# Each step, and what the conditions say that it waits for if it takes long.
_STEPS = {
    Step.FETCH: (fetch.fetch, "its image, or for its source to be captured"),
    Step.BOOT: (boot.boot, "its guest to boot"),
    Step.RESTORE: (restore.restore, "its checkpoint to be verified and restored"),
    Step.SET_UP: (setup.set_up, "its files to be written and its command to start"),
    Step.OPEN_STAGE: (stages.open_stage, "the image of its next stage"),
    Step.RUN_STEPS: (stages.run_steps, "its template's steps"),
    Step.BUILD: (build.build, "its template to be built"),
    Step.TRUST: (setup.trust_broker, "its guest to take the broker's certificate"),
    Step.RESTART: (restart.restart, "its command to start again"),
    Step.PROBE: (setup.probe, "its readiness probe"),
    Step.PAUSE: (pause.pause, "its memory to be stored"),
    Step.STOP: (stop.stop, "its guest to shut down"),
    Step.RECOVER: (stop.recover, "its record to be saved"),
    Step.PACK: (move.pack, "its disk to be captured"),
    Step.ARRIVE: (move.arrive, "its data to be transferred"),
    Step.SUCCEED: (move.succeed, "its predecessor's data"),
    Step.REWIND: (rewind.rewind, "its present state to be stored, and its target to be verified"),
    Step.AFTER_CAPTURE: (capture.run_after_restore, "hooks.afterRestore"),
    Step.ATTACH: (volumes.attach, "its volumes"),
    Step.DETACH: (volumes.detach, "its record to be saved"),
}
_NO_ROOM = "Its node's store is nearly full. It starts when there is room."
_DISK_FAILED = (
    "The guest has met an error on its disk, so recent writes may be lost and later ones may fail. Save what"
    " you need, and check the node's disk. Then set spec.state to Stopped and then Running."
)
_HUNG = (
    "The VM is there, but its guest does not answer: it has hung or halted, or is overloaded. This clears if"
    " it answers again. To give up its memory and keep its disk, set spec.state to Stopped."
)


async def reconcile(sandbox: SandboxWorker) -> bool:
    if sandbox.record.pause_when_ready and sandbox.desired.state is State.RUNNING:
        await sandbox.commit(sandbox.record.with_pause_called_off())
    step = sandbox.next_step
    if sandbox.vm:
        # Limits that cannot be applied must not keep a VM from ending.
        with suppress(AgentError, VmmError) if step in (Step.PAUSE, Step.STOP) else nullcontext():
            await sandbox.vm.apply_limits(sandbox.limits)
    if sandbox.frozen_for_space and step is not Step.PAUSE:
        return False
    if sandbox.node.is_short_of_room and step in (
        Step.FETCH,
        Step.OPEN_STAGE,
        Step.ARRIVE,
        Step.ATTACH,
        Step.BOOT,
        Step.RESTORE,
    ):
        raise NoRoomError(Reason.STORE_FULL, _NO_ROOM, Room.STORE)
    await (_take(sandbox, step) if step else _check_health(sandbox))
    return bool(step)


async def _take(sandbox: SandboxWorker, step: Step) -> None:
    (function, waits_for), name = _STEPS[step], step.name.lower()
    sandbox.step = step
    try:
        with metrics.operation(name), sandbox.progress.waiting_for(waits_for):
            if sandbox.desired.is_build:
                await build.require_viable(sandbox, step)
            await function(sandbox)
            with metrics.stage("cleanup"):
                await sandbox.clean_up()
        if step is not Step.RESTART:
            sandbox.restart_idle_timer()
    finally:
        sandbox.step = None
    log.info("%s: %s done, now %s", sandbox, name, sandbox.record.stage)


async def _check_health(sandbox: SandboxWorker) -> None:
    # The admission policy refuses such fields, if it is installed.
    if unknown := spec.unknown_network_fields(sandbox.workload, sandbox.desired):
        message = f"Its network is closed, since this node knows no field {unknown[0]}. Fix the spec."
        raise StalledError(Reason.NETWORK_INVALID, message)
    if sandbox.has_disk_errors:
        raise StalledError(Reason.DISK_ERROR, _DISK_FAILED)
    if sandbox.deps.bucket and sandbox.record.stage in AT_REST and not sandbox.record.rested_at:
        # Release 0.1.0 did not note the moment.
        await sandbox.commit(sandbox.record)
    if not (vm := sandbox.vm):
        await sandbox.verify_if_requested()
        return
    if vm.may_be_hung:
        try:
            await vm.channel.call(Op.HELLO)
        except GuestTimeoutError as error:
            raise StalledError(error.reason, _HUNG) from error
        vm.may_be_hung = False
    if (seconds := sandbox.desired.point_seconds) and not sandbox.frozen_by_deadline:
        last_point, uses = sandbox.record.point_taken_at, sandbox.idle_timer.uses
        await sandbox.unless_woken(sandbox.point_timer.check(seconds, last_point, sandbox.runner, uses))
