"""Rewind: keep the present state as a point, and make another checkpoint the sandbox's own."""

import asyncio
from datetime import UTC, datetime

from emberbox_agent.errors import AgentError
from emberbox_agent.lifecycle import copying
from emberbox_agent.lifecycle.checkpoint import CheckpointRecord, CheckpointWorker
from emberbox_agent.lifecycle.sandbox import volume_plan
from emberbox_agent.lifecycle.sandbox.capture_disk import capture_disk
from emberbox_agent.lifecycle.sandbox.record import Stage
from emberbox_agent.lifecycle.sandbox.steps import fetch, pause, restore
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.store.manifest import CheckpointRef, Manifest
from emberbox_api.status import Reason
from emberbox_node.wire import DesiredRewind

_DESPITE_A_HOOK = "Or stop the sandbox and then rewind it, which keeps only its disk for an undo."


async def rewind(sandbox: SandboxWorker) -> None:
    wanted, claimed, holder = sandbox.desired.rewind, sandbox.claimed, f"rewind-{sandbox.uid}"
    assert wanted
    try:
        # Crash: nothing has changed, and the rewind begins again.
        target = (await copying.hold_content(sandbox, _pin(sandbox, wanted.target))).checkpoint
        # The pause releases all else that the sandbox holds.
        sandbox.store.checkpoints.hold(target, holder)
        manifest = await _check(sandbox, target)
        # Crash: the sandbox runs or is paused, and the point may have its state. The rewind goes on.
        await (_keep_present(sandbox, wanted) if wanted.undo else fetch.allow_disk(sandbox))
    except AgentError as error:
        # One whose node was lost has no present to go on with.
        if sandbox.record.stage is Stage.NEW:
            raise
        problem, sandbox.claimed = error.as_problem(), claimed
        if error.reason is Reason.HOOK_FAILED:
            problem = problem.model_copy(update={"message": f"{problem.message} {_DESPITE_A_HOOK}"})
        await sandbox.commit(sandbox.record.with_rewind_refused(wanted.request, problem))
    else:
        is_own = manifest.sandbox_name == sandbox.desired.name
        await sandbox.commit(sandbox.record.rewound(wanted, target, manifest, is_own, datetime.now(UTC)))
        # Crash: it is rewound. `clean_up` or the restore replaces its drives.
    finally:
        sandbox.claimed_disk_mib = sandbox.machine.size.disk_mib if sandbox.record.machine else 0
        sandbox.store.checkpoints.hand_over(holder, sandbox.uid)


async def _check(sandbox: SandboxWorker, target: CheckpointRef) -> Manifest:
    """Return the target's manifest, with the volumes that the sandbox is to have."""
    manifest = (await asyncio.to_thread(restore.verified_files, sandbox, target))[0].manifest
    desired, theirs = sandbox.desired, manifest.machine
    machine = theirs.with_volumes(
        volume_plan.after_rewind(desired, sandbox.record, theirs.volumes, target.has_memory)
    )
    sandbox.node.quotas.claim_disk(sandbox, machine.size.disk_mib, machine.volume_mib)
    if desired.is_to_run:
        size = machine.size if target.has_memory else desired.size_at_boot(machine.size)
        sandbox.node.capacity.claim(sandbox, size)
    return manifest.model_copy(update={"machine": machine})


async def _keep_present(sandbox: SandboxWorker, wanted: DesiredRewind) -> None:
    pin = _pin(sandbox, wanted.undo or "")
    if sandbox.vm:
        if (hooks := sandbox.workload.hooks) and hooks.before_capture and hooks.after_restore:
            # If the pause fails, the guest runs on, and must get back what its hook has dropped.
            await sandbox.commit(sandbox.record.with_after_restore(True))
        await pause.pause(sandbox)
    async with pin.between_steps():
        if pin.deleted.is_set():
            raise AgentError(Reason.SOURCE_NOT_FOUND, f"Checkpoint {pin.desired.name} was deleted.")
        if not pin.record.checkpoint:
            present = sandbox.record.checkpoint or (await capture_disk(sandbox)).checkpoint
            sandbox.store.checkpoints.hold(present, pin.uid)
            await pin.commit(CheckpointRecord(checkpoint=present, network=sandbox.workload.network))
            pin.announce()


def _pin(sandbox: SandboxWorker, uid: str) -> CheckpointWorker:
    pin = sandbox.node.find(uid)
    if not isinstance(pin, CheckpointWorker) or pin.namespace != sandbox.namespace:
        raise AgentError(Reason.SOURCE_NOT_FOUND, "A Checkpoint that the rewind needs is not on its node.")
    return pin
