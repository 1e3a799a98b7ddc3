"""Pause: store a running guest's memory and disk as a checkpoint, and end its VM."""

from emberbox_agent.admission.quotas import Purpose
from emberbox_agent.lifecycle.sandbox import plan
from emberbox_agent.lifecycle.sandbox.capture import capturing, prepare_guest, read_ahead, reserve_room
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker


async def pause(sandbox: SandboxWorker) -> None:
    """Each "Crash" comment says what a crash leaves from that line on, and what the next agent does.

    An error leaves the same, and the worker's `clean_up` then does the same.
    """
    sandbox.after_restore.cancel()
    try:
        # Crash: the guest runs on. The pause begins again, so `beforeCapture` may run twice.
        await reserve_room(sandbox, Purpose.PAUSE)
        await prepare_guest(sandbox)
        async with capturing(sandbox) as capture:
            await sandbox.commit(sandbox.record.capture_begun(sandbox.reserved_bytes))
            # Crash: Firecracker may have forgotten which pages changed, so the next capture writes them all.
            async with capture.snapshot() as snapshot:
                # Crash: the guest is frozen, and is thawed. The half-made files are removed.
                await capture.clone_disk()
                checkpoint = await capture.assemble(snapshot)
            await capture.publish(checkpoint)
    except Exception:
        sandbox.pause_failed = True
        raise
    # Crash: no record names the new checkpoint, so it is removed, and the guest is thawed.
    before_ready = bool(plan.guest_step(sandbox.desired, sandbox.record))
    await sandbox.commit(sandbox.record.paused(checkpoint, before_ready))
    # Crash: the sandbox is paused. Its frozen VM is killed, and never runs past the checkpoint.
    await read_ahead(sandbox, checkpoint)
    state = "moving" if sandbox.desired.leaving else "being rewound" if sandbox.desired.rewind else "Paused"
    await sandbox.end_vm(f"the sandbox is {state}")
    # Crash: the previous checkpoint is left over. It is removed, unless a copy or a Checkpoint holds it.
    await sandbox.release_checkpoints(keep=checkpoint)
