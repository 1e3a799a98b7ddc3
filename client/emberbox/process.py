"""Processes in a sandbox, for async code."""

import asyncio
import signal as signals
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, Self, TypedDict

from emberbox._api import sdk_errors
from emberbox.errors import StreamError
from emberbox.output import Output, Result
from emberbox.streams.connection import Connection
from emberbox_api.streams import Stream, TerminalSize

OUTPUT_LIMIT = 64 << 20


class RunOptions(TypedDict, total=False):
    user: str | None
    cwd: str | None
    env: Mapping[str, str] | None
    timeout: float | None
    """Seconds until the command and its children are killed. Its exit code is then 124."""
    terminal: tuple[int, int] | None
    """Rows and columns."""


class AsyncProcess:
    """A process in a sandbox. The first read or write attaches, and then a slow reader slows the process."""

    def __init__(
        self, id: str, connect: Callable[..., Awaitable[Connection]], connection: Connection | None = None
    ) -> None:
        self.id = id
        self._connect = connect
        self._connection = connection
        self._attaching = asyncio.Lock()

    async def read(self) -> Output | None:
        """The next piece of stdout or stderr, or None once the process has ended."""
        return await (await self._attached()).read()

    async def __aiter__(self) -> AsyncIterator[Output]:
        while output := await self.read():
            yield output

    async def write(self, data: bytes | str) -> None:
        await (await self._attached()).write(data.encode() if isinstance(data, str) else data)

    async def close_stdin(self) -> None:
        await (await self._attached()).close_stdin()

    async def has_terminal(self) -> bool:
        opened = (await self._attached()).opened
        return bool(opened and opened.terminal)

    async def is_connected(self) -> bool:
        """False while it waits for a sandbox that is paused or out of reach."""
        return (await self._attached()).is_connected

    async def resize(self, rows: int, columns: int) -> None:
        with sdk_errors():
            (await self._attached()).resize(TerminalSize(rows=rows, columns=columns))

    async def kill(self, signal: int = signals.SIGKILL) -> None:
        """Send a signal to its process group. SIGKILL reaches every process that it has started."""
        await (await self._connect(id=self.id, signal=signal)).close()

    async def wait(self, limit: int = OUTPUT_LIMIT) -> Result:
        """Wait for the exit. The result has the unread output, which must not exceed `limit` bytes."""
        kept = {Stream.STDOUT: bytearray(), Stream.STDERR: bytearray()}
        async for stream, data in self:
            kept[stream] += data
            if sum(map(len, kept.values())) > limit:
                raise StreamError(
                    f"the command printed more than {limit} bytes: raise `limit`, or use `read`"
                )
        connection = await self._attached()
        await connection.close()
        assert connection.ended
        stdout, stderr = map(bytes, kept.values())
        return Result(connection.ended.exit_code or 0, stdout, stderr, connection.ended.timed_out)

    async def close(self) -> None:
        """Detach. A process from `exec` is hung up on, and one from `spawn` keeps running."""
        if self._connection:
            await self._connection.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: Any) -> None:
        await self.close()

    async def _attached(self) -> Connection:
        async with self._attaching:
            self._connection = self._connection or await self._connect(id=self.id)
            return self._connection
