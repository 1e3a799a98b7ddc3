"""Checks each connection of a pull, then makes it directly or through the administrator's HTTP proxy.

An HTTP proxy resolves names itself, and could get an internal address where we got a public one. So it is
given the address that we checked, unless the host is trusted or matches `images.proxyResolves`.
"""

import asyncio
import base64
import os
import re
import socket
import ssl
from asyncio import StreamReader, StreamWriter
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import cache

from yarl import URL

from emberbox_agent.images import addresses
from emberbox_agent.images.addresses import Endpoint
from emberbox_agent.images.errors import PullError
from emberbox_api.proxies import proxy_for

CHUNK = 1 << 18
_CONNECT_SECONDS = 10
_TLS_HANDSHAKE = b"\x16"
_END_OF_HEAD = b"\r\n\r\n"
_DOMAIN = r"([-_a-z0-9]+\.)+[a-z][-a-z0-9]*"
_ADVICE = "If it is public, an administrator can list it in the node agent's images.proxyResolves"

Streams = tuple[StreamReader, StreamWriter]


class Dialer:
    def __init__(self, trusted: set[Endpoint], proxy_resolves: Sequence[str]) -> None:
        self._trusted = trusted
        self._proxy_resolves = proxy_resolves

    async def connect(self, target: Endpoint, client: StreamReader, accept: Callable[[], None]) -> Streams:
        """Connect to the target. `accept` tells the client to begin; what is read from it is forwarded."""
        (host, port), authority = target, _authority(*target)
        try:
            https_proxy, http_proxy = proxy_for(f"https://{authority}"), proxy_for(f"http://{authority}")
        except ValueError as error:
            raise PullError(f"the node cannot connect to {host}:{port}: {error}") from error
        if not https_proxy and not http_proxy:
            streams = await self._connect_directly(target)
            accept()
            return streams
        destination = host if self._proxy_may_resolve(target) else await self._address_for_proxy(target)
        # Only the client's first byte shows whether the HTTP or the HTTPS proxy applies.
        accept()
        first = await client.readexactly(1)
        if not (proxy := https_proxy if first == _TLS_HANDSHAKE else http_proxy):
            streams = await self._connect_directly(target)
        elif first == _TLS_HANDSHAKE:
            streams = await _tunnel(proxy, target, destination)
        else:
            first = _proxy_request(first + await client.readuntil(_END_OF_HEAD), proxy, (destination, port))
            streams = await _open_proxy(proxy)
        streams[1].write(first)
        return streams

    def _proxy_may_resolve(self, target: Endpoint) -> bool:
        host, _ = target
        is_matched = any(fnmatchcase(host, pattern) for pattern in self._proxy_resolves)
        return target in self._trusted or (is_matched and bool(re.fullmatch(_DOMAIN, host)))

    async def _address_for_proxy(self, target: Endpoint) -> str:
        """Prefer IPv4, since the proxy may have no IPv6."""
        return min(await self._resolve(target, f". {_ADVICE}"), key=lambda address: ":" in address)

    async def _connect_directly(self, target: Endpoint) -> Streams:
        why = ""
        for address in await self._resolve(target):
            try:
                async with asyncio.timeout(_CONNECT_SECONDS):
                    return await asyncio.open_connection(address, target[1], limit=CHUNK)
            except OSError as error:
                why = _cause(error)
        raise PullError(f"the node cannot connect to {_authority(*target)}: {why}")

    async def _resolve(self, target: Endpoint, advice: str = "") -> list[str]:
        """Resolve the host, and refuse it if it is not trusted and has any address that is not public."""
        host, port = target
        try:
            answers = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise PullError(f"the node cannot resolve {host}: {error}{advice}") from error
        candidates = [str(answer[4][0]) for answer in answers]
        if target not in self._trusted:
            for kind in filter(None, map(addresses.why_refused, candidates)):
                raise PullError(untrusted_host_message(f"{host}:{port}", kind))
        return candidates


def untrusted_host_message(host: str, kind: str) -> str:
    return (
        f"{host} is {kind}, so an administrator must first list it in the node agent's images.internalHosts"
    )


@cache
def tls_context(*, verify: bool) -> ssl.SSLContext:
    """Call this in a thread: it reads the CA files."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if verify:
        context.load_default_certs()
    else:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


async def _open_proxy(proxy: URL) -> Streams:
    """Connect to the HTTP proxy. Tenants read the errors, so they leave out its URL."""
    context = await asyncio.to_thread(tls_context, verify=True) if proxy.scheme == "https" else None
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            return await asyncio.open_connection(proxy.host, proxy.port, ssl=context, limit=CHUNK)
    except OSError as error:
        raise PullError(f"the node cannot connect to its proxy: {_cause(error)}") from error


async def _tunnel(proxy: URL, target: Endpoint, destination: str) -> Streams:
    (host, port), (reader, writer) = target, await _open_proxy(proxy)
    authority = _authority(destination, port)
    try:
        writer.write(
            f"CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n{_auth_header(proxy)}\r\n".encode()
        )
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                response = re.match(rb"HTTP/1\.\d (\d{3})", await reader.readuntil(_END_OF_HEAD))
        except (OSError, EOFError, asyncio.LimitOverrunError):
            response = None
        if not response:
            raise PullError(f"the node's proxy gave no answer for {host}:{port}")
        if (status := int(response[1])) == 407:
            raise PullError("the node's proxy did not accept its login (HTTP 407)")
        if status // 100 != 2:
            advice = f", which it was given as {authority}. {_ADVICE}" if destination != host else ""
            raise PullError(f"the node's proxy answered {status} for {host}:{port}{advice}")
    except BaseException:
        writer.close()
        raise
    return reader, writer


def _proxy_request(head: bytes, proxy: URL, destination: Endpoint) -> bytes:
    """Rewrite a plain HTTP request for the proxy, since proxies often allow CONNECT only to port 443.

    The request closes the connection, so no later one needs rewriting."""
    request, *headers = head.removesuffix(_END_OF_HEAD).split(b"\r\n")
    request = request.replace(b" /", f" http://{_authority(*destination)}/".encode(), 1)
    kept = (each for each in headers if not each.lower().startswith(b"connection:"))
    return b"\r\n".join((request, *kept, f"{_auth_header(proxy)}Connection: close".encode())) + _END_OF_HEAD


def _auth_header(proxy: URL) -> str:
    if proxy.user is None:
        return ""
    pair = base64.b64encode(f"{proxy.user}:{proxy.password or ''}".encode()).decode()
    return f"Proxy-Authorization: Basic {pair}\r\n"


def _authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _cause(error: OSError) -> str:
    if isinstance(error, TimeoutError):
        return f"no answer in {_CONNECT_SECONDS} s"
    if isinstance(error, ssl.SSLError):
        return str(error.reason)
    if error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return error.strerror or "no address answers"
