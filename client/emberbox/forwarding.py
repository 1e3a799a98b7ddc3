"""A local port that leads to a port in a sandbox, for async code."""

import asyncio
import os
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import Any, Self

from emberbox._stream import Connection
from emberbox._transfer import Connect
from emberbox.errors import EmberboxError
from emberbox.process import printable
from emberbox_api.streams import DATA_LIMIT, Stream


class AsyncForwarding:
    """Each connection to `port` is a stream of its own."""

    port: int

    def __init__(self, connect: Connect, warn: Callable[[str], None]) -> None:
        self._connect = connect
        self._warn = warn
        self._connections: set[asyncio.Task[bool]] = set()

    async def _listen(self, address: str, port: int) -> Self:
        try:
            self._server = await asyncio.start_server(
                self._accept, address, port, limit=DATA_LIMIT, start_serving=False
            )
            # Otherwise a call that is cancelled would keep the port.
            with ExitStack() as unless_started:
                unless_started.callback(self._server.close)
                await self._server.start_serving()
                unless_started.pop_all()
        except (OSError, OverflowError) as error:
            code = getattr(error, "errno", None) or 0
            why = os.strerror(code) if code > 0 else error
            raise EmberboxError(f"cannot listen on {address}:{port}: {why}") from error
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def close(self) -> None:
        self._server.close()
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: Any) -> None:
        await self.close()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = asyncio.create_task(carry(self._connect, reader, writer, self._warn))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)


async def carry(
    connect: Connect,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    warn: Callable[[str], None],
    half_close: bool = True,
) -> bool:
    """Say whether the stream held. With `half_close`, the server may answer when the client has said all."""
    try:
        with closing(writer), suppress(OSError):
            async with await connect() as connection:
                sending = asyncio.create_task(_send(reader, connection, half_close))
                try:
                    await _receive(connection, writer, warn)
                finally:
                    sending.cancel()
    except EmberboxError as error:
        if not reader.exception():
            warn(str(error))
        return False
    return True


async def _receive(connection: Connection, writer: asyncio.StreamWriter, warn: Callable[[str], None]) -> None:
    while output := await connection.read():
        if output[0] is Stream.STDERR:
            warn(printable(output[1][:500].decode(errors="replace").strip()))
        else:
            writer.write(output[1])
            await writer.drain()


async def _send(reader: asyncio.StreamReader, connection: Connection, half_close: bool) -> None:
    with suppress(OSError, EmberboxError):
        while data := await reader.read(DATA_LIMIT):
            await connection.write(data)
        if half_close:
            await connection.close_stdin()
            return
    await connection.close()
