"""A transparent proxy for HTTP and TLS to the domains in `allowOut`.

It ignores the address that the guest dialled: it sniffs the name, resolves it, and dials the result. It dials
from the sandbox's namespace, so the node's rules apply as they do to the sandbox's other connections.
"""

import asyncio
import socket
import struct
from collections.abc import Callable
from ipaddress import IPv4Address

from emberbox_agent.network import sniff
from emberbox_agent.network.policy import Policy
from emberbox_agent.network.refusals import NOT_ALLOWED, Refusals
from emberbox_agent.network.resolver import Resolver, UnresolvedError
from emberbox_agent.network.rulesets import TLS_PORT

_SNIFF_LIMIT = 64 << 10
_SNIFF_SECONDS = 10
_DIAL_SECONDS = 10
_ADDRESSES_TRIED = 3
_CHUNK = 64 << 10
_TLS_ACCESS_DENIED = bytes([21, 3, 3, 0, 2, 2, 49])
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class _RefusedError(Exception):
    def __init__(self, status: str, why: str) -> None:
        super().__init__(why)
        self.status = status


class Proxy:
    def __init__(
        self,
        policy: Callable[[], Policy],
        resolver: Resolver,
        refusals: Refusals,
        new_socket: Callable[[], socket.socket],
    ) -> None:
        self._policy = policy
        self._resolver = resolver
        self._refusals = refusals
        self._new_socket = new_socket
        self._open: dict[asyncio.Task[object], tuple[str, IPv4Address | None]] = {}

    def close_forbidden(self) -> None:
        policy = self._policy()
        for task, (host, address) in self._open.items():
            if not policy.allows_host(host) and not (address and policy.permits(address)):
                task.cancel()

    async def serve(self, guest: socket.socket, port: int) -> None:
        loop, task, head = asyncio.get_running_loop(), asyncio.current_task(), bytearray()
        assert task
        try:
            self._open[task] = (host := await self._sniff_host(guest, port, head)), None
            with await self._dial(host, port) as server:
                self._open[task] = host, IPv4Address(server.getpeername()[0])
                await loop.sock_sendall(server, head)
                await _relay(guest, server)
        except _RefusedError as refusal:
            await loop.sock_sendall(guest, _TLS_ACCESS_DENIED if port == TLS_PORT else _http_error(refusal))
        except BaseException:
            # Reset, since a clean close would make a partial download look complete.
            guest.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            raise
        finally:
            self._open.pop(task, None)

    async def _sniff_host(self, guest: socket.socket, port: int, head: bytearray) -> str:
        """Read the client's first bytes into `head`, and return their host name if the policy allows it."""

        async def read() -> bytes:
            if len(head) == _SNIFF_LIMIT:
                raise self._over_limit(port, f"{_SNIFF_LIMIT >> 10} KiB")
            chunk = await asyncio.get_running_loop().sock_recv(guest, _SNIFF_LIMIT - len(head))
            if not chunk:
                raise EOFError
            head.extend(chunk)
            return chunk

        try:
            async with asyncio.timeout(_SNIFF_SECONDS):
                name = await (sniff.tls_server_name if port == TLS_PORT else sniff.http_host)(read)
        except EOFError:
            name = None
        except TimeoutError:
            raise self._over_limit(port, f"{_SNIFF_SECONDS} s") from None
        if not self._policy().allows_host(host := (name or "").lower().removesuffix(".")):
            self._refusals.record(_protocol(port), host or "with no name", NOT_ALLOWED)
            raise _RefusedError(
                "403 Forbidden", f"{host or 'a request with no clear Host'} is not in allowOut"
            )
        return host

    def _over_limit(self, port: int, limit: str) -> _RefusedError:
        self._refusals.record(_protocol(port), "with no name", f"the limit of {limit}")
        return _RefusedError("403 Forbidden", f"the request's head has not ended within {limit}")

    async def _dial(self, host: str, port: int) -> socket.socket:
        try:
            addresses, _ = await self._resolver.addresses(host, _protocol(port))
        except UnresolvedError as error:
            raise _RefusedError("502 Bad Gateway", str(error)) from error
        for address in addresses[:_ADDRESSES_TRIED]:
            server = self._new_socket()
            try:
                async with asyncio.timeout(_DIAL_SECONDS):
                    await asyncio.get_running_loop().sock_connect(server, (address, port))
                return server
            except BaseException as error:
                server.close()
                if not isinstance(error, OSError):
                    raise
        raise _RefusedError("502 Bad Gateway", f"the node cannot connect to {host}")


def _protocol(port: int) -> str:
    return "tls" if port == TLS_PORT else "http"


def _http_error(refusal: _RefusedError) -> bytes:
    body = f"Emberbox: {refusal}\n".encode()
    head = f"HTTP/1.1 {refusal.status}\r\nContent-Type: text/plain\r\nContent-Length: {len(body)}\r\n"
    return f"{head}Connection: close\r\n\r\n".encode() + body


async def _relay(one: socket.socket, other: socket.socket) -> None:
    directions = [asyncio.create_task(_copy(one, other)), asyncio.create_task(_copy(other, one))]
    try:
        await asyncio.gather(*directions)
    finally:
        for direction in directions:
            direction.cancel()
        await asyncio.wait(directions)


async def _copy(source: socket.socket, target: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    target.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    while chunk := await loop.sock_recv(source, _CHUNK):
        await loop.sock_sendall(target, chunk)
        # Neither call yields while there is data, and the node's other sandboxes share this loop.
        await asyncio.sleep(0)
    target.shutdown(socket.SHUT_WR)
