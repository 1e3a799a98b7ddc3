"""From the first message on a WebSocket to the guest process that it asks for."""

import errno
import posixpath
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

from aiohttp import WSMsgType, web
from pydantic import ValidationError

from emberbox_agent.errors import AgentError
from emberbox_agent.guest import accounts, files, process, tools
from emberbox_agent.guest.channel import GuestError, GuestTimeoutError, RefusedError
from emberbox_agent.guest.process import Process, Purpose
from emberbox_agent.guest.program import Program
from emberbox_agent.guest.protocol import PROCESS_LIMIT, SpawnFlag
from emberbox_agent.guest.readers import Reader
from emberbox_agent.lifecycle.inspection import inspected, require_no_volume_given_back
from emberbox_agent.lifecycle.node import Node
from emberbox_agent.lifecycle.sandbox.record import WITHOUT_MEMORY, Stage, Start
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.programs import ProgramError
from emberbox_agent.server.session import BadRequestError, Session, notify
from emberbox_agent.vmm.api import VmmError
from emberbox_agent.vmm.vm import Vm
from emberbox_api.schema import describe
from emberbox_api.streams import (
    AT_REST,
    DATA_LIMIT,
    FRAME,
    MESSAGE_LIMIT,
    Ended,
    FileOp,
    Invocation,
    Log,
    Notice,
    Opened,
    OpenRequest,
    ProcessControl,
    ProcessInfo,
    Run,
    Stream,
    Subresource,
    Transfer,
)

_OPENING_SECONDS = 60
_NO_COMMAND = "the sandbox has no command: give it spec.command or spec.runEntrypoint"
_REQUESTS = {
    Subresource.EXEC: {"run", "signal", "processes", "control"},
    Subresource.FILES: {"upload", "download", "file_op"},
    Subresource.PORT_FORWARD: {"port"},
    Subresource.LOG: {"log"},
}
_PURPOSES = {
    Subresource.EXEC: Purpose.EXEC,
    Subresource.FILES: Purpose.FILES,
    Subresource.PORT_FORWARD: Purpose.FORWARD,
}
_REFUSALS = {
    errno.ESRCH: "the sandbox has no such process: it has ended, or was given up when its client had gone",
    errno.EAGAIN: f"the guest can start no more processes; {PROCESS_LIMIT} commands at once are the limit",
}


async def serve(
    request: web.Request, subresource: Subresource, node: Node, uid: str
) -> web.WebSocketResponse:
    socket = web.WebSocketResponse(max_msg_size=MESSAGE_LIMIT, compress=False)
    await socket.prepare(request)
    sandbox = worker if isinstance(worker := node.find(uid), SandboxWorker) else None
    has_begun = False
    with suppress(ConnectionError, TimeoutError):
        try:
            opening = await _opening(socket, subresource)
            if opening.uid not in (None, uid) or not (sandbox or node.has_moved_away(uid)):
                raise BadRequestError("the sandbox was deleted")
            if not sandbox:
                raise GuestError("the sandbox has moved")
            if opening.rewinds not in (None, sandbox.record.rewinds):
                raise BadRequestError("the sandbox was rewound")
            if opening.log and opening.log.previous:
                await _serve_previous_log(socket, sandbox)
            elif AT_REST in request.query and not sandbox.vm:
                await _serve_at_rest(socket, sandbox, opening, subresource)
            else:
                with nullcontext() if subresource is Subresource.LOG else sandbox.idle_timer.in_use():
                    accepted, has_begun = _Request(socket, sandbox, opening, _ready_vm(sandbox)), True
                    await accepted.serve(subresource)
        except GuestError as error:
            if isinstance(error, GuestTimeoutError) and sandbox and sandbox.vm:
                sandbox.vm.may_be_hung = True
                sandbox.wake()
            # Input and signals are the only requests that would count twice.
            is_repeatable = not (has_begun and (opening.control or opening.signal))
            await notify(socket, _notice_of(error, sandbox, is_repeatable))
        except BadRequestError as error:
            await notify(socket, Notice(error=str(error)))
        except ValidationError as error:
            await notify(socket, Notice(error=f"bad request: {describe(error)}"))
    await socket.close()
    return socket


def _ready_vm(sandbox: SandboxWorker) -> Vm:
    is_busy = sandbox.record.pending_setup or sandbox.frozen_by_deadline or sandbox.is_between_hooks
    if sandbox.record.stage is not Stage.RUNNING or is_busy or not sandbox.vm:
        raise GuestError("the sandbox is not running")
    return sandbox.vm


