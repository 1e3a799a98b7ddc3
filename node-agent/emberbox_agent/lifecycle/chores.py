"""What the agent itself does in a running guest for its spec: files, commands, hooks and the probe.

No message here repeats what a guest printed, since that may be secret and messages go into the status.
"""

import asyncio
import errno
import os
import posixpath
import re
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from emberbox_agent.errors import AgentError, StalledError
from emberbox_agent.guest import accounts, files, machine, protocol, tools
from emberbox_agent.guest.channel import GuestError, RefusedError, SilenceError
from emberbox_agent.guest.process import Process, Purpose
from emberbox_agent.guest.program import Program
from emberbox_agent.guest.protocol import SpawnFlag, Until
from emberbox_agent.guest.readers import Reader
from emberbox_agent.network.namespace import GUEST_ADDRESS
from emberbox_agent.store.manifest import Workload
from emberbox_agent.vmm.vm import Vm
from emberbox_api.status import Reason
from emberbox_api.streams import KEEP_MODE, TIMED_OUT
from emberbox_api.workload import File, HttpProbe, Probe

HOOK_LOG = "/run/emberbox/hook.log"
_STATUS_LINE = re.compile(rb"HTTP/\d\.\d (\d{3})")
_STATUS_LINE_LENGTH = 12
_WRITE_SECONDS = 60


class ProbePendingError(AgentError):
    def __init__(self, probe: Probe, why: str) -> None:
        super().__init__(Reason.PROBE_PENDING, f"The readiness probe has not passed: {why}.")
        self.retry_after = probe.period_seconds


