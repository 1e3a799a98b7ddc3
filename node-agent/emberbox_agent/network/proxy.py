"""A transparent proxy, for the domains in `allowOut` and the hosts of credentials.

It resolves the name that the guest asks for, and dials the result from the sandbox's namespace, so the node's
rules apply as they do to the sandbox's other connections. Plain HTTP, and TLS to a credential's host, are
parsed by the broker. All else is relayed unread.
"""

import asyncio
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from http import HTTPStatus
from ipaddress import IPv4Address

from pydantic import ValidationError

from emberbox_agent.broker.channel import Channel, Entry, Terms
from emberbox_agent.broker.errors import RefusedError
from emberbox_agent.network import sniff
from emberbox_agent.network.brokers import Brokers
from emberbox_agent.network.credentials import Credentials
from emberbox_agent.network.policy import Policy
from emberbox_agent.network.refusals import NOT_ALLOWED, Refusals
from emberbox_agent.network.resolver import Resolver, UnresolvedError
from emberbox_agent.network.rulesets import HTTP_PORT, TLS_PORT
from emberbox_api.schema import Model

_SNIFF_SECONDS = 60
"""A busy guest can connect long before it sends its first bytes."""
_BINDING_SECONDS = 30
_DIAL_SECONDS = 10
_ADDRESSES_TRIED = 3
_CHUNK = 64 << 10
_BROKER_MESSAGE_LIMIT = 32 << 10
_TLS_ACCESS_DENIED = bytes([21, 3, 3, 0, 2, 2, 49])
_RESET_ON_CLOSE, _ORDERLY_CLOSE = struct.pack("ii", 1, 0), struct.pack("ii", 0, 0)
_SO_ORIGINAL_DST = 80
_FROM_A_DIAL = (HTTPStatus.FORBIDDEN, HTTPStatus.BAD_GATEWAY)
"""Refusals with these statuses have been recorded already."""


class _FromBroker(Model):
    """A broker is trusted no more than the guests whose bytes it has parsed."""

    dial: str | None = None
    entry: Entry | None = None


@dataclass
class _Connection:
    guest: socket.socket
    port: int
    host: str | None = None
    addresses: set[IPv4Address] = field(default_factory=set)
    """Those of `host` that have been dialled for it."""

    @property
    def protocol(self) -> str:
        return {HTTP_PORT: "http", TLS_PORT: "tls"}.get(self.port, "tcp")


