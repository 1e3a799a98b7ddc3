"""Pause: store a running guest's memory and disk as a checkpoint, and end its VM."""

from emberbox_agent.lifecycle.sandbox import plan
from emberbox_agent.lifecycle.sandbox.capture import capturing, prepare_guest, read_ahead, reserve_room
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker


async def pause(sandbox: SandboxWorker) -> None:
    """Each comment says what a crash leaves from that line on, and what the next agent does about it.

    An error leaves the same, and the worker's `clean_up` does the same about it.
    """
    sandbox.after_restore.cancel()
    try:
        # Running, as before. The pause begins again, so `beforeCapture` may run twice.
        await reserve_room(sandbox, is_pause=True)
        await prepare_guest(sandbox)
        async with capturing(sandbox) as capture:
            await sandbox.commit(sandbox.record.capturing(sandbox.reserved_bytes))
            # Running, but Firecracker may have cleared its log of dirty pages. The next capture is a Full.
            async with capture.snapshot() as snapshot:
                # Running and frozen, with files in the jail and in scratch. They are removed, and it thaws.
                await capture.clone_disk()
                checkpoint = await capture.assemble(snapshot)
            await capture.publish(checkpoint)
    except Exception:
        sandbox.pause_failed = True
        raise
    # Running and frozen, with a whole checkpoint that no record names. It is removed, and the guest thaws.
    before_ready = bool(plan.guest_step(sandbox.desired, sandbox.record))
    await sandbox.commit(sandbox.record.paused(checkpoint, before_ready))
    # Paused, with a frozen VM that no record names. It is killed, and never runs past its checkpoint.
    await read_ahead(sandbox, checkpoint)
    await sandbox.end_vm("the sandbox is Paused")
    # Paused, with its previous checkpoint. That is removed, unless a copy or a Checkpoint holds it.
    await sandbox.release_checkpoints(keep=checkpoint)
