"""Stop and recover: the two ways in which a sandbox comes to have a disk and no memory."""

from emberbox_agent.errors import StalledError
from emberbox_agent.lifecycle.sandbox.capture import free_unused
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_api.sandbox import OnMemoryLoss, State
from emberbox_api.status import Reason
from emberbox_node.wire import Leaving

_LOST = (
    "The VM ended: the guest crashed, or the node restarted. The disk is kept. To boot from it,"
    " set spec.state to Stopped and then Running, or set spec.onMemoryLoss to ColdBoot. You can also"
    " download its files, read its logs, or rewind it."
)


async def stop(sandbox: SandboxWorker) -> None:
    sandbox.after_restore.cancel()
    # Committed first, so that after a crash the end of the VM is not taken for a loss.
    await sandbox.commit(sandbox.record.stopping())
    if sandbox.vm:
        if sandbox.vm.alive and not (sandbox.vm.may_be_hung or sandbox.vm.maybe_frozen):
            await free_unused(sandbox)
            if command := sandbox.runner.last_command:
                await sandbox.last_words.catch_up(command)
        await sandbox.vm.shut_down()
    await sandbox.commit(
        sandbox.record.stopped(against_spec=sandbox.desired.leaving is Leaving.WITHOUT_MEMORY)
    )


async def recover(sandbox: SandboxWorker) -> None:
    """After its VM has ended unasked."""
    if sandbox.desired.state is State.STOPPED:
        await sandbox.commit(sandbox.record.stopped())
    elif sandbox.desired.on_memory_loss is OnMemoryLoss.COLD_BOOT:
        await sandbox.commit(sandbox.record.memory_discarded())
    else:
        raise StalledError(Reason.VM_LOST, _LOST)
