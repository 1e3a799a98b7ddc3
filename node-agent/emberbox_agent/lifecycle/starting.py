"""Bringing a VM up, from a disk or from a checkpoint. Neither way touches the sandbox's record."""

import asyncio
from pathlib import Path

from emberbox_agent import metrics
from emberbox_agent.guest import machine
from emberbox_agent.lifecycle.services import Services
from emberbox_agent.lifecycle.workload import Rules
from emberbox_agent.network import namespace
from emberbox_agent.store import checkpoints, disks
from emberbox_agent.store.manifest import CheckpointRef, Machine, Manifest
from emberbox_agent.vmm import api, jail
from emberbox_agent.vmm.vm import Vm
from emberbox_api.network import RateLimits
from emberbox_node.wire import DesiredSandbox, sandbox_id


async def boot(services: Services, who: DesiredSandbox, what: Machine, disk: Path, rules: Rules) -> Vm:
    def verified_files() -> dict[str, Path]:
        for program in (services.runtime.firecracker, services.runtime.jailer):
            services.blobs.verified_path(program)
        return {
            api.KERNEL: services.blobs.verified_path(services.runtime.kernel),
            api.INITRAMFS: services.initramfs,
            jail.IMAGE: services.blobs.verified_path(what.image.rootfs),
        }

    with metrics.stage("verify"):
        files = await asyncio.to_thread(verified_files)
    async with services.launcher.starting(
        sandbox_id(who.uid), services.runtime, what.size, disk, files, rules.egress
    ) as vm:
        with metrics.stage("load"):
            await vm.api.boot(what.size)
        vm.rate_limits = RateLimits()
        await _introduce(services, vm, who, is_new=True)
        await vm.apply_limits(*rules)
        await machine.write_resolver(vm.channel, namespace.TAP_ADDRESS)
    return vm


async def restore(
    services: Services, who: DesiredSandbox, ref: CheckpointRef, disk: Path, rules: Rules
) -> Vm:
    def verify_and_lay_out() -> tuple[Manifest, dict[str, Path]]:
        manifest = (checkpoint := services.checkpoints.open(ref)).manifest
        services.host.require_match(manifest.compatibility, manifest.runtime)
        services.verify(checkpoint)
        files = {
            api.STATE: checkpoint.verified(checkpoints.STATE),
            api.MEMORY: checkpoint.verified(checkpoints.MEMORY),
            jail.IMAGE: services.blobs.path(manifest.machine.image.rootfs),
        }
        disks.replace_with_clone(disk, checkpoint.verified(checkpoints.DISK))
        return manifest, files

    with metrics.stage("verify"):
        manifest, files = await asyncio.to_thread(verify_and_lay_out)
    async with services.launcher.starting(
        sandbox_id(who.uid), manifest.runtime, manifest.machine.size, disk, files, rules.egress
    ) as vm:
        with metrics.stage("load"):
            await vm.api.restore()
        vm.rate_limits = None if manifest.throttled else RateLimits()
        is_copy, vm.index = manifest.sandbox_uid != who.uid, manifest.index
        await _introduce(services, vm, who, is_new=is_copy)
        await vm.apply_limits(*rules)
    if is_copy:
        vm.readers.take_over(expected_back=False)
    return vm


async def _introduce(services: Services, vm: Vm, who: DesiredSandbox, is_new: bool) -> None:
    with metrics.stage("guest"):
        await machine.renew(vm.channel, who.name, within=services.settings.timeouts.boot)
    if is_new or vm.index != who.index:
        with metrics.stage("name"):
            is_written = await machine.write_name(
                vm.channel, who.name, sandbox_id(who.uid), who.index, is_new
            )
        vm.index = who.index if is_written else None
