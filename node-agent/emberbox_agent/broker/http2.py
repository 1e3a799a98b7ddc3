"""Serves a guest's HTTP/2. Each stream is one request, in a task of its own."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from http import HTTPStatus

import h11
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from h2.settings import SettingCodes, Settings

from emberbox_agent.broker.channel import Entry
from emberbox_agent.broker.errors import RefusedError
from emberbox_agent.broker.exchange import Guest, Session
from emberbox_agent.broker.rules import Headers
from emberbox_agent.broker.stream import HEAD_LIMIT, IDLE_SECONDS, SILENCE_SECONDS, Stream

STREAM_LIMIT = 32
_STREAM_WINDOW = 128 << 10
_RESET_LIMIT = 1000
"""A stream that is opened and reset costs the guest nothing, and the node a connection."""


class _Request(Guest):
    def __init__(self, head: h11.Request, server: "_Server", id: int) -> None:
        super().__init__(head)
        self.received = bytearray()
        self.has_ended = False
        self.changed = asyncio.Event()
        self._server, self._state, self._id = server, server.state, id

    async def body(self) -> AsyncIterator[bytes]:
        if dict(self.head.headers).get(b"expect", b"").lower() == b"100-continue":
            self._state.send_headers(self._id, [(b":status", b"100")])
            await self._server.flush()
        while self.received or not self.has_ended:
            if not self.received:
                await _wait_for(self.changed)
                continue
            data = bytes(self.received)
            self.received.clear()
            self._state.acknowledge_received_data(len(data), self._id)
            await self._server.flush()
            yield data

    async def respond(self, status: int, headers: Headers) -> None:
        self.has_response = True
        self._state.send_headers(self._id, [(b":status", b"%d" % status), *headers])
        await self._server.flush()

    async def send(self, data: bytes, is_last: bool = False) -> None:
        state = self._state
        while data:
            if (room := min(state.local_flow_control_window(self._id), state.max_outbound_frame_size)) > 0:
                state.send_data(self._id, data[:room])
                data = data[room:]
            else:
                self._server.write()
                await _wait_for(self._server.has_room)
        if is_last:
            state.end_stream(self._id)
        await self._server.flush()


class _Server:
    def __init__(self, stream: Stream, session: Session) -> None:
        self.state = H2Connection(H2Configuration(client_side=False))
        self.has_room = asyncio.Event()
        self._stream, self._session = stream, session
        self._requests: dict[int, tuple[_Request, asyncio.Task[None]]] = {}
        self._resets = 0
        self._idle = asyncio.timeout(IDLE_SECONDS)

    async def run(self) -> None:
        self.state.local_settings = Settings(
            client=False,
            initial_values={
                SettingCodes.MAX_CONCURRENT_STREAMS: STREAM_LIMIT,
                SettingCodes.MAX_HEADER_LIST_SIZE: HEAD_LIMIT,
                SettingCodes.INITIAL_WINDOW_SIZE: _STREAM_WINDOW,
            },
        )
        self.state.initiate_connection()
        # Enough for every stream, so that one whose server is slow holds up no other.
        self.state.increment_flow_control_window(STREAM_LIMIT * _STREAM_WINDOW)
        try:
            with suppress(H2Error, TimeoutError):
                async with self._idle:
                    await self._receive()
                self.state.close_connection()
        finally:
            tasks = [task for _, task in self._requests.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        await self.flush()

    def write(self) -> None:
        self._stream.writer.write(self.state.data_to_send())

    async def flush(self) -> None:
        await self._stream.write(self.state.data_to_send())

    async def _receive(self) -> None:
        await self.flush()
        while self._resets < _RESET_LIMIT and (data := await self._stream.read()):
            try:
                received = self.state.receive_data(data)
            except KeyError as error:
                # h2 has no handler for some frames that its parser knows, such as ORIGIN.
                raise H2Error from error
            for event in received:
                self._on(event)
            await self.flush()

    def _on(self, event: events.Event) -> None:
        request, task = self._requests.get(getattr(event, "stream_id", 0), (None, None))
        match event:
            case events.RequestReceived():
                self._start(event)
            case events.DataReceived():
                kept = len(event.data) if request else 0
                self.state.acknowledge_received_data(event.flow_controlled_length - kept, event.stream_id)
                if request:
                    request.received += event.data
                    request.changed.set()
            case events.StreamEnded() if request:
                request.has_ended = True
                request.changed.set()
            case events.StreamReset() if task:
                self._resets += 1
                task.cancel()
            case events.WindowUpdated() | events.RemoteSettingsChanged():
                self.has_room.set()

    def _start(self, event: events.RequestReceived) -> None:
        id, fields = event.stream_id, dict(event.headers)
        headers = [(name, text) for name, text in event.headers if name[:1] != b":" and name != b"host"]
        headers.insert(0, (b"host", fields.get(b":authority") or fields.get(b"host", b"")))
        if not event.stream_ended and b"content-length" not in fields:
            headers.append((b"transfer-encoding", b"chunked"))
        try:
            head = h11.Request(method=fields[b":method"], target=fields.get(b":path", b"*"), headers=headers)
        except h11.LocalProtocolError:
            self._resets += 1
            self._session.refused(Entry(), RefusedError("the request is malformed", HTTPStatus.BAD_REQUEST))
            return self._reset(id, ErrorCodes.PROTOCOL_ERROR)
        request = _Request(head, self, id)
        self._requests[id] = request, asyncio.create_task(self._session.handle(request))
        self._requests[id][1].add_done_callback(lambda _: self._finish(id))
        return self._idle.reschedule(None)

    def _finish(self, id: int) -> None:
        request, task = self._requests.pop(id)
        if task.cancelled() or task.exception():
            self._reset(id, ErrorCodes.INTERNAL_ERROR)
        with suppress(H2Error):
            self.state.acknowledge_received_data(len(request.received), id)
        self.write()
        # The timer may have been left already.
        with suppress(RuntimeError):
            if not self._requests:
                self._idle.reschedule(asyncio.get_running_loop().time() + IDLE_SECONDS)

    def _reset(self, id: int, code: ErrorCodes) -> None:
        with suppress(H2Error):
            self.state.reset_stream(id, code)


async def serve(stream: Stream, session: Session) -> None:
    await _Server(stream, session).run()


async def _wait_for(event: asyncio.Event) -> None:
    event.clear()
    async with asyncio.timeout(SILENCE_SECONDS):
        await event.wait()
