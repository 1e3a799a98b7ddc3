"""The service `process.Process`: commands and terminals, known by their PIDs."""

import base64
import shlex
import signal
from contextlib import suppress
from http import HTTPStatus
from typing import Any, Literal

from pydantic import Base64Bytes, Field

from emberbox._stream import Connection
from emberbox_api.kube import Json
from emberbox_api.schema import Model
from emberbox_api.streams import DATA_LIMIT, ProcessInfo, Stream
from emberbox_gateway.e2b.connect import Call
from emberbox_gateway.e2b.visit import Visit
from emberbox_gateway.refusals import RefusalError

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


async def start(visit: Visit, call: Call) -> None:
    asked = await call.message(_Start)
    run = {
        "command": [asked.process.cmd, *asked.process.args],
        "fallback": _FALLBACKS.get(asked.process.cmd),
        "env": asked.process.envs,
        "workingDir": asked.process.cwd or None,
        "user": visit.user,
        "stdin": asked.stdin,
        "terminal": asked.pty and asked.pty.terminal(),
        "timeoutSeconds": call.timeout and min(call.timeout, _LONGEST_TIMEOUT),
    }
    async with await visit.process(run=run | {"expandHome": True, "tellPid": True}) as connection:
        await _follow(call, connection, connection.opened.pid if connection.opened else None)


async def connect(visit: Visit, call: Call) -> None:
    pid = (await call.message(_Selected)).process.pid
    found = _last([each for each in await visit.guest.processes() if each.pid == pid], pid)
    async with await visit.process(id=found.id) as connection:
        await _follow(call, connection, pid)


async def list_all(visit: Visit, _: Call) -> Json:
    running = [each for each in await visit.guest.processes() if each.exit_code is None]
    return {"processes": [{"pid": each.pid, "config": _config(each.command)} for each in running]}


async def update(visit: Visit, call: Call) -> None:
    asked = await call.message(_Update)
    await _nudge(visit, asked.process.pid, resize=asked.pty.terminal())


async def send_signal(visit: Visit, call: Call) -> None:
    asked = await call.message(_Signal)
    await _nudge(visit, asked.process.pid, signal=signal.Signals[asked.signal.removeprefix("SIGNAL_")])


async def close_stdin(visit: Visit, call: Call) -> None:
    await _nudge(visit, (await call.message(_Selected)).process.pid, closeStdin=True)


async def send_input(visit: Visit, call: Call) -> None:
    asked = await call.message(_Input)
    await _write(visit, asked.process.pid, asked.input)


async def stream_input(visit: Visit, call: Call) -> Json:
    pid = 0
    async for event in call.messages(_InputEvent):
        pid = event.start.process.pid if event.start else pid
        if event.data:
            await _write(visit, pid, event.data.input)
    return {}


async def _follow(call: Call, connection: Connection, pid: int | None) -> None:
    is_terminal = connection.opened and connection.opened.terminal
    await call.send({"event": {"start": {"pid": pid}}})
    while output := await call.meanwhile(_KEEPALIVE, connection.read()):
        name = "pty" if is_terminal else "stdout" if output[0] is Stream.STDOUT else "stderr"
        await call.send({"event": {"data": {name: base64.b64encode(output[1]).decode()}}})
    assert connection.ended
    if connection.ended.timed_out:
        raise RefusalError(HTTPStatus.GATEWAY_TIMEOUT, "The command ran out of time, and was killed.")
    status = f"exit status {(code := connection.ended.exit_code)}"
    end = {"exitCode": code, "exited": True, "status": status} | ({"error": status} if code else {})
    await call.send({"event": {"end": end}})


async def _write(visit: Visit, pid: int, given: _Bytes) -> None:
    data = given.stdin + given.pty
    for at in range(0, len(data) or 1, DATA_LIMIT):
        await _nudge(visit, pid, input=data[at : at + DATA_LIMIT])


async def _nudge(visit: Visit, pid: int, **fields: Any) -> None:
    async with await visit.process(nudge={"pid": pid, **fields}) as connection:
        _last(connection.processes, pid)


def _last(found: list[ProcessInfo], pid: int) -> ProcessInfo:
    if not found:
        raise RefusalError(HTTPStatus.NOT_FOUND, f"No command has the PID {pid}.")
    return found[-1]


def _config(command: str) -> Json:
    """The guest keeps only the beginning of a command line, which may end inside quotes."""
    for closing in ("", "'", '"'):
        with suppress(ValueError):
            program, *arguments = shlex.split(command + closing)
            return {"cmd": program, "args": arguments}
    return {"cmd": command}
