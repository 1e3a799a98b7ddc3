"""Serving an application on a port, with a bound on the errors that aiohttp answers by itself."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from functools import partial
from http import HTTPStatus
from typing import Any, ClassVar

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from emberbox_api.schema import shortened
from emberbox_gateway.ingress.tunnels import LINE_LIMIT

_CAUSE_LIMIT = 200
_SILENCE_SECONDS = 60
_TLS_HANDSHAKE = b"\x16"


class _Connection(web.RequestHandler):
    """aiohttp quotes a malformed request, at several times its size, in both its answer and its log."""

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if status != HTTPStatus.BAD_REQUEST or not isinstance(exc, HttpProcessingError):
            return super().handle_error(request, status, exc, message)
        cause = exc.message.partition("\n")[0].rstrip(":").encode(errors="replace").decode()
        response = web.Response(status=status, text=shortened(cause, _CAUSE_LIMIT))
        response.force_close()
        return response

    async def finish_response(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> tuple[web.StreamResponse, bool]:
        # An unknown `Expect` header is refused before any middleware runs.
        if isinstance(resp, web.HTTPError) and resp.text:
            resp.text = shortened(resp.text, _CAUSE_LIMIT)
        return await super().finish_response(request, resp, start_time)


class _EitherWay(asyncio.Protocol):
    """Hands a connection on, with or without TLS, once its first byte shows which the client speaks."""

    _tasks: ClassVar[set[asyncio.Task[None]]] = set()

    def __init__(self, protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext) -> None:
        self._protocol, self._tls = protocol, tls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._tasks.add(task := asyncio.create_task(self._hand_on(transport.get_extra_info("socket").dup())))
        task.add_done_callback(self._tasks.remove)
        transport.close()

    async def _hand_on(self, connection: socket.socket) -> None:
        loop, has_spoken = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(connection, has_spoken.set)
        try:
            try:
                await asyncio.wait_for(has_spoken.wait(), _SILENCE_SECONDS)
            finally:
                loop.remove_reader(connection)
            is_tls = connection.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE
            await loop.connect_accepted_socket(self._protocol, connection, ssl=self._tls if is_tls else None)
        except OSError:
            connection.close()


@asynccontextmanager
async def listening(
    app: web.Application,
    address: str,
    port: int,
    tls: ssl.SSLContext | None = None,
    cancel_on_hang_up: bool = False,
    also_plain: bool = False,
    **options: Any,
) -> AsyncIterator[None]:
    """`options` are those of aiohttp's `RequestHandler`."""
    runner = web.AppRunner(app, shutdown_timeout=1, handler_cancellation=cancel_on_hang_up)
    await runner.setup()
    loop, server = asyncio.get_running_loop(), runner.server
    assert server
    options |= {"access_log": None, "max_line_size": LINE_LIMIT, "max_field_size": LINE_LIMIT}
    try:
        protocol = partial(_Connection, server, loop=loop, **options)
        if tls and also_plain:
            listener = await loop.create_server(lambda: _EitherWay(protocol, tls), address, port, backlog=128)
        else:
            listener = await loop.create_server(protocol, address, port, ssl=tls, backlog=128)
        with closing(listener):
            yield
    finally:
        await runner.cleanup()