class Proxy:
    def __init__(
        self,
        policy: Callable[[], Policy],
        credentials: Callable[[], Credentials],
        resolver: Resolver,
        refusals: Refusals,
        brokers: Brokers,
        new_socket: Callable[[], socket.socket],
    ) -> None:
        self._policy = policy
        self._credentials = credentials
        self._resolver = resolver
        self._refusals = refusals
        self._brokers = brokers
        self._new_socket = new_socket
        self._open: dict[asyncio.Task[object], _Connection] = {}

    def close_forbidden(self) -> None:
        for task, connection in self._open.items():
            if not all(self._may_reach(connection, each) for each in connection.addresses):
                task.cancel()

    async def serve(self, guest: socket.socket) -> None:
        port, address = struct.unpack("!2xH4s8x", guest.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16))
        await self.serve_dialled(guest, IPv4Address(address), port)

    async def serve_dialled(self, guest: socket.socket, address: IPv4Address, port: int) -> None:
        task, credentials = asyncio.current_task(), self._credentials()
        assert task
        connection = self._open[task] = _Connection(guest, port)
        # A clean close would make a partial download look complete.
        guest.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        try:
            if port == HTTP_PORT:
                return await self._broker(connection, None)
            host = await self._sniff(guest) if port == TLS_PORT else credentials.host_at(address)
            if host and port == TLS_PORT and credentials.covers(host):
                return await self._broker(connection, await self._terms(host))
            with await self._dial(connection, host or "") as server:
                await _relay(guest, server)
        except RefusedError:
            if port != TLS_PORT:
                return None
            # Unread bytes would turn the close into a reset, which could overtake the alert.
            with suppress(BlockingIOError):
                guest.recv(sniff.LIMIT)
            await asyncio.get_running_loop().sock_sendall(guest, _TLS_ACCESS_DENIED)
        finally:
            del self._open[task]
        return guest.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _ORDERLY_CLOSE)

    async def _sniff(self, guest: socket.socket) -> str:
        try:
            async with asyncio.timeout(_SNIFF_SECONDS):
                return (await sniff.server_name(guest) or "").lower().removesuffix(".")
        except (TimeoutError, sniff.TooLongError) as error:
            limit = f"{_SNIFF_SECONDS} s" if isinstance(error, TimeoutError) else f"{sniff.LIMIT >> 10} KiB"
            self._refusals.record("tls", "with no name", f"the limit of {limit}")
            raise RefusedError(limit) from error

    async def _terms(self, host: str) -> Terms:
        try:
            async with asyncio.timeout(_BINDING_SECONDS):
                return await self._credentials().wait_for_terms(host)
        except TimeoutError as error:
            self._refusals.record("tls", host, "the broker, which has no credentials from the operator")
            raise RefusedError(host) from error

    async def _broker(self, connection: _Connection, terms: Terms | None) -> None:
        """Let the broker serve the guest. Dial for it, note what it did, and keep its terms current."""
        credentials, task, sent = self._credentials(), asyncio.current_task(), terms
        assert task

        def update() -> None:
            nonlocal sent
            if sent and (new := credentials.terms(sent.host)) != sent:
                with suppress(OSError):
                    # A stream that a revoked credential has opened must end too.
                    if new and _with_values(new) >= _with_values(sent):
                        channel.send({"terms": asdict(sent := new)})
                        return
                task.cancel()

        with self._brokers.hand_over(credentials.namespace, connection.guest) as channel:
            channel.send({"terms": terms and asdict(terms)})
            credentials.watchers.add(update)
            try:
                with suppress(ValidationError):
                    while data := (await channel.receive(_BROKER_MESSAGE_LIMIT, sockets=0))[0]:
                        await self._obey(_FromBroker.model_validate_json(data), channel, connection, terms)
            finally:
                credentials.watchers.remove(update)

    async def _obey(
        self, message: _FromBroker, channel: Channel, connection: _Connection, terms: Terms | None
    ) -> None:
        if message.entry and terms:
            self._credentials().audit.record(terms.host, message.entry)
        elif message.entry and message.entry.status not in _FROM_A_DIAL:
            self._refusals.record("http", message.entry.refusal, "the proxy")
        elif message.dial is not None:
            try:
                with await self._dial(connection, terms.host if terms else message.dial) as server:
                    channel.send({}, server)
            except RefusedError as refusal:
                channel.send({"why": str(refusal), "status": refusal.status})
        # A flood of messages must not hold up the node's other sandboxes.
        await asyncio.sleep(0)

    def _may_reach(self, connection: _Connection, address: IPv4Address) -> bool:
        policy, is_web = self._policy(), connection.port in (HTTP_PORT, TLS_PORT)
        return (is_web and policy.allows_host(connection.host or "")) or policy.permits(address)

    async def _dial(self, connection: _Connection, host: str) -> socket.socket:
        if host != connection.host:
            connection.host, connection.addresses = host, set()
        addresses: list[str] = []
        if self._policy().may_look_up(host):
            try:
                addresses, _ = await self._resolver.addresses(host, connection.protocol)
            except UnresolvedError as error:
                raise RefusedError(str(error), HTTPStatus.BAD_GATEWAY) from error
        if not (
            allowed := [each for each in map(IPv4Address, addresses) if self._may_reach(connection, each)]
        ):
            self._refusals.record(connection.protocol, host or "with no name", NOT_ALLOWED)
            raise RefusedError(f"{host or 'a request with no clear Host'} is not in allowOut")
        # Before the dial, so that a change of the rules meanwhile counts.
        connection.addresses.update(allowed := allowed[:_ADDRESSES_TRIED])
        for address in allowed:
            server = self._new_socket()
            try:
                async with asyncio.timeout(_DIAL_SECONDS):
                    await asyncio.get_running_loop().sock_connect(server, (str(address), connection.port))
                return server
            except BaseException as error:
                server.close()
                if not isinstance(error, OSError):
                    raise
        raise RefusedError(f"the node cannot connect to {host}", HTTPStatus.BAD_GATEWAY)


def _with_values(terms: Terms) -> set[str]:
    return {each.name for each in terms.bindings if each.value}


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
