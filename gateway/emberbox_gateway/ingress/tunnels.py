"""An HTTP client whose connections are port-forwards. They outlast a fork, and reach a guest's loopback."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from weakref import WeakSet

import aiohttp
from aiohttp.client_proto import ResponseHandler

from emberbox.streams.connection import Connection
from emberbox.streams.tunnel import join
from emberbox_api.streams import DATA_LIMIT

CONNECTIONS_PER_PORT = 96
"""Below the streams that a sandbox may have, so that one busy port does not shut commands out."""
LINE_LIMIT = 64 << 10
"""The longest request line or header."""
_IDLE_SECONDS = 2
"""Short, since an open connection keeps the sandbox from being idle."""

dial: ContextVar[Callable[[], Awaitable[Connection]]] = ContextVar("dial")
"""Opens a stream for the current request, if the pool has no connection for it."""
_broken: WeakSet[ResponseHandler] = WeakSet()


def session() -> aiohttp.ClientSession:
    """Return a client that adds nothing to a request, and changes nothing in an answer."""
    hooks = aiohttp.TraceConfig()
    hooks.on_request_redirect.append(_refuse_redirect)
    return aiohttp.ClientSession(
        connector=_Connector(),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        timeout=aiohttp.ClientTimeout(total=None),
        trace_configs=[hooks],
        max_line_size=LINE_LIMIT,
        max_field_size=LINE_LIMIT,
    )


def has_broken(tunnel: object) -> bool:
    """Whether the stream broke. To aiohttp that looks like a close, which is how some answers end."""
    return tunnel in _broken


async def _refuse_redirect(_: object, __: object, redirect: aiohttp.TraceRequestRedirectParams) -> None:
    """A WebSocket's handshake would follow it, and take another sandbox's place in the pool."""
    redirect.response.close()
    raise aiohttp.ClientError("the guest redirected a WebSocket")


class _Connector(aiohttp.BaseConnector):
    def __init__(self) -> None:
        super().__init__(limit=0, limit_per_host=CONNECTIONS_PER_PORT, keepalive_timeout=_IDLE_SECONDS)
        self._carrying: set[asyncio.Task[None]] = set()

    async def _create_connection(self, *_: object, **__: object) -> ResponseHandler:
        connection = await dial.get()()
        (ours, theirs), tunnel = socket.socketpair(), self._factory()

        async def carry() -> None:
            reader, writer = await asyncio.open_connection(sock=theirs, limit=DATA_LIMIT)
            if not await join(opened, reader, writer, warn=lambda _: None, half_close=False):
                _broken.add(tunnel)

        async def opened() -> Connection:
            return connection

        self._carrying.add(task := asyncio.create_task(carry()))
        task.add_done_callback(self._carrying.discard)
        await self._loop.create_connection(lambda: tunnel, sock=ours)
        return tunnel
