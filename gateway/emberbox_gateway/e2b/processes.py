"""The service `process.Process`: commands and terminals, known by their PIDs."""

import base64
import shlex
import signal
from contextlib import suppress
from http import HTTPStatus
from typing import Any, Literal

from pydantic import Base64Bytes, Field

from emberbox.streams.connection import Connection
from emberbox_api.kube import Json
from emberbox_api.schema import Model
from emberbox_api.streams import DATA_LIMIT, ProcessInfo, Stream
from emberbox_gateway.e2b.rpc import Call
from emberbox_gateway.e2b.session import GuestSession
from emberbox_gateway.errors import HttpError

_FALLBACKS = {"/bin/bash": "/bin/sh"}
_LONGEST_TIMEOUT = 30 * 86400
_KEEPALIVE: Json = {"event": {"keepalive": {}}}


class _Size(Model):
    cols: int = 0
    rows: int = 0


class _Pty(Model):
    size: _Size = Field(default_factory=_Size)

    def terminal(self) -> Json:
        return {"rows": self.size.rows, "columns": self.size.cols}


class _Config(Model):
    cmd: str
    args: list[str] = Field(default_factory=list)
    envs: dict[str, str] = Field(default_factory=dict)
    cwd: str = ""


class _Start(Model):
    process: _Config
    pty: _Pty | None = None
    stdin: bool = True


class _Selector(Model):
    pid: int


class _Selected(Model):
    process: _Selector


class _Update(_Selected):
    pty: _Pty


class _Signal(_Selected):
    signal: Literal["SIGNAL_SIGKILL", "SIGNAL_SIGTERM"]


class _Bytes(Model):
    stdin: Base64Bytes = b""
    pty: Base64Bytes = b""


class _Data(Model):
    input: _Bytes


class _Input(_Selected, _Data):
    pass


class _InputEvent(Model):
    start: _Selected | None = None
    data: _Data | None = None


async def start(session: GuestSession, call: Call) -> None:
    message = await call.message(_Start)
    run = {
        "command": [message.process.cmd, *message.process.args],
        "fallback": _FALLBACKS.get(message.process.cmd),
        "env": message.process.envs,
        "workingDir": message.process.cwd or None,
        "user": session.user,
        "stdin": message.stdin,
        "terminal": message.pty and message.pty.terminal(),
        "timeoutSeconds": call.timeout and min(call.timeout, _LONGEST_TIMEOUT),
    }
    async with await session.process(run=run | {"expandHome": True, "tellPid": True}) as connection:
        await _follow(call, connection, connection.opened.pid if connection.opened else None)


async def connect(session: GuestSession, call: Call) -> None:
    pid = (await call.message(_Selected)).process.pid
    found = _last([each for each in await session.guest.processes() if each.pid == pid], pid)
    async with await session.process(id=found.id) as connection:
        await _follow(call, connection, pid)


async def list_all(session: GuestSession, _: Call) -> Json:
    running = [each for each in await session.guest.processes() if each.exit_code is None]
    return {"processes": [{"pid": each.pid, "config": _config(each)} for each in running]}


async def update(session: GuestSession, call: Call) -> None:
    message = await call.message(_Update)
    await _control(session, message.process.pid, resize=message.pty.terminal())


async def send_signal(session: GuestSession, call: Call) -> None:
    message = await call.message(_Signal)
    await _control(
        session, message.process.pid, signal=signal.Signals[message.signal.removeprefix("SIGNAL_")]
    )


async def close_stdin(session: GuestSession, call: Call) -> None:
    await _control(session, (await call.message(_Selected)).process.pid, closeStdin=True)


async def send_input(session: GuestSession, call: Call) -> None:
    message = await call.message(_Input)
    await _write(session, message.process.pid, message.input)


async def stream_input(session: GuestSession, call: Call) -> Json:
    pid = 0
    async for event in call.messages(_InputEvent):
        pid = event.start.process.pid if event.start else pid
        if event.data:
            await _write(session, pid, event.data.input)
    return {}


async def _follow(call: Call, connection: Connection, pid: int | None) -> None:
    is_terminal = connection.opened and connection.opened.terminal
    await call.send({"event": {"start": {"pid": pid}}})
    while output := await call.with_keepalive(_KEEPALIVE, connection.read()):
        name = "pty" if is_terminal else "stdout" if output.stream is Stream.STDOUT else "stderr"
        await call.send({"event": {"data": {name: base64.b64encode(output.data).decode()}}})
    assert connection.ended
    if connection.ended.timed_out:
        raise HttpError(HTTPStatus.GATEWAY_TIMEOUT, "The command ran out of time, and was killed.")
    status = f"exit status {(code := connection.ended.exit_code)}"
    end = {"exitCode": code, "exited": True, "status": status} | ({"error": status} if code else {})
    await call.send({"event": {"end": end}})


async def _write(session: GuestSession, pid: int, given: _Bytes) -> None:
    data = given.stdin + given.pty
    for at in range(0, len(data) or 1, DATA_LIMIT):
        await _control(session, pid, input=data[at : at + DATA_LIMIT])


async def _control(session: GuestSession, pid: int, **fields: Any) -> None:
    async with await session.process(control={"pid": pid, **fields}) as connection:
        _last(connection.processes, pid)


def _last(found: list[ProcessInfo], pid: int) -> ProcessInfo:
    if not found:
        raise HttpError(HTTPStatus.NOT_FOUND, f"No command has the PID {pid}.")
    return found[-1]


def _config(process: ProcessInfo) -> Json:
    if (how := process.invocation) and how.command:
        directory = {"cwd": how.working_dir} if how.working_dir else {}
        return {"cmd": how.command[0], "args": how.command[1:], "envs": how.env} | directory
    # The label has only the beginning of a command line, which may end inside quotes.
    command = process.command
    for closing in ("", "'", '"'):
        with suppress(ValueError):
            program, *arguments = shlex.split(command + closing)
            return {"cmd": program, "args": arguments}
    return {"cmd": command}