class Chores:
    def __init__(self, vm: Vm, workload: Workload, patience: float) -> None:
        """`patience` is how long a guest may take beyond a chore's own limit."""
        self._vm = vm
        self._workload = workload
        self._patience = patience

    async def program(self, argv: Sequence[str], user: str | None = None) -> Program:
        """As the sandbox runs it: with its environment, and by default its user and directory."""
        return Program(
            argv,
            await accounts.look_up(self._vm.channel, self._workload.user if user is None else user),
            posixpath.join("/", self._workload.working_dir),
            self._workload.env,
            make_directory=True,
        )

    async def dialler(self, verb: str, port: int) -> Program:
        """It finds a server on the guest's loopback, its hostname or its address."""
        return await tools.program(self._vm.channel, verb, port, machine.HOSTNAME_ADDRESS, GUEST_ADDRESS)

    async def write_files(self, wanted: Sequence[File], values: Mapping[str, bytes]) -> None:
        """It also checks that the user exists."""
        owner = await accounts.look_up(self._vm.channel, self._workload.user)
        for file in wanted:
            content = values.get(file.path) if file.value_from else (file.content or "").encode()
            if content is None:
                continue
            if len(content) > files.SIZE_LIMIT:
                message = f"{file.path} would have {len(content)} bytes, and the limit is {files.SIZE_LIMIT}."
                raise StalledError(Reason.SETUP_FAILED, message)
            if cause := await self._write_file(file, content, (owner.uid, owner.gid)):
                raise StalledError(Reason.SETUP_FAILED, f"Cannot write {file.path}: {os.strerror(cause)}.")

    async def _write_file(self, file: File, content: bytes, owner: tuple[int, int]) -> int:
        """Return 0 or an errno. Init can only replace a file, so our tools edit one that exists."""
        channel = self._vm.channel
        try:
            if not await files.exists(channel, file.path):
                await files.write(
                    channel, file.path, content, int(file.mode or "644", 8), owner, durable=True
                )
                return 0
            mode = int(file.mode, 8) if file.mode else KEEP_MODE
            install = await tools.program(channel, "install", file.path, len(content), mode, *owner)
        except RefusedError as refusal:
            return refusal.errno & 0xFFFF
        async with self._started(install, _WRITE_SECONDS) as writer:
            await writer.write(0, content, then_close=True)
            exit_code = await exit_code_of(writer)
        return errno.ETIMEDOUT if exit_code == TIMED_OUT else exit_code

    async def start_commands(self) -> None:
        """Those that the guest already has are left alone, whether or not they have ended."""
        for number, launch in enumerate(self._workload.commands):
            program = await self.program(launch.argv, launch.user)
            program = replace(program, directory=posixpath.join("/", launch.working_dir))
            await Process(self._vm.channel, Purpose.COMMAND.id(number)).start(program, SpawnFlag.MERGED)

    @property
    def last_command(self) -> Process | None:
        count = len(self._workload.commands)
        return Process(self._vm.channel, Purpose.COMMAND.id(count - 1)) if count else None

    async def exit_code(self) -> int | None:
        """Wait for the last command. None if the VM ends first."""
        with suppress(GuestError):
            if command := self.last_command:
                return await exit_code_of(command)
        return None

    async def start_setup_step(self, number: int, script: str) -> Process:
        """If an earlier agent began it, that run goes on."""
        step = Process(self._vm.channel, Purpose.CHORE.id(number))
        await step.start(await self.program(["sh", "-c", script]), SpawnFlag.MERGED)
        return step

    async def run_hook(self, name: str, argv: Sequence[str], limit: int) -> None:
        try:
            async with self._started(await self.program(argv), limit) as hook:
                if why := await _why_failed(hook, limit):
                    with suppress(RefusedError):
                        await files.write(
                            self._vm.channel, HOOK_LOG, (await hook.read(Until.NOW)).data[0], 0o600
                        )
                    why += f". Its output is in {HOOK_LOG}, which can be read while the sandbox is Running"
        except GuestError as error:
            why = str(error)
        if why:
            raise AgentError(
                Reason.HOOK_FAILED, f"hooks.{name} failed: {why}. Mend it, or change spec.hooks."
            )

    async def probe(self, probe: Probe) -> None:
        try:
            why = await self._why_not_ready(probe)
        except GuestError as error:
            why = str(error)
        if why:
            raise ProbePendingError(probe, why)

    async def _why_not_ready(self, probe: Probe) -> str | None:
        limit = probe.timeout_seconds
        if probe.exec:
            async with self._started(await self.program(probe.exec.command), limit) as command:
                return await _why_failed(command, limit)
        if probe.http_get:
            connect = await self.dialler("connect", probe.http_get.port)
            async with self._started(connect, limit) as connection:
                return await _why_no_page(connection, probe.http_get)
        assert probe.tcp_socket
        port = probe.tcp_socket.port
        async with self._started(await self.dialler("knock", port), limit) as knock:
            return await _why_failed(knock, limit) and f"nothing accepts connections on port {port}"

    @asynccontextmanager
    async def _started(self, program: Program, limit: int) -> AsyncIterator[Process]:
        reader = Reader(owns=True, expected_back=False)
        try:
            async with (
                asyncio.timeout(limit + self._patience),
                self._vm.readers.reading(Purpose.CHORE.id(secrets.randbits(48)), reader) as process,
            ):
                await process.start(replace(program, timeout_seconds=limit), SpawnFlag.MERGED)
                yield process
        except TimeoutError as error:
            raise GuestError(f"it took more than {limit} s") from error


async def exit_code_of(process: Process) -> int:
    while True:
        with suppress(SilenceError):
            ended = (await process.read(Until.EXIT)).ended
            assert ended
            return ended.exit_code or 0


async def kept_output(process: Process) -> bytes:
    kept, offset = b"", 0
    for _ in range(protocol.KEPT_OUTPUT // protocol.CHUNK_LIMIT):
        output = await process.read(Until.NOW, (offset, 0))
        kept, offset = kept + output.data[0], output.offsets[0] + len(output.data[0])
    return kept


async def _why_failed(process: Process, limit: int) -> str | None:
    ended = (await process.read(Until.EXIT)).ended
    assert ended
    if ended.timed_out:
        return f"it took more than {limit} s"
    return f"it exited with {ended.exit_code}" if ended.exit_code else None


async def _why_no_page(connection: Process, page: HttpProbe) -> str | None:
    request = f"GET {page.path or '/'} HTTP/1.1\r\nHost: localhost:{page.port}\r\nConnection: close\r\n\r\n"
    await connection.write(0, request.encode())
    answer, ended = b"", None
    while len(answer) < _STATUS_LINE_LENGTH and not ended:
        output = await connection.read(Until.OUTPUT_OR_END, (len(answer), 0))
        answer, ended = answer + output.data[0], output.ended
    if not (status := _STATUS_LINE.match(answer)):
        return f"nothing answers HTTP on port {page.port}"
    return None if 200 <= int(status[1]) < 400 else f"the status was {int(status[1])}"
