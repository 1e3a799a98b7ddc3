"""An SSH server on the client's own machine. Each channel becomes a command in the sandbox.

Only the process that has started it can reach it, so it asks for no login. The API server does that.
"""

import asyncio
import socket
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import asyncssh

from emberbox.errors import EmberboxError
from emberbox.output import printable
from emberbox.sandbox import AsyncSandbox
from emberbox.streams.connection import Connection, Warn
from emberbox_api.streams import Stream, Subresource, TerminalSize

_IN_A_SHELL = (
    'cd 2>/dev/null; export SHELL="$(command -v bash || command -v sh)" USER="$(id -un 2>/dev/null)";'
    ' export LOGNAME="$USER"; exec "$SHELL" "$@"'
)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_FAILED = 255

_Start = Callable[..., Awaitable[Connection]]


async def serve(sandbox: AsyncSandbox, link: socket.socket, own_user: str, warn: Warn) -> None:
    """Return when the client leaves. The login `own_user` stands for the sandbox's user."""
    channels: set[asyncio.Task[None]] = set()
    connection = await asyncssh.run_server(
        link,
        server_factory=lambda: _Server(sandbox, own_user, channels, warn),
        server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
        encoding=None,
        line_editor=False,
        agent_forwarding=False,
        gss_host=None,
    )
    await connection.wait_closed()
    await asyncio.gather(*channels, return_exceptions=True)


class _Server(asyncssh.SSHServer):
    def __init__(
        self, sandbox: AsyncSandbox, own_user: str, tasks: set[asyncio.Task[None]], warn: Warn
    ) -> None:
        self._sandbox, self._own_user, self._tasks, self._warn = sandbox, own_user, tasks, warn
        self._user: str | None = None

    def begin_auth(self, username: str) -> bool:
        self._user = None if username == self._own_user else username
        return False

    def session_requested(self) -> "_Session":
        return _Session(self._start, self._tasks, self._warn)

    def connection_requested(
        self, dest_host: str, dest_port: int, orig_host: str, orig_port: int
    ) -> "_Forward":
        if dest_host not in _LOOPBACK:
            why = "only the sandbox's own ports can be forwarded: give localhost"
            self._warn(why)
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED, why)
        forward = _Forward(self._start, self._tasks, self._warn)
        forward.port = dest_port
        return forward

    async def _start(self, **run: Any) -> Connection:
        run |= {"stdin": True, "user": self._user}
        return await self._sandbox._connect(Subresource.EXEC, run=run, owned=True)


class _Channel(ABC):
    """Copies bytes between an SSH channel and a command, no faster than the reader on either side."""

    def __init__(self, start: _Start, tasks: set[asyncio.Task[None]], warn: Warn) -> None:
        self._start, self._tasks, self._warn = start, tasks, warn
        self._input: asyncio.Queue[bytes | TerminalSize] = asyncio.Queue()
        self._may_write = asyncio.Event()
        self._may_write.set()
        self._task: asyncio.Task[None] | None = None
        self._ssh: Any = None

    def connection_made(self, chan: Any) -> None:
        self._ssh = chan

    def session_started(self) -> None:
        self._tasks.add(task := asyncio.create_task(self._run()))
        task.add_done_callback(self._tasks.discard)
        self._task = task

    def connection_lost(self, exc: Exception | None) -> None:
        if self._task:
            self._task.cancel()

    def data_received(self, data: bytes, datatype: int | None) -> None:
        self._ssh.pause_reading()
        self._input.put_nowait(data)

    def eof_received(self) -> bool:
        self._input.put_nowait(b"")
        return True

    def pause_writing(self) -> None:
        self._may_write.clear()

    def resume_writing(self) -> None:
        self._may_write.set()

    @abstractmethod
    def _request(self) -> dict[str, Any]: ...

    def _report(self, error: bytes) -> None:
        self._warn(printable(error[:500].decode(errors="replace").strip()))

    def _end(self, exit_code: int) -> None:
        self._ssh.close()

    async def _run(self) -> None:
        exit_code = _FAILED
        try:
            async with await self._start(**self._request()) as command:
                sending = asyncio.create_task(self._send(command))
                try:
                    while output := await command.read():
                        (self._ssh.write if output.stream is Stream.STDOUT else self._report)(output.data)
                        await self._may_write.wait()
                finally:
                    sending.cancel()
                exit_code = (command.ended and command.ended.exit_code) or 0
        except EmberboxError as error:
            self._warn(f"error: {error}")
        self._end(exit_code)

    async def _send(self, command: Connection) -> None:
        # `_run` reports any failure.
        with suppress(EmberboxError):
            while True:
                if isinstance(item := await self._input.get(), TerminalSize):
                    command.resize(item)
                else:
                    await (command.write(item) if item else command.close_stdin())
                if self._input.empty():
                    self._ssh.resume_reading()


class _Forward(_Channel, asyncssh.SSHTCPSession[bytes]):
    port: int

    def _request(self) -> dict[str, Any]:
        return {"command": ["forward"], "builtIn": self.port}


class _Session(_Channel, asyncssh.SSHServerSession[bytes]):
    def shell_requested(self) -> bool:
        return True

    def exec_requested(self, command: str) -> bool:
        return True

    def subsystem_requested(self, subsystem: str) -> bool:
        return subsystem == "sftp"

    def terminal_size_changed(self, width: int, height: int, pixwidth: int, pixheight: int) -> None:
        self._input.put_nowait(TerminalSize(rows=height, columns=width))

    def _request(self) -> dict[str, Any]:
        if self._ssh.get_subsystem():
            return {"command": ["sftp"], "builtIn": "sftp"}
        script, kind = self._ssh.get_command(), self._ssh.get_terminal_type()
        columns, rows, *_ = self._ssh.get_terminal_size()
        return {
            "command": ["sh", "-c", _IN_A_SHELL, "sh", *([] if script is None else ["-c", script])],
            "env": dict(self._ssh.get_environment()) | ({"TERM": kind} if kind else {}),
            "terminal": None if kind is None else {"rows": rows, "columns": columns},
        }

    def _report(self, error: bytes) -> None:
        self._ssh.write_stderr(error)

    def _end(self, exit_code: int) -> None:
        self._ssh.exit(exit_code)
