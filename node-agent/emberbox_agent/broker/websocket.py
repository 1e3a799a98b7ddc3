"""Relays a WebSocket. The server's side is parsed, so that a value is masked across frames."""

from dataclasses import replace

from wsproto import events
from wsproto.connection import Connection, ConnectionType

from emberbox_agent.broker.masking import Masker, mask
from emberbox_agent.broker.stream import Http1, first_of


async def relay(guest: Http1, server: Http1, values: set[bytes]) -> None:
    await first_of(_to_guest(server, guest, values), _to_server(guest, server))


async def _to_server(guest: Http1, server: Http1) -> None:
    await server.stream.write(guest.state.trailing_data[0])
    while data := await guest.stream.read():
        await server.stream.write(data)


async def _to_guest(server: Http1, guest: Http1, values: set[bytes]) -> None:
    reader, writer = Connection(ConnectionType.CLIENT), Connection(ConnectionType.SERVER)
    masker, data = Masker(values), server.state.trailing_data[0]
    while data := data or await server.stream.read():
        reader.receive_data(data)
        await guest.stream.write(b"".join(writer.send(_masked(e, masker, values)) for e in reader.events()))
        data = b""


def _masked(event: events.Event, masker: Masker, values: set[bytes]) -> events.Event:
    match event:
        case events.TextMessage():
            return replace(event, data=masker.feed(event.data.encode(), event.message_finished).decode())
        case events.BytesMessage():
            return replace(event, data=masker.feed(bytes(event.data), event.message_finished))
        case events.Ping() | events.Pong():
            return replace(event, payload=mask(bytes(event.payload), values))
        case events.CloseConnection(reason=str(reason)):
            return replace(event, reason=mask(reason.encode(), values).decode())
    return event
