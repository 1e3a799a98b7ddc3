"""The client's half of a stream. `emberbox_api.streams` describes the messages.

One task owns the WebSocket. It always reads, whatever the user is doing, and after a break it reconnects and
continues from the offsets that it had reached. The user's calls only change buffers and flags, and wait.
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

from emberbox._api import sdk_errors
from emberbox.errors import ApiError, EmberboxError, StreamError
from emberbox.output import Output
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
Connect = Callable[[], Awaitable["Connection"]]
Warn = Callable[[str], None]

_OUTPUTS = (Stream.STDOUT, Stream.STDERR)
_ACKNOWLEDGE_EVERY = DATA_LIMIT // 4
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 1.0
_LEAVE_SECONDS = 5
_TEMPORARY = (0, HTTPStatus.LOCKED, HTTPStatus.TOO_MANY_REQUESTS)


class _BrokenError(Exception):
    """The connection broke, but the process may still be there to attach to."""


class _MovingError(_BrokenError):
    """The sandbox is moving, and takes the same request again where it arrives."""


def open_request(**fields: Any) -> OpenRequest:
    with sdk_errors():
        return OpenRequest(**{"id": secrets.token_hex(6), **fields})


class Connection:
    def __init__(self, dial: Dial, request: OpenRequest, timeout: float, warn: Warn) -> None:
        self.id = request.id
        self.opened: Opened | None = None
        self.ended: Ended | None = None
        self.processes: list[ProcessInfo] = []
        self._dial, self._request, self._timeout, self._warn = dial, request, timeout, warn
        self._failure: EmberboxError | None = None
        self._change = asyncio.Event()
        self._output: deque[tuple[Stream, int, bytes]] = deque()
        self._received, self._consumed = [0, 0], [0, 0]
        self._input = bytearray()
        """Input that the guest has not acknowledged. It begins at `_input_offset`."""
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

    async def read(self) -> Output | None:
        """Return the next piece of output, or None at the end."""
        await self._until(lambda: self._output or self.ended)
        if not self._output:
            self._leaving = self._read_to_end = True
            self._changed()
            return None
        stream, end, data = self._output.popleft()
        self._consumed[_OUTPUTS.index(stream)] = end
        self._changed()
        return Output(stream, data)

    async def write(self, data: bytes) -> None:
        """Queue input, and wait while the window is full. Input after the process has ended is dropped."""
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
            # Give a background process a moment to take the input that is still queued.
            with suppress(TimeoutError, EmberboxError):
                async with asyncio.timeout(0 if self._request.owned else _LEAVE_SECONDS):
                    await self._until(lambda: not self._input or self.ended)
            if self._input and not (self._request.owned or self.ended):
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
                await self._run_first_socket()
            except _BrokenError as broken:
                if not self.opened or self.opened.is_at_rest:
                    raise StreamError(str(broken)) from None
                await self._reconnect(str(broken), self.opened)
        except EmberboxError as error:
            self._failure = error
        except ValueError as error:
            self._failure = StreamError(f"the node agent's answer is malformed: {error}")
        finally:
            self._fail_waiters()

    async def _run_first_socket(self) -> None:
        deadline, backoff = time.monotonic() + self._timeout, _FIRST_BACKOFF
        while True:
            try:
                return await self._run_socket(self._request)
            except _MovingError:
                if self.opened or time.monotonic() >= deadline:
                    raise
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, _LONGEST_BACKOFF)

    async def _reconnect(self, why: str, first: Opened) -> None:
        """Attach again until it works or time runs out. The request is not repeated: nothing runs twice."""
        request, deadline, backoff, last = self._request, 0.0, 0.0, None
        while not (self.ended or self._leaving):
            if self.opened is not last:
                last, deadline, backoff = self.opened, time.monotonic() + self._timeout, _FIRST_BACKOFF
                self._warn(f"{why}; waiting for it")
            if not self._waiters:
                # The timeout counts only while the user is waiting for this stream.
                deadline = time.monotonic() + self._timeout
            elif time.monotonic() >= deadline:
                raise StreamError(f"could not reconnect within {self._timeout:g} s: {why}")
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, _LONGEST_BACKOFF)
            try:
                await self._run_socket(
                    open_request(
                        id=request.id,
                        uid=first.uid,
                        rewinds=first.rewinds,
                        owned=request.owned,
                        log=request.log,
                        offsets=self._received,
                    )
                )
                return
            except _BrokenError as broken:
                why = str(broken)
            except ApiError as error:
                if error.status < HTTPStatus.INTERNAL_SERVER_ERROR and error.status not in _TEMPORARY:
                    raise
                why = str(error)

    async def _run_socket(self, request: OpenRequest) -> None:
        try:
            message = request.model_dump_json(exclude_defaults=True)
        except ValueError:
            raise EmberboxError("a command or path must be valid UTF-8") from None
        if len(message.encode()) >= MESSAGE_LIMIT:
            raise EmberboxError(f"the command is longer than {MESSAGE_LIMIT} bytes: send the bulk on stdin")
        async with await self._dial() as socket:
            sender = None
            try:
                with suppress(ConnectionError):
                    await socket.send_str(message)
                async for each in socket:
                    if each.type is WSMsgType.BINARY:
                        self._on_frame(each.data)
                    elif each.type is WSMsgType.TEXT and self._on_notice(
                        Notice.model_validate_json(each.data)
                    ):
                        sender, self.is_connected = asyncio.create_task(self._send_loop(socket)), True
                    self._changed()
            finally:
                self.is_connected = False
                if sender:
                    sender.cancel()
        if not (self.ended or self._leaving):
            raise _BrokenError("the connection was lost")

    def _on_notice(self, notice: Notice) -> bool:
        """Apply a notice. Return whether it is the one that opens the stream."""
        if notice.error and not self.ended:
            broken = _MovingError if notice.may_repeat else _BrokenError
            raise broken(notice.error) if notice.temporary else StreamError(notice.error)
        if notice.opened:
            if not self._has_written:
                self._input_offset = notice.opened.input_offset
            self._drop_input_before(notice.opened.input_offset)
            self.opened = notice.opened
        self.processes = notice.processes or self.processes
        self.ended = self.ended or notice.ended
        return bool(notice.opened)

    def _on_frame(self, message: bytes) -> None:
        (stream, offset), data = FRAME.unpack_from(message), message[FRAME.size :]
        if stream == Stream.STDIN:
            self._drop_input_before(offset)
            return
        index = _OUTPUTS.index(stream)
        # Logs and background processes keep only their latest output, and their readers know that.
        is_exact = self._request.owned or (self._received[index] and not self._request.log)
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

    async def _send_loop(self, socket: ClientWebSocketResponse) -> None:
        """Send the input, acknowledgements and controls that this WebSocket has not had yet."""
        sent, sent_close, sent_size, acknowledged = self._input_offset, False, None, list(self._received)

        async def control(**fields: Any) -> None:
            await socket.send_str(Control(**fields).model_dump_json(exclude_defaults=True))

        with suppress(ConnectionError):
            while True:
                change = self._change
                if self._size != sent_size:
                    await control(resize=(sent_size := self._size))
                for index, stream in enumerate(_OUTPUTS):
                    if self._consumed[index] - acknowledged[index] >= _ACKNOWLEDGE_EVERY:
                        acknowledged[index] = self._consumed[index]
                        await socket.send_bytes(FRAME.pack(stream, acknowledged[index]))
                while data := self._input[(start := sent - self._input_offset) : start + DATA_LIMIT]:
                    await socket.send_bytes(FRAME.pack(Stream.STDIN, sent) + data)
                    sent += len(data)
                if self._stdin_closed and not sent_close:
                    await control(close_stdin=(sent_close := True))
                if self._leaving:
                    break
                await change.wait()
            await control(leave=True, read_to_end=self._read_to_end)
