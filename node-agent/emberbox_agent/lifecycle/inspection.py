"""A throwaway VM on clones of a sandbox's drives, for reading one that is not running.

The node never mounts what a guest has written. A paused sandbox has some of that only in memory, so its copy
is restored, and its processes are stopped. Any other is booted, and starts no command. Neither has a network.
"""

import asyncio
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from emberbox_agent.errors import AgentError
from emberbox_agent.guest.protocol import Op
from emberbox_agent.lifecycle.sandbox.record import WITHOUT_MEMORY, Stage
from emberbox_agent.lifecycle.sandbox.steps import boot, restore
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.network.audit import Audit
from emberbox_agent.network.credentials import Credentials
from emberbox_agent.store import assembly, durable
from emberbox_agent.store.checkpoint import DISK
from emberbox_agent.store.manifest import CheckpointRef
from emberbox_agent.vmm.vm import Vm
from emberbox_agent.workload import drives
from emberbox_api.network import CLOSED
from emberbox_api.status import Reason
from emberbox_node.wire import Size

_FOR_A_BOOT = Size(cpu=1, memory_mib=128, disk_mib=0)
_TOOL_SECONDS = 60


@dataclass(eq=False)
class _Claim:
    claimed: Size | None = None
    waits_for_room: bool = False


@asynccontextmanager
async def inspected(sandbox: SandboxWorker) -> AsyncIterator[Vm]:
    """One at a time for each sandbox. After a crash, the next agent removes the jail and the clones."""
    node, claim = sandbox.node, _Claim()
    staged = sandbox.store.layout.scratch / f"inspection-{secrets.token_hex(8)}"
    async with sandbox.inspecting, AsyncExitStack() as held:
        # Not between steps, since the sandbox itself must not wait for the operator's answer.
        size, is_capped = _size_for(_to_restore(sandbox)), bool(sandbox.desired.is_capped)
        await held.enter_async_context(sandbox.inspection_requests.admitted(size, is_capped))
        node.inspections.add(claim)
        held.callback(node.room_changed)
        held.callback(node.inspections.remove, claim)
        held.push_async_callback(asyncio.to_thread, durable.discard, staged)
        async with sandbox.between_steps():
            vm = await _start(sandbox, size, claim, staged)
            held.push_async_callback(sandbox.deps.launcher.destroy, vm)
            to_mount = sandbox.record.volumes if sandbox.record.stage in WITHOUT_MEMORY else []
        for volume in to_mount:
            await drives.mount(vm, sandbox.runner_in(vm), volume)
        yield vm


async def require_no_volume_given_back(sandbox: SandboxWorker, vm: Vm, path: str) -> None:
    """Of such a volume it has only the empty mount point, so a download would silently lack the content."""
    attached = {each.path for each in sandbox.record.volumes}
    if not (absent := [each for each in sandbox.desired.volumes or () if each.path not in attached]):
        return
    paths = [path, *(each.path for each in absent)]
    answer = await sandbox.runner_in(vm).tool_output(_TOOL_SECONDS, "resolve", *paths)
    wanted, *mount_points = (PurePosixPath(os.fsdecode(each)) for each in answer.split(b"\0"))
    for volume, mount_point in zip(absent, mount_points, strict=False):
        if wanted.is_relative_to(mount_point) or mount_point.is_relative_to(wanted):
            raise AgentError(
                Reason.VOLUME_NOT_READY,
                f"{volume.path} is the volume {volume.name}, which the sandbox has given back. Read it in a"
                " sandbox that runs",
            )


def _to_restore(sandbox: SandboxWorker) -> CheckpointRef | None:
    record = sandbox.record
    ref = record.checkpoint if record.stage in (Stage.PAUSED, Stage.COPIED) else None
    if sandbox.deleted.is_set() or not (ref or (record.stage in WITHOUT_MEMORY and sandbox.disk.exists())):
        raise AgentError(Reason.SOURCE_NOT_READY, "it is starting, or has never run")
    return ref


def _size_for(ref: CheckpointRef | None) -> Size:
    return ref.size if ref else _FOR_A_BOOT


async def _start(sandbox: SandboxWorker, size: Size, claim: _Claim, staged: Path) -> Vm:
    ref, deps = _to_restore(sandbox), sandbox.deps
    if _size_for(ref) != size:
        raise AgentError(Reason.SOURCE_NOT_READY, "it has just changed. Try again")
    try:
        sandbox.node.capacity.claim(claim, size)
    except AgentError as error:
        raise AgentError(error.reason, "its node has no room for a VM to read it in") from error
    if ref:
        checkpoint, files = await asyncio.to_thread(restore.verified_files, sandbox, ref)
        manifest, directory = checkpoint.manifest, checkpoint.directory
        runtime, stored = manifest.runtime, {name: directory / name for name in (DISK, *manifest.volumes)}
    else:
        files = await asyncio.to_thread(boot.verified_files, sandbox)
        runtime, stored = deps.runtime, sandbox.drives
    assert runtime
    await asyncio.to_thread(assembly.stage_drives, staged, stored)
    clones = {name: staged / name for name in stored}
    no_credentials = Credentials(sandbox.namespace, Audit(str(sandbox), logs_requests=False))
    async with deps.launcher.starting(sandbox.id, runtime, size, clones, files, CLOSED, no_credentials) as vm:
        await (vm.api.restore() if ref else vm.api.boot(size, deps.settings.guest_kernel_arguments))
        await vm.channel.call(Op.HELLO, timeout=deps.settings.timeouts.boot)
        if ref:
            await sandbox.runner_in(vm).tool_output(_TOOL_SECONDS, "stop-others")
    return vm