async def _serve_at_rest(
    socket: web.WebSocketResponse, sandbox: SandboxWorker, opening: OpenRequest, subresource: Subresource
) -> None:
    """A download or a log. A paused guest has its command's output, and of any other the end was saved."""
    log = opening.log and opening.log.model_copy(update={"follow": False})
    opening = opening.model_copy(update={"log": log})
    try:
        if not (opening.download or log):
            raise BadRequestError("the sandbox is not running")
        if log and not (log.console or log.network or sandbox.workload.commands):
            raise BadRequestError(_NO_COMMAND)
        if log and (log.console or log.network or sandbox.record.stage in WITHOUT_MEMORY):
            saved = sandbox.last_words.saved(log.console)
            output = _lines(sandbox.credentials.audit.lines()) if log.network else saved
            return await _send_whole(socket, Opened(uid=sandbox.uid, is_at_rest=True), output, 0)
        async with inspected(sandbox) as vm:
            request = _Request(socket, sandbox, opening, vm)
            if opening.download:
                await require_no_volume_given_back(sandbox, vm, (await request.locate(opening.download))[0])
            await request.serve(subresource)
    except (AgentError, VmmError) as error:
        raise BadRequestError(f"the sandbox cannot be read: {error}") from error


async def _serve_previous_log(socket: web.WebSocketResponse, sandbox: SandboxWorker) -> None:
    if (output := sandbox.last_words.previous) is None:
        raise BadRequestError("its command has not been restarted since its node agent began to follow it")
    await _send_whole(socket, Opened(uid=sandbox.uid, is_at_rest=True), output, 0)


def _lines(lines: Iterable[str]) -> bytes:
    return "".join(f"{each}\n" for each in lines).encode()


async def _send_whole(socket: web.WebSocketResponse, opened: Opened, output: bytes, start: int) -> None:
    await notify(socket, Notice(opened=opened))
    for offset in range(start, len(output), DATA_LIMIT):
        await socket.send_bytes(FRAME.pack(Stream.STDOUT, offset) + output[offset : offset + DATA_LIMIT])
    await notify(socket, Notice(ended=Ended()))


def _notice_of(error: GuestError, sandbox: SandboxWorker | None, is_repeatable: bool) -> Notice:
    if not sandbox:
        return Notice(error=str(error), temporary=True, may_repeat=True)
    why = _REFUSALS.get(error.errno) if isinstance(error, RefusedError) else None
    pending_setup = sandbox.record.pending_setup if sandbox.vm else None
    is_paused = sandbox.record.stage is Stage.PAUSED
    is_moving = (is_paused and sandbox.desired.is_disposable) or pending_setup is Start.RESUME
    is_held = sandbox.is_between_hooks and not isinstance(error, GuestTimeoutError | RefusedError)
    return Notice(
        error=why or str(error),
        temporary=bool(is_paused or sandbox.frozen_by_deadline or pending_setup or is_held),
        may_repeat=(is_moving or is_held) and is_repeatable and not why,
    )


async def _opening(socket: web.WebSocketResponse, subresource: Subresource) -> OpenRequest:
    first = await socket.receive(_OPENING_SECONDS)
    if first.type is not WSMsgType.TEXT:
        raise BadRequestError("the first message must be the opening, as text")
    opening = OpenRequest.model_validate_json(first.data)
    asked = {name for names in _REQUESTS.values() for name in names if getattr(opening, name)}
    if len(asked) > 1 or not asked <= _REQUESTS[subresource]:
        raise BadRequestError(f"{subresource} takes one of: {', '.join(sorted(_REQUESTS[subresource]))}")
    return opening


def _expanded(path: str, account: accounts.Account, expand_home: bool) -> str:
    first, _, rest = path.partition("/")
    return posixpath.join(account.home, rest.lstrip("/")) if expand_home and first == "~" else path


