"""A local port that leads to a port in a sandbox, for async code."""

import asyncio
import os
from contextlib import ExitStack
from typing import Any, Self

from emberbox.errors import EmberboxError
from emberbox.streams import tunnel
from emberbox.streams.connection import Connect, Warn
from emberbox_api.streams import DATA_LIMIT


class AsyncForwarding:
    """Listens on the local `port`, and opens a stream to the sandbox for each connection."""

    port: int

    def __init__(self, connect: Connect, warn: Warn) -> None:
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
        connection = asyncio.create_task(tunnel.join(self._connect, reader, writer, self._warn))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)
