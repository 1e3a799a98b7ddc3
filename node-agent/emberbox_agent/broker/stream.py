"""A connection to a guest or a server, on which no wait is endless."""

import asyncio
import socket
import ssl
from collections.abc import Coroutine
from typing import Any, Self

import h11

HEAD_LIMIT = 64 << 10
CHUNK = 64 << 10
HANDSHAKE_SECONDS = 60
"""With a guest or a server. A busy guest can take more than 10 s."""
IDLE_SECONDS = 120
SILENCE_SECONDS = 3600
"""A model can think for many minutes before its first byte."""


class Stream:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.writer = writer
        self._reader = reader
        self._early: asyncio.Task[bytes] | None = None

    @classmethod
    async def open(
        cls, sock: socket.socket, tls: ssl.SSLContext | None, server_name: str | None = None
    ) -> Self:
        """With a `server_name`, we are the client."""
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(CHUNK)
        protocol, options = asyncio.StreamReaderProtocol(reader), dict[str, Any]()
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if tls:
            # The shutdown includes sending what a slow reader has yet to take.
            options = {"ssl_handshake_timeout": HANDSHAKE_SECONDS, "ssl_shutdown_timeout": SILENCE_SECONDS}
        if tls and server_name:
            opening = loop.create_connection(
                lambda: protocol, sock=sock, ssl=tls, server_hostname=server_name, **options
            )
        else:
            opening = loop.connect_accepted_socket(lambda: protocol, sock, ssl=tls, **options)
        transport, _ = await opening
        return cls(reader, asyncio.StreamWriter(transport, protocol, reader, loop))

    async def read(self) -> bytes:
        early, self._early = self._early, None
        async with asyncio.timeout(SILENCE_SECONDS):
            return await (early or self._reader.read(CHUNK))

    async def write(self, data: bytes) -> None:
        self.writer.write(data)
        async with asyncio.timeout(SILENCE_SECONDS):
            await self.writer.drain()

    def watch(self) -> None:
        """Begin the next read now, so that `is_quiet` can tell whether the other side has spoken or left."""
        self._early = asyncio.create_task(self._reader.read(CHUNK))

    @property
    def is_quiet(self) -> bool:
        return not (self._early and self._early.done())

    def abort(self) -> None:
        self.writer.transport.abort()
        if self._early:
            self._early.cancel()


class Http1:
    def __init__(self, role: type[h11.CLIENT] | type[h11.SERVER], stream: Stream) -> None:
        self.state = h11.Connection(role, max_incomplete_event_size=HEAD_LIMIT)
        self.stream = stream

    async def receive(self) -> object:
        while (event := self.state.next_event()) is h11.NEED_DATA:
            self.state.receive_data(await self.stream.read())
        return event

    async def send(self, *events: h11.Event) -> None:
        if data := b"".join(self.state.send(each) or b"" for each in events):
            await self.stream.write(data)

    def start_next(self) -> bool:
        """Get ready for another request, and return whether the connection can carry one."""
        if is_done := self.state.our_state is self.state.their_state is h11.DONE:
            self.state.start_next_cycle()
        return is_done


async def first_of(*work: Coroutine[Any, Any, object]) -> None:
    """Run until one ends, and raise what it raised."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    next(each for each in tasks if each in done).result()
