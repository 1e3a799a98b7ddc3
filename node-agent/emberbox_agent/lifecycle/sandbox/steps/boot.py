"""Boot: start a new guest from the image and the sandbox's disk."""

import asyncio
from pathlib import Path

from emberbox_agent import metrics
from emberbox_agent.guest import machine
from emberbox_agent.lifecycle.sandbox import plan
from emberbox_agent.lifecycle.sandbox.record import Stage, Start
from emberbox_agent.lifecycle.sandbox.steps import start
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.network import namespace
from emberbox_agent.store import disks
from emberbox_agent.vmm import api, ending, jail
from emberbox_agent.vmm.vm import Vm
from emberbox_api.network import RateLimits
from emberbox_node.wire import Size


async def boot(sandbox: SandboxWorker) -> None:
    desired, is_first = sandbox.desired, sandbox.record.stage is Stage.PREPARED
    record = await start.with_new_workload(sandbox, desired)
    size = desired.size_at_boot(sandbox.machine.size)
    sandbox.node.quotas.claim_disk(sandbox, size.disk_mib)
    sandbox.node.capacity.claim(sandbox, size)
    if is_first and not sandbox.disk.exists():
        await disks.create(sandbox.disk, size.disk_mib, sandbox.store.layout.scratch)
    disk_mib = await asyncio.to_thread(disks.grow, sandbox.disk, size.disk_mib)
    size = size.model_copy(update={"disk_mib": disk_mib})
    await asyncio.to_thread(ending.clear, sandbox.disk)
    sandbox.last_words.forget()
    vm = await _boot_vm(sandbox, size)
    sandbox.own_vm(vm)
    pending_setup = plan.pending_setup(Start.FIRST_BOOT if is_first else Start.BOOT, desired, record)
    await sandbox.commit(record.booted(vm.record, size, pending_setup))


def verified_files(sandbox: SandboxWorker) -> dict[str, Path]:
    """Those that a VMM needs for a boot."""
    deps, blobs, image = sandbox.deps, sandbox.store.blobs, sandbox.machine.image
    for program in (deps.runtime.firecracker, deps.runtime.jailer):
        blobs.verified_path(program)
    return {
        api.KERNEL: blobs.verified_path(deps.runtime.kernel),
        api.INITRAMFS: deps.initramfs,
        jail.IMAGE: blobs.readable_path(image.rootfs, image.table),
    }


async def _boot_vm(sandbox: SandboxWorker, size: Size) -> Vm:
    deps = sandbox.deps
    with metrics.stage("verify"):
        files = await asyncio.to_thread(verified_files, sandbox)
    egress = sandbox.limits.egress
    async with deps.launcher.starting(
        sandbox.id, deps.runtime, size, sandbox.drives, files, egress, sandbox.credentials
    ) as vm:
        with metrics.stage("load"):
            await vm.api.boot(size, deps.settings.guest_kernel_arguments, deps.settings.free_page_reporting)
        vm.rate_limits = RateLimits()
        await start.greet(sandbox, vm, is_new=True)
        await machine.write_resolver(vm.channel, namespace.TAP_ADDRESS)
    return vm