class _Request:
    def __init__(
        self, socket: web.WebSocketResponse, sandbox: SandboxWorker, opening: OpenRequest, vm: Vm
    ) -> None:
        self._socket = socket
        self._opening = opening
        self._vm = vm
        self._workload = sandbox.workload
        self._runner = sandbox.runner_in(vm)
        self._audit = sandbox.credentials.audit
        self._opened = Opened(
            uid=sandbox.uid, rewinds=sandbox.record.rewinds, is_at_rest=vm is not sandbox.vm
        )

    async def serve(self, subresource: Subresource) -> None:
        opening = self._opening
        if subresource is Subresource.LOG:
            with self._vm.readers.reading_log():
                await self._show_log(opening.log or Log())
            return
        id = _PURPOSES[subresource].id(int(opening.id, 16))
        if opening.processes:
            await notify(self._socket, Notice(processes=await self._processes(in_full=True), ended=Ended()))
        elif opening.control:
            await notify(self._socket, Notice(processes=await self._control(opening.control), ended=Ended()))
        elif opening.signal:
            await Process(self._vm.channel, id).signal(opening.signal)
            await notify(self._socket, Notice(ended=Ended()))
        else:
            await self._join(id, Reader(owns=opening.owned or subresource is not Subresource.EXEC))

    async def _join(self, id: int, reader: Reader) -> None:
        program = await self._program()
        async with self._vm.readers.reading(id, reader) as joined:
            if program:
                await joined.start(program, SpawnFlag.HELD, reader.owns)
                about: dict[str, Any] = {"terminal": bool(program.terminal)}
                if (run := self._opening.run) and run.tell_pid:
                    how = Invocation(command=list(program.argv), env=run.env, working_dir=run.working_dir)
                    await self._vm.invocations.add(id, how)
                    about["pid"] = (await self._listed(id)).pid
            else:
                await joined.set_backpressure(True)
                listed = await self._listed(id)
                about = {"terminal": listed.terminal, "input_offset": listed.input_offset}
            session = Session(self._socket, joined, self._opening.offsets, reader)
            await session.run(self._opened.model_copy(update=about))

    async def _listed(self, id: int) -> process.ProcessEntry:
        for each in await process.list_all(self._vm.channel):
            if each.id == id:
                return each
        raise GuestError(_REFUSALS[errno.ESRCH])

    async def _control(self, control: ProcessControl) -> list[ProcessInfo]:
        found = [
            each for each in await self._processes() if each.pid == control.pid and each.exit_code is None
        ]
        for each in found:
            target = Process(self._vm.channel, Purpose.EXEC.id(int(each.id, 16)))
            if control.input or control.close_stdin:
                async with self._vm.readers.write_lock(target.id):
                    offset = (await self._listed(target.id)).input_offset
                    await target.write(offset, control.input, control.close_stdin)
            if control.resize:
                await target.resize(control.resize)
            if control.signal:
                await target.signal(control.signal)
        return found

    async def _program(self) -> Program | None:
        """None if the client only attaches."""
        opening, channel = self._opening, self._vm.channel
        if opening.run:
            return await self._command(opening.run)
        if opening.upload:
            path, owner = await self.locate(opening.upload)
            return await tools.program(channel, "unpack", path, owner.uid, owner.gid)
        if opening.download:
            return await tools.program(channel, "pack", (await self.locate(opening.download))[0])
        if opening.file_op:
            return await self._file_op(opening.file_op)
        if opening.port:
            return await self._runner.dialler("connect", opening.port)
        return None

    async def _command(self, run: Run) -> Program:
        usual = await self._runner.program(await self._argv(run), run.user)
        is_missing = run.fallback and not await files.exists(self._vm.channel, run.command[0])
        directory = _expanded(run.working_dir or "", usual.account, run.expand_home)
        return replace(
            usual,
            argv=[run.fallback, *run.command[1:]] if run.fallback and is_missing else usual.argv,
            directory=posixpath.join(usual.directory, directory),
            make_directory=not run.working_dir,
            env={**usual.env, **run.env},
            stdin=run.stdin,
            terminal=run.terminal,
            timeout_seconds=run.timeout_seconds,
        )

    async def _argv(self, run: Run) -> Sequence[str]:
        if isinstance(run.built_in, int):
            return (await self._runner.dialler("connect", run.built_in)).argv
        return (await tools.program(self._vm.channel, run.built_in)).argv if run.built_in else run.command

    async def _file_op(self, op: FileOp) -> Program:
        other = op.watcher or " ".join(map(str, op.attributes or ()))
        if op.metadata:
            other = "\n".join(map("=".join, op.metadata.items()))
        if op.destination:
            other = (await self.locate(op.model_copy(update={"path": op.destination})))[0].rstrip("/") or "/"
        path, owner = await self.locate(op)
        path = path.rstrip("/") or path
        return await tools.program(self._vm.channel, op.verb, path, other, op.depth, owner.uid, owner.gid)

    async def locate(self, transfer: Transfer) -> tuple[str, accounts.Account]:
        account = await accounts.look_up(self._vm.channel, transfer.user or self._workload.user)
        start = account.home if transfer.user else self._workload.working_dir
        path = posixpath.join("/", start, _expanded(transfer.path, account, transfer.expand_home))
        self._opened = self._opened.model_copy(update={"path": path})
        return path, account

    async def _processes(self, in_full: bool = False) -> list[ProcessInfo]:
        invocations = await self._vm.invocations.read() if in_full else {}
        return [
            ProcessInfo(
                id=f"{number:012x}",
                pid=each.pid,
                command=each.command,
                terminal=each.terminal,
                exit_code=each.ended.exit_code if each.ended else None,
                invocation=invocations.get(each.id),
            )
            for each in await process.list_all(self._vm.channel)
            if (number := Purpose.EXEC.number_of(each.id)) is not None
        ]

    async def _show_log(self, log: Log) -> None:
        if log.console or log.network:
            await self._show_record(log)
        elif command := self._runner.last_command:
            await Session(self._socket, command, self._opening.offsets, None).run(self._opened, log.follow)
        else:
            raise BadRequestError(_NO_COMMAND)

    async def _show_record(self, log: Log) -> None:
        """One that the node keeps."""
        what = "the console" if log.console else "the network's log"
        if log.console and log.network:
            raise BadRequestError("ask for the console or for the network's log, and not both")
        if log.follow:
            raise BadRequestError(f"{what} cannot be followed")
        try:
            if log.console:
                output = self._vm.console()
            else:
                refusals = await self._vm.uplink.refusals() if self._vm.uplink else []
                # Each line begins with its time.
                lines = sorted([*map(str, refusals), *self._audit.lines()], key=lambda line: line.split()[0])
                output = _lines(lines)
        except (OSError, ProgramError) as error:
            raise GuestError(f"{what} cannot be read: {error}") from error
        await _send_whole(self._socket, self._opened, output, self._opening.offsets[0])
