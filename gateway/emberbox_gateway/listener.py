"""Serving an application on a port, with a bound on the errors that aiohttp answers by itself."""

import asyncio
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from http import HTTPStatus
from typing import Any

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from emberbox_api.schema import shortened
from emberbox_gateway.ingress.tunnels import LINE_LIMIT

_CAUSE_LIMIT = 200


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


@asynccontextmanager
async def listening(
    app: web.Application,
    address: str,
    port: int,
    tls: ssl.SSLContext | None = None,
    cancel_on_hang_up: bool = False,
    **options: Any,
) -> AsyncIterator[None]:
    """`options` are those of aiohttp's `RequestHandler`."""
    runner = web.AppRunner(app, shutdown_timeout=1, handler_cancellation=cancel_on_hang_up)
    await runner.setup()
    loop, server = asyncio.get_running_loop(), runner.server
    assert server
    options |= {"access_log": None, "max_line_size": LINE_LIMIT, "max_field_size": LINE_LIMIT}
    try:
        listener = await loop.create_server(
            lambda: _Connection(server, loop=loop, **options), address, port, ssl=tls, backlog=128
        )
        with closing(listener):
            yield
    finally:
        await runner.cleanup()
