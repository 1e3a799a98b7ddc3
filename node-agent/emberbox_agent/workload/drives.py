"""Mounting volumes in a guest, and giving the node back the blocks that a guest has freed.

Firecracker's drives have no discard, and the node parses no guest's filesystem. So the guest lists its free
blocks, and keeps its filesystem frozen while they are made holes. One that lies damages only its own drive.
"""

import asyncio
import os
import struct
import time
from pathlib import Path

from emberbox_agent.guest import tools
from emberbox_agent.guest.channel import GuestError
from emberbox_agent.guest.process import Process
from emberbox_agent.guest.protocol import CHUNK_LIMIT, Until
from emberbox_agent.store import durable, extents, usage
from emberbox_agent.store.checkpoint import DISK
from emberbox_agent.store.manifest import VOLUMES, Mount
from emberbox_agent.vmm.vm import Vm
from emberbox_agent.workload.runner import Runner, why_failed
from emberbox_api.sizes import MIB

WORTH_FREEING = 16 * MIB
_DEVICES = {name: f"/dev/vd{letter}" for name, letter in zip((DISK, *VOLUMES), "bcdef", strict=True)}
_RANGE = struct.Struct("<QQ")
_MOUNT_SECONDS = 300
_ANSWER_SECONDS = 60
_SAFE_SECONDS = 20
"""The guest thaws its filesystem by itself after 30 s."""
_NEVER_SECONDS = 86400
"""A kill would leave the filesystem frozen."""


async def mount(vm: Vm, runner: Runner, volume: Mount) -> None:
    """Safe to repeat."""
    await vm.api.fill_drive(volume.file)
    arguments = _DEVICES[volume.file], volume.size_mib * MIB, volume.path, int(bool(volume.read_only))
    try:
        await runner.tool_output(_MOUNT_SECONDS, "mount", *arguments)
    except GuestError as error:
        error.args = (f"the volume {volume.name} cannot be mounted: {error}",)
        raise


async def free_unused(vm: Vm, runner: Runner, name: str, path: Path, overhead: int) -> int:
    """`overhead` is what the file had beyond the guest's data the last time. Return what it has now."""
    if (threshold := usage.allocated(path) - overhead - WORTH_FREEING) <= 0:
        return overhead
    program = await tools.program(vm.channel, "free-ranges", _DEVICES[name], threshold)
    safe_until = time.monotonic() + _SAFE_SECONDS
    async with runner.running(program, _NEVER_SECONDS) as process:
        async with asyncio.timeout(_ANSWER_SECONDS):
            if not (records := await _read_records(process)):
                return overhead
        try:
            await vm.freeze()
            # No time limit, since the guest must not run until the last hole has been made.
            if is_safe := time.monotonic() < safe_until:
                await asyncio.to_thread(_punch, path, records[:-1])
        finally:
            await vm.thaw()
            async with asyncio.timeout(_ANSWER_SECONDS):
                await process.write(0, b"", then_close=True)
                await why_failed(process, _NEVER_SECONDS)
    return usage.allocated(path) - records[-1][1] if is_safe else overhead


async def _read_records(process: Process) -> list[tuple[int, int]]:
    """There are none if the program has ended, since the filesystem is then not frozen."""
    data = b""
    while not data or len(data) % _RANGE.size or _RANGE.unpack(data[-_RANGE.size :])[0]:
        output = await process.read(Until.OUTPUT_OR_END, (len(data), 0))
        data += output.data[0]
        if output.ended or len(data) > CHUNK_LIMIT:
            return []
    return list(_RANGE.iter_unpack(data))


def _punch(path: Path, ranges: list[tuple[int, int]]) -> None:
    with durable.opened(path, os.O_RDWR) as fd:
        size = os.fstat(fd).st_size
        extents.punch(
            fd, [(start, start + length) for start, length in ranges if start < start + length <= size]
        )
