"""What a boot and a restore share.

No command reaches a new VM until the record names it. So after a crash, the next agent can simply kill it.
"""

from emberbox_agent import metrics
from emberbox_agent.builds.plan import has_steps_left
from emberbox_agent.guest import machine
from emberbox_agent.lifecycle.sandbox.record import SandboxRecord
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.vmm.vm import Vm
from emberbox_agent.workload import spec
from emberbox_api.sandbox import State
from emberbox_node.wire import DesiredSandbox


async def with_new_workload(sandbox: SandboxWorker, desired: DesiredSandbox) -> SandboxRecord:
    """The record with the spec's command, user and variables laid over what the sandbox inherited."""
    record, guest = sandbox.record, desired.guest
    if has_steps_left(desired.build, record.position):
        return record
    if (
        desired.build
        and desired.build.stages
        and not (sandbox.machine.image.entrypoint or sandbox.machine.image.cmd)
    ):
        # Whoever wrote the steps may not know whether the image has one.
        guest = guest.model_copy(update={"run_entrypoint": None})
    # The files' values are asked for too, so that no VM is started only to wait for one.
    needs = spec.needs(desired.guest, with_env=True, with_files=not record.files_written)
    secrets = await sandbox.secrets.ask(needs)
    workload = spec.at_start(record.inherited, guest, sandbox.machine.image, secrets.env)
    return record.with_new_workload(workload, spec.fixed_part(desired.guest), desired.state is State.PAUSED)


async def greet(sandbox: SandboxWorker, vm: Vm, is_new: bool) -> None:
    """Give the guest its clock, entropy and identity, and apply its limits."""
    desired = sandbox.desired
    identity = (
        machine.Identity(sandbox.id, desired.index, is_new) if is_new or vm.index != desired.index else None
    )
    with metrics.stage("guest"):
        is_written = await machine.renew(
            vm.channel, desired.name, identity, sandbox.deps.settings.timeouts.boot
        )
    vm.index = desired.index if is_written else None
    await vm.apply_limits(sandbox.limits)
