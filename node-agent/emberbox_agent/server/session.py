"""Connects one WebSocket to one guest process. `emberbox_api.streams` describes the messages.

Output, input, resizing and receiving each have a task, so none blocks another and a disconnect is always
seen. One more task waits for the VM to end: a client that is behind has no request in flight to fail, and
must still hear in time to attach to the next VM.
"""

import asyncio
from contextlib import suppress

from aiohttp import WSMsgType, web

from emberbox_agent.guest import protocol
from emberbox_agent.guest.channel import RefusedError
from emberbox_agent.guest.process import Process
from emberbox_agent.guest.protocol import Until
from emberbox_agent.guest.readers import Reader
from emberbox_api import streams
from emberbox_api.streams import FRAME, Control, Ended, Notice, Opened, Stream, TerminalSize

_OUTPUTS = (Stream.STDOUT, Stream.STDERR)


class BadRequestError(Exception):
    pass


async def notify(socket: web.WebSocketResponse, notice: Notice) -> None:
    await socket.send_str(notice.model_dump_json(exclude_defaults=True))


class Session:
    def __init__(
        self, socket: web.WebSocketResponse, process: Process, offsets: tuple[int, int], reader: Reader | None
    ) -> None:
        """With no `reader`, the session is read-only."""
        self._socket = socket
        self._process = process
        self._reader = reader
        self._sent, self._acknowledged = list(offsets), list(offsets)
        self._acknowledgement = asyncio.Event()
        self._input: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._received = self._written = 0
        self._stdin_closed = False
        self._size: TerminalSize | None = None
        self._resized = asyncio.Event()

    async def run(self, opened: Opened, follow: bool = True) -> None:
        self._received = self._written = opened.input_offset
        await notify(self._socket, Notice(opened=opened))
        work = [self._receive(), self._send_output(follow), self._process.fail_when_vm_ends()]
        if self._reader:
            work += [self._write_input(), self._resize(), _fail_when_replaced(self._reader)]
        tasks = [asyncio.create_task(each) for each in work]
        try:
            await next(asyncio.as_completed(tasks))
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _send_output(self, follow: bool) -> None:
        ended = None
        if follow:
            while not ended:
                ended = await self._forward_output(Until.OUTPUT_OR_END)
        else:
            for _ in range(protocol.KEPT_OUTPUT // protocol.CHUNK_LIMIT):
                ended = await self._forward_output(Until.NOW)
        await notify(self._socket, Notice(ended=ended or Ended()))
        # Wait for the client to leave, which is the only proof that it got the notice.
        await asyncio.Event().wait()

    async def _forward_output(self, until: Until) -> Ended | None:
        while max(map(int.__sub__, self._sent, self._acknowledged)) > streams.DATA_LIMIT:
            self._acknowledgement.clear()
            await self._acknowledgement.wait()
        output = await self._process.read(until, self._sent, self._acknowledged)
        for index, (stream, offset, data) in enumerate(
            zip(_OUTPUTS, output.offsets, output.data, strict=True)
        ):
            if data:
                # The client will never acknowledge what was overwritten.
                self._acknowledged[index] += offset - self._sent[index]
                self._sent[index] = offset + len(data)
                await self._socket.send_bytes(FRAME.pack(stream, offset) + data)
        return output.ended

    async def _receive(self) -> None:
        async for message in self._socket:
            if message.type is WSMsgType.BINARY:
                self._handle_frame(message.data)
            elif message.type is WSMsgType.TEXT:
                control = Control.model_validate_json(message.data)
                if control.leave:
                    await self._leave(control.read_to_end)
                    return
                if control.close_stdin and not self._stdin_closed:
                    self._stdin_closed = True
                    self._input.put_nowait(None)
                if control.resize:
                    self._size = control.resize
                    self._resized.set()

    async def _leave(self, read_to_end: bool) -> None:
        if not self._reader:
            return
        self._reader.expected_back, self._reader.saw_end = False, read_to_end
        # The input task is about to be cancelled, and may not have closed stdin yet.
        if self._stdin_closed and self._written == self._received and not read_to_end:
            await self._process.write(self._written, b"", then_close=True)

    def _handle_frame(self, message: bytes) -> None:
        if len(message) < FRAME.size:
            raise BadRequestError("a binary message must begin with a stream and an offset")
        (stream, offset), data = FRAME.unpack_from(message), message[FRAME.size :]
        if stream in _OUTPUTS and not data:
            index = _OUTPUTS.index(stream)
            self._acknowledged[index] = max(self._acknowledged[index], min(offset, self._sent[index]))
            self._acknowledgement.set()
            return
        if not self._reader or self._stdin_closed:
            raise BadRequestError("this stream takes no input")
        if (stream, offset) != (Stream.STDIN, self._received) or not 0 < len(data) <= streams.DATA_LIMIT:
            raise BadRequestError(f"input must be in order, and 1 to {streams.DATA_LIMIT} bytes a message")
        self._received += len(data)
        if self._received - self._written > streams.STDIN_WINDOW:
            raise BadRequestError(f"more than {streams.STDIN_WINDOW} bytes of input are unacknowledged")
        self._input.put_nowait(data)

    async def _write_input(self) -> None:
        while True:
            data = await self._input.get()
            await self._process.write(self._written, data or b"", then_close=data is None)
            self._written += len(data or b"")
            await self._socket.send_bytes(FRAME.pack(Stream.STDIN, self._written))

    async def _resize(self) -> None:
        while await self._resized.wait() and self._size:
            self._resized.clear()
            with suppress(RefusedError):
                await self._process.resize(self._size)


async def _fail_when_replaced(reader: Reader) -> None:
    await reader.replaced.wait()
    raise BadRequestError("another client has attached to this process")
