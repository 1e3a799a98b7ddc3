"""A SOCKS5 proxy that is a pull's only way out. The dialer checks and makes each connection.

So redirects, token servers, layers with their own URLs and changing DNS answers all meet the same check.
Each request for an image has its own proxy, with a task for each connection.
"""

import asyncio
import socket
from asyncio import StreamReader, StreamWriter
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from functools import partial
from ipaddress import IPv4Address, ip_address
from typing import Self

from emberbox_agent.images import isolation
from emberbox_agent.images.addresses import Endpoint
from emberbox_agent.images.dialer import CHUNK, Dialer
from emberbox_agent.images.errors import PullError

_NO_AUTHENTICATION = b"\x05\x00"
_CONNECTED = b"\x05\x00\x00\x01" + bytes(6)
_ADDRESS_LENGTHS = {1: 4, 4: 16}

_Handler = Callable[[StreamReader, StreamWriter], Coroutine[None, None, None]]


class Proxy:
    def __init__(self, dialer: Dialer, namespace: isolation.Namespace) -> None:
        self.command_prefix = namespace.command_prefix
        self.url = "socks5://{}:{}".format(*namespace.proxy.getsockname())
        self.received = 0
        self.failures: dict[Endpoint, str] = {}
        """Why each connection failed, which SOCKS cannot tell skopeo."""
        self._dialer = dialer
        self._connections: set[asyncio.Task[None]] = set()

    @classmethod
    @asynccontextmanager
    async def serving(cls, trusted: set[Endpoint], proxy_resolves: Sequence[str] = ()) -> AsyncIterator[Self]:
        on_loopback = {(ip, port): (host, port) for host, port in trusted if (ip := _loopback_address(host))}
        async with AsyncExitStack() as stack:
            namespace = stack.enter_context(isolation.namespace(on_loopback))
            proxy = cls(Dialer(trusted, proxy_resolves), namespace)
            stack.push_async_callback(proxy._close_connections)
            handlers: dict[socket.socket, _Handler] = {namespace.proxy: proxy._serve_socks}
            for address, listener in namespace.loopback_listeners.items():
                handlers[listener] = partial(proxy._tunnel, on_loopback[address])
            for listener, handler in handlers.items():
                # Register the cleanup before serving, which can be cancelled. If a socket is closed while the
                # loop watches it, the loop never polls the next socket that gets its descriptor.
                accept = partial(proxy._accept, handler)
                server = await asyncio.start_server(accept, sock=listener, start_serving=False)
                stack.callback(server.close)
                await server.start_serving()
            yield proxy

    async def open(self, target: Endpoint) -> socket.socket:
        """Return a socket connected to the target, for the agent's own requests."""
        ours, theirs = socket.socketpair()
        try:
            theirs.setblocking(False)
            tunnel = partial(self._tunnel, target, on_success=b"+")
            self._accept(tunnel, *await asyncio.open_connection(sock=ours))
            if not await asyncio.get_running_loop().sock_recv(theirs, 1):
                raise PullError(self.failures.get(target))
        except BaseException:
            theirs.close()
            raise
        return theirs

    def _accept(self, handler: _Handler, reader: StreamReader, writer: StreamWriter) -> None:
        self._connections.add(connection := asyncio.create_task(handler(reader, writer)))
        connection.add_done_callback(self._connections.discard)
        connection.add_done_callback(lambda _: writer.close())

    async def _close_connections(self) -> None:
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    async def _serve_socks(self, reader: StreamReader, writer: StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, OSError):
            _, methods = await reader.readexactly(2)
            await reader.readexactly(methods)
            writer.write(_NO_AUTHENTICATION)
            *_, kind = await reader.readexactly(4)
            if kind in _ADDRESS_LENGTHS:
                host = str(ip_address(await reader.readexactly(_ADDRESS_LENGTHS[kind])))
            else:
                (length,) = await reader.readexactly(1)
                host = (await reader.readexactly(length)).decode(errors="replace").lower()
            port = int.from_bytes(await reader.readexactly(2))
            await self._tunnel((host, port), reader, writer, _CONNECTED)

    async def _tunnel(
        self, target: Endpoint, reader: StreamReader, writer: StreamWriter, on_success: bytes = b""
    ) -> None:
        try:
            upstream_reader, upstream_writer = await self._dialer.connect(
                target, reader, lambda: writer.write(on_success)
            )
        except PullError as error:
            self.failures[target] = str(error)
            return
        except (OSError, EOFError, asyncio.LimitOverrunError):
            return
        # A proxy can refuse TLS to a port, and then carry plain HTTP to it.
        self.failures.pop(target, None)
        await asyncio.gather(
            self._copy(reader, upstream_writer), self._copy(upstream_reader, writer, counted=True)
        )

    async def _copy(self, reader: StreamReader, writer: StreamWriter, counted: bool = False) -> None:
        with closing(writer), suppress(OSError):
            while data := await reader.read(CHUNK):
                self.received += len(data) if counted else 0
                writer.write(data)
                await writer.drain()


def _loopback_address(host: str) -> str | None:
    """Return the host's address if Go would dial it directly, ignoring the proxy."""
    with suppress(ValueError):
        address = IPv4Address("127.0.0.1" if host == "localhost" else host)
        if address.is_loopback:
            return str(address)
    return None
