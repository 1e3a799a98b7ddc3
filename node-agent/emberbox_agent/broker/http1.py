"""Serves a guest's HTTP/1.1."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from http import HTTPStatus
from http.client import responses

import h11

from emberbox_agent.broker import websocket
from emberbox_agent.broker.channel import Entry
from emberbox_agent.broker.errors import RefusedError
from emberbox_agent.broker.exchange import Guest, Session
from emberbox_agent.broker.rules import Headers
from emberbox_agent.broker.stream import HEAD_LIMIT, IDLE_SECONDS, Http1, Stream

_HEAD_SECONDS = 10
_DISCARD_SECONDS = 10


class _Request(Guest):
    def __init__(self, head: h11.Request, guest: Http1) -> None:
        super().__init__(head)
        self._guest = guest

    async def body(self) -> AsyncIterator[bytes]:
        if self._guest.state.they_are_waiting_for_100_continue:
            await self._guest.send(h11.InformationalResponse(status_code=HTTPStatus.CONTINUE, headers=[]))
        try:
            while isinstance(event := await self._guest.receive(), h11.Data):
                yield bytes(event.data)
        except h11.RemoteProtocolError as error:
            raise RefusedError("the request's body is malformed", HTTPStatus.BAD_REQUEST) from error

    async def respond(self, status: int, headers: Headers) -> None:
        self.has_response = True
        await self._guest.send(_response(status, headers))

    async def send(self, data: bytes, is_last: bool = False) -> None:
        await self._guest.send(*[h11.Data(data)] * bool(data), *[h11.EndOfMessage()] * is_last)

    async def relay_websocket(self, server: Http1, headers: Headers, values: set[bytes]) -> None:
        self.has_response, status = True, HTTPStatus.SWITCHING_PROTOCOLS
        await self._guest.send(
            h11.InformationalResponse(status_code=status, headers=headers, reason=status.phrase)
        )
        await websocket.relay(self._guest, server, values)


async def serve(stream: Stream, session: Session) -> None:
    guest = Http1(h11.SERVER, stream)
    while True:
        try:
            if not (head := await _next_head(guest)):
                return None
        except RefusedError as refusal:
            session.refused(Entry(), refusal)
            headers, text = refusal.page(as_json=False)
            response = _response(refusal.status, [*headers, (b"Connection", b"close")])
            return await guest.send(response, h11.Data(text), h11.EndOfMessage())
        await session.handle(_Request(head, guest))
        # A client that is still sending would get a reset, and never read its answer.
        with suppress(TimeoutError, h11.RemoteProtocolError):
            async with asyncio.timeout(_DISCARD_SECONDS):
                while guest.state.their_state is h11.SEND_BODY:
                    await guest.receive()
        if not guest.start_next():
            return None


async def _next_head(guest: Http1) -> h11.Request | None:
    """None if the guest has left, or has been idle for long."""
    try:
        if not any(guest.state.trailing_data):
            async with asyncio.timeout(IDLE_SECONDS):
                guest.state.receive_data(await guest.stream.read())
    except TimeoutError:
        return None
    try:
        async with asyncio.timeout(_HEAD_SECONDS):
            event = await guest.receive()
    except TimeoutError as error:
        why = f"the request's head has not ended within {_HEAD_SECONDS} s"
        raise RefusedError(why, HTTPStatus.REQUEST_TIMEOUT) from error
    except h11.RemoteProtocolError as error:
        is_long = error.error_status_hint == HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE
        why = f"has not ended within {HEAD_LIMIT >> 10} KiB" if is_long else "is malformed or ambiguous"
        raise RefusedError(f"the request's head {why}", error.error_status_hint) from error
    return event if isinstance(event, h11.Request) else None


def _response(status: int, headers: Headers) -> h11.Response:
    """The server's own phrase is dropped, since it could quote the request."""
    return h11.Response(status_code=status, headers=headers, reason=responses.get(status, ""))
