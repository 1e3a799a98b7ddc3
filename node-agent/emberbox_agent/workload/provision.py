"""Writing a spec's files into a guest, and starting its commands."""

import errno
import os
import posixpath
import signal
from collections.abc import Mapping, Sequence
from dataclasses import replace

from emberbox_agent.errors import StalledError
from emberbox_agent.guest import accounts, files, tools
from emberbox_agent.guest.channel import RefusedError
from emberbox_agent.guest.process import Process, Purpose, list_all
from emberbox_agent.guest.protocol import SpawnFlag
from emberbox_agent.workload.runner import Runner, exit_code_of
from emberbox_api.status import Reason
from emberbox_api.streams import KEEP_MODE, TIMED_OUT
from emberbox_api.workload import File

_WRITE_SECONDS = 60


async def write_files(runner: Runner, wanted: Sequence[File], values: Mapping[str, bytes]) -> None:
    """Even with no files, this checks that the sandbox's user exists."""
    owner = await accounts.look_up(runner.channel, runner.workload.user)
    for file in wanted:
        content = values.get(file.path) if file.value_from else (file.content or "").encode()
        if content is None:
            continue
        await _write(runner, file, content, (owner.uid, owner.gid))


async def write_as_root(runner: Runner, path: str, content: bytes) -> None:
    await _write(runner, File(path=path), content, (0, 0))


async def start_commands(runner: Runner) -> None:
    """Those that the guest already has are left alone, whether or not they have ended."""
    for number, launch in enumerate(runner.workload.commands):
        program = await runner.program(launch.argv, launch.user)
        program = replace(program, directory=posixpath.join("/", launch.working_dir))
        flags = SpawnFlag.MERGED | SpawnFlag.MAY_BE_INIT
        await Process(runner.channel, Purpose.COMMAND.id(number)).start(program, flags)


async def restart_last_command(runner: Runner) -> None:
    """If an agent has crashed just after doing this, that run goes on."""
    command = runner.last_command
    assert command
    if any(each.id == command.id and each.ended for each in await list_all(runner.channel)):
        # What it has left behind could hold its ports and its locks.
        await command.signal(signal.SIGKILL)
        await command.release()
    await start_commands(runner)


async def start_script(runner: Runner, number: int, script: str) -> Process:
    """Start a template's setup script. If an earlier agent started it, that run goes on."""
    process = Process(runner.channel, Purpose.AGENT.id(number))
    await process.start(await runner.program(["sh", "-c", script]), SpawnFlag.MERGED)
    return process


async def _write(runner: Runner, file: File, content: bytes, owner: tuple[int, int]) -> None:
    if len(content) > files.SIZE_LIMIT:
        message = f"{file.path} would have {len(content)} bytes, and the limit is {files.SIZE_LIMIT}."
        raise StalledError(Reason.SETUP_FAILED, message)
    if cause := await _write_file(runner, file, content, owner):
        raise StalledError(Reason.SETUP_FAILED, f"Cannot write {file.path}: {os.strerror(cause)}.")


async def _write_file(runner: Runner, file: File, content: bytes, owner: tuple[int, int]) -> int:
    """Return 0 or an errno. Init can only replace a file, so our tools edit one that exists."""
    channel = runner.channel
    try:
        if not await files.exists(channel, file.path):
            await files.write(channel, file.path, content, int(file.mode or "644", 8), owner, durable=True)
            return 0
        mode = int(file.mode, 8) if file.mode else KEEP_MODE
        install = await tools.program(channel, "install", file.path, len(content), mode, *owner)
    except RefusedError as refusal:
        return refusal.errno & 0xFFFF
    async with runner.running(install, _WRITE_SECONDS) as writer:
        await writer.write(0, content, then_close=True)
        exit_code = await exit_code_of(writer)
    return errno.ETIMEDOUT if exit_code == TIMED_OUT else exit_code
