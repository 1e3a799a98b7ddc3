"""Takes guests' connections from the node agent, and serves each until either side ends it."""

import asyncio
import json
import socket
import ssl
import struct
import tempfile
from contextlib import closing, suppress
from functools import lru_cache

import h11
from wsproto.utilities import ProtocolError

from emberbox_agent.broker import http1, http2
from emberbox_agent.broker.budget import Budget
from emberbox_agent.broker.channel import Channel, Terms
from emberbox_agent.broker.exchange import Session
from emberbox_agent.broker.stream import Stream, first_of
from emberbox_agent.broker.upstreams import Upstreams

ENDS_A_CONNECTION = (OSError, h11.ProtocolError, ProtocolError)
_ORDERLY_CLOSE = struct.pack("ii", 0, 0)


def client_context(authorities: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=authorities)
    context.set_alpn_protocols(["http/1.1"])
    return context


async def serve(agent: Channel, to_servers: ssl.SSLContext) -> None:
    """Run until the node agent closes the channel."""
    budget, tasks = Budget(), set[asyncio.Task[None]]()
    while sockets := (await agent.receive())[1]:
        guest, end = sockets
        tasks.add(task := asyncio.create_task(_serve_guest(guest, Channel(end), to_servers, budget)))
        task.add_done_callback(tasks.discard)


async def _serve_guest(guest: socket.socket, channel: Channel, tls: ssl.SSLContext, budget: Budget) -> None:
    with closing(channel), guest, suppress(*ENDS_A_CONNECTION):
        if not (opening := (await channel.receive())[0]):
            return
        terms = Terms.from_json(fields) if (fields := json.loads(opening)["terms"]) else None
        with closing(Upstreams(channel, tls if terms else None)) as upstreams:
            session = Session(channel, upstreams, budget, terms)
            await first_of(_converse(guest, session), _follow(channel, session, upstreams))


async def _follow(channel: Channel, session: Session, upstreams: Upstreams) -> None:
    while True:
        data, sockets = await channel.receive()
        if not data:
            return
        if "terms" in (message := json.loads(data)):
            before, session.terms = session.terms, Terms.from_json(message["terms"])
            # A WebSocket makes no further request that the new rules could check.
            if session.has_websocket and before and before.rules != session.terms.rules:
                return
        else:
            upstreams.on_dialled(message, sockets)


async def _converse(guest: socket.socket, session: Session) -> None:
    stream = await Stream.open(
        guest.dup(), _server_context(session.terms.identity) if session.terms else None
    )
    tls = stream.writer.get_extra_info("ssl_object")
    serve = http2.serve if tls and tls.selected_alpn_protocol() == "h2" else http1.serve

    async def serve_and_close() -> None:
        await serve(stream, session)
        # Until now it ends in a reset, so that no cut answer looks whole.
        guest.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _ORDERLY_CLOSE)
        # Early releases of Python 3.11 cannot abort a TLS transport that was closed from both ends.
        if not stream.writer.is_closing():
            stream.writer.close()
        await asyncio.Event().wait()

    try:
        # A guest that leaves also ends its requests, which the server may be charging for.
        await first_of(serve_and_close(), stream.writer.wait_closed())
    finally:
        stream.abort()


@lru_cache(64)
def _server_context(identity: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["h2", "http/1.1"])
    # `ssl` takes a key only from a file. In the jail, that is in memory.
    with tempfile.NamedTemporaryFile("w", dir=".") as file:
        file.write(identity)
        file.flush()
        context.load_cert_chain(file.name)
    return context
