"""The sockets of the DNS server and the proxy, in one VM's namespace.

While the agent is down nothing listens, so lookups and proxied connections are refused at once.
"""

import asyncio
import socket
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, suppress
from functools import partial

from emberbox_agent.network import namespace
from emberbox_agent.network.proxy import Proxy
from emberbox_agent.network.refusals import Refusals
from emberbox_agent.network.resolver import QUERY_LIMIT, Resolver
from emberbox_agent.network.rulesets import DNS_PORT, HTTP_PORT, TLS_PORT

CONNECTION_LIMIT = 256
_QUERY_SECONDS = 10
_QUERIES_PER_CONNECTION = 16
_ACCEPT_RETRY_SECONDS = 1

_Serve = Callable[[socket.socket], Coroutine[None, None, None]]


def new_socket(netns: int, kind: int = socket.SOCK_STREAM) -> socket.socket:
    with namespace.entered(netns):
        sock = socket.socket(socket.AF_INET, kind)
    sock.setblocking(False)
    return sock


class Listeners:
    def __init__(self, netns: int, resolver: Resolver, proxy: Proxy, refusals: Refusals) -> None:
        self._resolver = resolver
        self._refusals = refusals
        self._tasks: set[asyncio.Task[None]] = set()
        self._connections: set[socket.socket] = set()
        servers: dict[int, _Serve] = {DNS_PORT: self._serve_dns_tcp}
        servers |= dict.fromkeys((HTTP_PORT, TLS_PORT), proxy.serve)
        with ExitStack() as stack:
            udp = stack.enter_context(new_socket(netns, socket.SOCK_DGRAM))
            udp.bind((namespace.TAP_ADDRESS, DNS_PORT))
            listening = {port: stack.enter_context(new_socket(netns)) for port in servers}
            for port, each in listening.items():
                each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                each.bind((namespace.TAP_ADDRESS, port))
                each.listen(CONNECTION_LIMIT)
            self._sockets = stack.pop_all()
        self._start(self._serve_dns_udp(udp))
        for port, each in listening.items():
            self._start(self._accept(each, servers[port]))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._sockets.close()

    def _start(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _accept(self, listener: socket.socket, serve: _Serve) -> None:
        async def handle(connection: socket.socket) -> None:
            with suppress(OSError, EOFError):
                await serve(connection)

        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
                continue
            if len(self._connections) >= CONNECTION_LIMIT:
                address = "{}:{}".format(*listener.getsockname())
                self._refusals.record("tcp", address, f"the limit of {CONNECTION_LIMIT} at once")
                connection.close()
                continue
            self._connections.add(connection)
            self._start(handle(connection)).add_done_callback(partial(self._close_connection, connection))

    def _close_connection(self, connection: socket.socket, _: object) -> None:
        self._connections.remove(connection)
        connection.close()

    async def _serve_dns_udp(self, udp: socket.socket) -> None:
        async def answer(query: bytes, sender: tuple[str, int]) -> None:
            if response := await self._resolver.answer(query, over_udp=True):
                with suppress(OSError):
                    udp.sendto(response, sender)

        while True:
            self._start(answer(*await asyncio.get_running_loop().sock_recvfrom(udp, QUERY_LIMIT)))

    async def _serve_dns_tcp(self, guest: socket.socket) -> None:
        loop = asyncio.get_running_loop()

        async def read(length: int) -> bytes:
            data = b""
            while len(data) < length:
                if length > QUERY_LIMIT or not (chunk := await loop.sock_recv(guest, length - len(data))):
                    raise EOFError
                data += chunk
            return data

        for _ in range(_QUERIES_PER_CONNECTION):
            async with asyncio.timeout(_QUERY_SECONDS):
                query = await read(int.from_bytes(await read(2)))
            if not (response := await self._resolver.answer(query, over_udp=False)):
                return
            async with asyncio.timeout(_QUERY_SECONDS):
                await loop.sock_sendall(guest, len(response).to_bytes(2) + response)
