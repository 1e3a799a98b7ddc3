"""One guest connection's connections to servers. The node agent dials each, if the egress rules allow it."""

import asyncio
import socket
import ssl
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus

import h11

from emberbox_agent.broker.channel import TEXT_LIMIT, Channel, Json
from emberbox_agent.broker.errors import RefusedError
from emberbox_agent.broker.stream import Http1, Stream


class Upstreams:
    def __init__(self, channel: Channel, tls: ssl.SSLContext | None) -> None:
        self._channel = channel
        self._tls = tls
        self._host = ""
        self._idle: list[Http1] = []
        self._dials: deque[asyncio.Future[socket.socket]] = deque()

    @asynccontextmanager
    async def lease(self, host: str) -> AsyncIterator[Http1]:
        """The connection is kept for the next request only if this one has ended cleanly."""
        server = self._take_idle(host) or await self._connect(host)
        try:
            yield server
        except BaseException:
            server.stream.abort()
            raise
        if server.start_next() and not server.state.trailing_data[0]:
            server.stream.watch()
            self._idle.append(server)
        else:
            server.stream.abort()

    def on_dialled(self, answer: Json, sockets: list[socket.socket]) -> None:
        if (dial := self._dials.popleft()).cancelled():
            for each in sockets:
                each.close()
        elif sockets:
            dial.set_result(sockets[0])
        else:
            dial.set_exception(RefusedError(**answer))

    def close(self) -> None:
        while self._idle:
            self._idle.pop().stream.abort()

    def _take_idle(self, host: str) -> Http1 | None:
        if host != self._host:
            self.close()
            self._host = host
        while self._idle:
            if (server := self._idle.pop()).stream.is_quiet:
                return server
            server.stream.abort()
        return None

    async def _connect(self, host: str) -> Http1:
        self._channel.send({"dial": host[:TEXT_LIMIT]})
        self._dials.append(dial := asyncio.Future[socket.socket]())
        try:
            return Http1(h11.CLIENT, await Stream.open(await dial, self._tls, host))
        except ssl.SSLCertVerificationError as error:
            why = f"the node does not accept the certificate of {host}: {error.verify_message}"
            raise RefusedError(why, HTTPStatus.BAD_GATEWAY) from error
        except OSError as error:
            raise RefusedError(f"the TLS handshake with {host} failed", HTTPStatus.BAD_GATEWAY) from error
