"""The client's half of a stream. `emberbox_api.streams` describes the messages.

One task owns the connection. It always listens, whatever the user is doing, and after a break it connects
again and goes on from the offsets that it has reached.
"""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any, Self

from aiohttp import ClientWebSocketResponse, WSMsgType

from emberbox._api import translated
from emberbox.errors import ApiError, EmberboxError, StreamError
from emberbox_api.streams import (
    DATA_LIMIT,
    FRAME,
    MESSAGE_LIMIT,
    STDIN_WINDOW,
    Control,
    Ended,
    Notice,
    Opened,
    OpenRequest,
    ProcessInfo,
    Stream,
    TerminalSize,
)

Dial = Callable[[], Awaitable[ClientWebSocketResponse]]

_OUTPUTS = (Stream.STDOUT, Stream.STDERR)
_ACKNOWLEDGE_EVERY = DATA_LIMIT // 4
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_LEAVE_SECONDS = 5


class _BrokenError(Exception):
    """The process may still be there."""


def opening(**fields: Any) -> OpenRequest:
    with translated():
        return OpenRequest(**{"id": secrets.token_hex(6), **fields})


class Connection:
    def __init__(self, dial: Dial, first: OpenRequest, timeout: float, warn: Callable[[str], None]) -> None:
        self.id = first.id
        self.opened: Opened | None = None
        self.ended: Ended | None = None
        self.processes: list[ProcessInfo] = []
        self._dial, self._first, self._timeout, self._warn = dial, first, timeout, warn
        self._failure: EmberboxError | None = None
        self._change = asyncio.Event()
        self._output: deque[tuple[Stream, int, bytes]] = deque()
        self._received, self._taken = [0, 0], [0, 0]
        self._input = bytearray()
        """What has not been acknowledged. It begins at `_input_offset`."""
        self._input_offset = 0
        self._writing = asyncio.Lock()
        self._has_written = False
        self._waiters = 0
        self._stdin_closed = self._leaving = self._read_to_end = self.is_connected = False
        self._size: TerminalSize | None = None
        self._task = asyncio.create_task(self._keep_connected())

    async def start(self) -> Self:
        try:
            await self._until(lambda: self.opened or self.ended)
        except BaseException:
            await self.close()
            raise
        return self

    async def read(self) -> tuple[Stream, bytes] | None:
        """None at the end."""
        await self._until(lambda: self._output or self.ended)
        if not self._output:
            self._leaving = self._read_to_end = True
            self._changed()
            return None
        stream, end, data = self._output.popleft()
        self._taken[_OUTPUTS.index(stream)] = end
        self._changed()
        return stream, data

    async def write(self, data: bytes) -> None:
        """What is written after the process has ended is dropped."""
        async with self._writing:
            if self._stdin_closed:
                raise StreamError("stdin is closed")
            for start in range(0, len(data), DATA_LIMIT):
                await self._until(lambda: len(self._input) + DATA_LIMIT <= STDIN_WINDOW or self.ended)
                if self.ended:
                    return
                self._input += data[start : start + DATA_LIMIT]
                self._has_written = True
                self._changed()

    async def close_stdin(self) -> None:
        async with self._writing:
            self._stdin_closed = True
            self._changed()

    def resize(self, size: TerminalSize) -> None:
        self._size = size
        self._changed()

    async def close(self) -> None:
        try:
            # A process that runs on should get what was written to it, unless it does not read.
            with suppress(TimeoutError, EmberboxError):
                async with asyncio.timeout(0 if self._first.owned else _LEAVE_SECONDS):
                    await self._until(lambda: not self._input or self.ended)
            if self._input and not (self._first.owned or self.ended):
                self._warn(f"process {self.id} has not taken the last {len(self._input)} bytes of its input")
            self._leaving = True
            self._changed()
            if self.is_connected:
                await asyncio.wait([self._task], timeout=_LEAVE_SECONDS)
        finally:
            self._task.cancel()
            self._fail_waiters()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _changed(self) -> None:
        self._change.set()
        self._change = asyncio.Event()

    def _fail_waiters(self) -> None:
        self._failure = self._failure or StreamError("the stream was closed")
        self._changed()

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            if self._failure:
                raise self._failure
            self._waiters += 1
            try:
                await self._change.wait()
            finally:
                self._waiters -= 1

    async def _keep_connected(self) -> None:
        try:
            try:
                await self._converse(self._first)
            except _BrokenError as broken:
                if not self.opened:
                    raise StreamError(str(broken)) from None
                await self._come_back(str(broken), self.opened.uid)
        except EmberboxError as error:
            self._failure = error
        except ValueError as error:
            self._failure = StreamError(f"the agent's answer makes no sense: {error}")
        finally:
            self._fail_waiters()

    async def _come_back(self, why: str, uid: str) -> None:
        """It only ever attaches, so that nothing is run twice."""
        first, deadline, pause, last = self._first, 0.0, 0.0, None
        while not (self.ended or self._leaving):
            if self.opened is not last:
                last, deadline, pause = self.opened, time.monotonic() + self._timeout, _FIRST_PAUSE
                self._warn(f"{why}; waiting for it")
            if not self._waiters:
                # A user who is behind with the output, or busy elsewhere, is not being kept waiting.
                deadline = time.monotonic() + self._timeout
            elif time.monotonic() >= deadline:
                raise StreamError(f"no way back after {self._timeout:g} s: {why}")
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
            try:
                await self._converse(
                    opening(id=first.id, uid=uid, owned=first.owned, log=first.log, offsets=self._received)
                )
                return
            except _BrokenError as broken:
                why = str(broken)
            except ApiError as error:
                if (
                    error.status not in (0, HTTPStatus.LOCKED, HTTPStatus.TOO_MANY_REQUESTS)
                    and error.status < 500
                ):
                    raise
                why = str(error)

    async def _converse(self, first: OpenRequest) -> None:
        try:
            message = first.model_dump_json(exclude_defaults=True)
        except ValueError:
            raise EmberboxError("a command or path must be valid UTF-8") from None
        if len(message.encode()) >= MESSAGE_LIMIT:
            raise EmberboxError(f"the command is longer than {MESSAGE_LIMIT} bytes: send the bulk on stdin")
        async with await self._dial() as socket:
            speaking = None
            try:
                with suppress(ConnectionError):
                    await socket.send_str(message)
                async for each in socket:
                    if each.type is WSMsgType.BINARY:
                        self._take_frame(each.data)
                    elif each.type is WSMsgType.TEXT and self._take_notice(
                        Notice.model_validate_json(each.data)
                    ):
                        speaking, self.is_connected = asyncio.create_task(self._speak(socket)), True
                    self._changed()
            finally:
                self.is_connected = False
                if speaking:
                    speaking.cancel()
        if not (self.ended or self._leaving):
            raise _BrokenError("the connection was lost")

    def _take_notice(self, notice: Notice) -> bool:
        """Say whether it opens the stream."""
        if notice.error and not self.ended:
            raise _BrokenError(notice.error) if notice.temporary else StreamError(notice.error)
        if notice.opened:
            if not self._has_written:
                self._input_offset = notice.opened.input_offset
            self._drop_input_before(notice.opened.input_offset)
            self.opened = notice.opened
        self.processes = notice.processes or self.processes
        self.ended = self.ended or notice.ended
        return bool(notice.opened)

    def _take_frame(self, message: bytes) -> None:
        (stream, offset), data = FRAME.unpack_from(message), message[FRAME.size :]
        if stream == Stream.STDIN:
            self._drop_input_before(offset)
            return
        index = _OUTPUTS.index(stream)
        # Logs and background processes keep only their latest output, and their readers know that.
        is_exact = self._first.owned or (self._received[index] and not self._first.log)
        if is_exact and offset != self._received[index]:
            lost = offset - self._received[index]
            raise StreamError(f"{lost} bytes of output were overwritten while this client was away")
        self._received[index] = offset + len(data)
        self._output.append((Stream(stream), self._received[index], data))

    def _drop_input_before(self, offset: int) -> None:
        if not 0 <= offset - self._input_offset <= len(self._input):
            raise StreamError("another client has written to this process")
        del self._input[: offset - self._input_offset]
        self._input_offset = offset

    async def _speak(self, socket: ClientWebSocketResponse) -> None:
        """Send whatever this connection has not yet been told."""
        sent, told_closed, told_size, acknowledged = self._input_offset, False, None, list(self._received)

        async def control(**fields: Any) -> None:
            await socket.send_str(Control(**fields).model_dump_json(exclude_defaults=True))

        with suppress(ConnectionError):
            while True:
                change = self._change
                if self._size != told_size:
                    await control(resize=(told_size := self._size))
                for index, stream in enumerate(_OUTPUTS):
                    if self._taken[index] - acknowledged[index] >= _ACKNOWLEDGE_EVERY:
                        acknowledged[index] = self._taken[index]
                        await socket.send_bytes(FRAME.pack(stream, acknowledged[index]))
                while data := self._input[(start := sent - self._input_offset) : start + DATA_LIMIT]:
                    await socket.send_bytes(FRAME.pack(Stream.STDIN, sent) + data)
                    sent += len(data)
                if self._stdin_closed and not told_closed:
                    await control(close_stdin=(told_closed := True))
                if self._leaving:
                    break
                await change.wait()
            await control(leave=True, read_to_end=self._read_to_end)
