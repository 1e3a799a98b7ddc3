"""Running programs in a guest as its sandbox does: with its user, directory and environment."""

import asyncio
import posixpath
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from emberbox_agent.errors import AgentError
from emberbox_agent.guest import accounts, machine, protocol, tools
from emberbox_agent.guest.channel import GuestError, GuestTimeoutError
from emberbox_agent.guest.process import Output, Process, Purpose
from emberbox_agent.guest.program import Program
from emberbox_agent.guest.protocol import SpawnFlag, Until
from emberbox_agent.guest.readers import Reader
from emberbox_agent.network.namespace import GUEST_ADDRESS
from emberbox_agent.store.manifest import Workload
from emberbox_agent.vmm.vm import Vm
from emberbox_api.status import Reason

_FLUSH_SECONDS = 120


class Runner:
    def __init__(self, vm: Vm, workload: Workload, grace_seconds: float) -> None:
        """`grace_seconds` is how long the guest may take beyond a program's own time limit."""
        self.channel = vm.channel
        self.workload = workload
        self._readers = vm.readers
        self._grace_seconds = grace_seconds

    async def program(self, argv: Sequence[str], user: str | None = None) -> Program:
        return Program(
            argv,
            await accounts.look_up(self.channel, self.workload.user if user is None else user),
            posixpath.join("/", self.workload.working_dir),
            self.workload.env,
            make_directory=True,
        )

    async def dialler(self, verb: str, port: int) -> Program:
        """A program that finds a server on the guest's loopback, its hostname or its address."""
        return await tools.program(self.channel, verb, port, machine.HOSTNAME_ADDRESS, GUEST_ADDRESS)

    @asynccontextmanager
    async def running(
        self, program: Program, timeout: int, flags: SpawnFlag = SpawnFlag.MERGED
    ) -> AsyncIterator[Process]:
        """Start a program of the agent's own, which ends with the block."""
        reader = Reader(owns=True, expected_back=False)
        try:
            async with (
                asyncio.timeout(timeout + self._grace_seconds),
                self._readers.reading(Purpose.AGENT.id(secrets.randbits(48)), reader) as process,
            ):
                await process.start(replace(program, timeout_seconds=timeout), flags)
                yield process
        except TimeoutError as error:
            raise GuestError(f"it took more than {timeout} s") from error

    async def flush_disk(self) -> None:
        async with self.running(await tools.program(self.channel, "sync"), _FLUSH_SECONDS) as flushing:
            if why := await why_failed(flushing, _FLUSH_SECONDS):
                raise AgentError(Reason.CAPTURE_FAILED, f"The guest could not flush its disk: {why}.")

    async def tool_output(self, timeout: int, *arguments: object) -> bytes:
        async with self.running(await tools.program(self.channel, *arguments), timeout) as tool:
            why, output = await why_failed(tool, timeout), await kept_output(tool)
        if why:
            raise GuestError(repr(output[:200].decode(errors="replace").strip()) if output else why)
        return output

    @property
    def last_command(self) -> Process | None:
        """A copy has its ancestors' commands too. The last is the one that its logs and status are about."""
        count = len(self.workload.commands)
        return Process(self.channel, Purpose.COMMAND.id(count - 1)) if count else None

    async def command_exit_code(self) -> int | None:
        """Wait for the last command. Return None if the VM ends first, or a shutdown ends the command."""
        with suppress(GuestError):
            if command := self.last_command:
                last = await _end_of(command)
                return None if last.was_shut_down else _exit_code_in(last)
        return None


async def exit_code_of(process: Process) -> int:
    return _exit_code_in(await _end_of(process))


async def _end_of(process: Process) -> Output:
    while True:
        with suppress(GuestTimeoutError):
            return await process.read(Until.EXIT)


def _exit_code_in(last: Output) -> int:
    assert last.ended
    return last.ended.exit_code or 0


async def why_failed(process: Process, timeout: int) -> str | None:
    ended = (await process.read(Until.EXIT)).ended
    assert ended
    if ended.timed_out:
        return f"it took more than {timeout} s"
    return f"it exited with {ended.exit_code}" if ended.exit_code else None


async def kept_output(process: Process) -> bytes:
    kept, offset = b"", 0
    for _ in range(protocol.KEPT_OUTPUT // protocol.CHUNK_LIMIT):
        output = await process.read(Until.NOW, (offset, 0))
        kept, offset = kept + output.data[0], output.offsets[0] + len(output.data[0])
    return kept
