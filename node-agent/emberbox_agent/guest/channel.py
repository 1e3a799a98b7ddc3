"""Sends requests to a guest's init over vsock, and retries them across captures.

A capture resets vsock, and the host's end hears nothing, not even an end of file. So `suspend` drops every
connection before a capture, and requests wait for `resume` and are then sent again on new connections.
A request that times out is sent again too. Every request in the protocol is idempotent.
"""

import asyncio
import errno
import os
import socket
from collections.abc import Callable
from typing import NoReturn

from emberbox_agent.errors import AgentError
from emberbox_agent.guest import protocol
from emberbox_agent.guest.protocol import InitFeature, Op
from emberbox_agent.settings import Timeouts
from emberbox_api.status import Reason

_IDLE_LIMIT = 4
_SILENCE = 1 / 8
"""After this part of the handshake's time-out, a new connection may have been reset."""
_FIRST_BACKOFF, _MAX_BACKOFF = 0.005, 0.1

Request = tuple[Op, bytes]
_Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class GuestError(AgentError):
    """The guest is gone, does not answer, or broke the protocol."""

    def __init__(self, message: str) -> None:
        super().__init__(Reason.GUEST_UNRESPONSIVE, message)


class GuestTimeoutError(GuestError):
    """The VM is running, but its init does not answer."""


class RefusedError(GuestError):
    """The guest understood, and answered with an errno."""

    def __init__(self, op: Op, code: int) -> None:
        super().__init__(f"the guest refused {op.name}: {os.strerror(code & 0xFFFF)}")
        self.errno = code


class Channel:
    def __init__(self, dial: Callable[[], socket.socket], timeouts: Timeouts) -> None:
        self._dial = dial
        self._timeouts = timeouts
        self._idle: list[_Connection] = []
        self._writers: set[asyncio.StreamWriter] = set()
        self._usable = asyncio.Event()
        self._usable.set()
        self._epoch = 0
        """Rises at each `suspend`. A connection from an earlier epoch is dead."""
        self._closing_because: str | None = None
        self._closed_because: str | None = None
        self._closed = asyncio.Event()
        self._features: dict[InitFeature, bool] = {}

    def suspend(self) -> None:
        self._usable.clear()
        self._epoch += 1
        self._idle.clear()
        for writer in list(self._writers):
            self._drop(writer)

    def resume(self) -> None:
        self._usable.set()

    def close(self, because: str) -> None:
        """Fail all requests, present and future. Only the first cause is reported."""
        self._closed_because = self._closed_because or because
        self._closed.set()
        self.suspend()
        self.resume()

    async def fail_when_closed(self) -> NoReturn:
        """Wait until the VM ends, and raise. For callers that have no request in flight."""
        await self._closed.wait()
        assert self._closed_because
        raise GuestError(self._closed_because)

    async def has(self, feature: InitFeature) -> bool:
        """Whether the init has this feature. One from an earlier release's checkpoint may not."""
        if feature not in self._features:
            try:
                await self.call(Op.HAS, protocol.U32.pack(feature))
                self._features[feature] = True
            except RefusedError as refusal:
                if refusal.errno != errno.ENOSYS:
                    raise
                self._features[feature] = False
        return self._features[feature]

    async def call(
        self, op: Op, payload: bytes = b"", *, timeout: float = 0, may_wait: bool = False
    ) -> bytes:
        """Send a request and return its reply, retrying for `timeout` seconds.

        With `may_wait`, the request may block on a command for as long as init still answers handshakes."""
        (reply,) = await self.call_all(lambda: [(op, payload)], timeout, may_wait)
        if self._closing_because:
            raise GuestError(self._closing_because)
        if isinstance(reply, RefusedError):
            raise reply
        return reply

    async def call_last(self, op: Op, payload: bytes, because: str) -> None:
        """Every other call then fails, even one that is answered first: its reply may show the effects."""
        self._closing_because = because
        (reply,) = await self.call_all(lambda: [(op, payload)])
        if isinstance(reply, RefusedError):
            raise reply

    async def call_all(
        self,
        requests: Callable[[], list[Request]],
        timeout: float = 0,
        may_wait: bool = False,
        is_first: bool = False,
    ) -> list[bytes | RefusedError]:
        """In one round trip, and made anew for each try. Only the last may be one that waits.

        The first after a restore races the guest's reset of vsock, which can silence it at any point."""
        loop = asyncio.get_running_loop()
        timeout = timeout or self._timeouts.guest
        deadline, handshake, backoff = loop.time() + timeout, self._timeouts.handshake, _FIRST_BACKOFF
        while True:
            if self._closed_because:
                raise GuestError(self._closed_because)
            if not self._usable.is_set():
                await self._usable.wait()
                deadline = loop.time() + timeout
                continue
            epoch, connection = self._epoch, None
            try:
                connection = self._idle.pop() if self._idle else await self._connect(handshake, is_first)
                exchange = self._exchange_with_pings if is_first else _exchange
                async with asyncio.timeout(timeout if may_wait else max(handshake, timeout / 3)):
                    replies = await exchange(connection, requests())
            except (OSError, EOFError) as error:
                if (connection and may_wait) or epoch != self._epoch:
                    deadline = loop.time() + timeout
                elif loop.time() > deadline:
                    raise GuestTimeoutError(f"the guest's init has not answered for {timeout:g} s") from error
                if isinstance(error, TimeoutError):
                    handshake = max(self._timeouts.handshake, min(2 * handshake, deadline - loop.time()))
            else:
                if epoch == self._epoch and len(self._idle) < _IDLE_LIMIT:
                    self._idle.append(connection)
                    connection = None
                return replies
            finally:
                if connection:
                    self._drop(connection[1])
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, _MAX_BACKOFF)

    async def _connect(self, timeout: float, is_first: bool) -> _Connection:
        """Connect and say hello: just after a restore, a connection can be accepted and then go silent."""
        epoch = self._epoch
        reader, writer = await asyncio.open_unix_connection(sock=self._dial(), limit=protocol.CHUNK_LIMIT)
        self._writers.add(writer)
        try:
            if epoch != self._epoch:
                raise ConnectionResetError
            async with asyncio.timeout(timeout):
                writer.write(b"CONNECT %d\n" % protocol.VSOCK_PORT)
                async with asyncio.timeout(timeout * _SILENCE if is_first else None):
                    await reader.readuntil(b"\n")
                hello = await self._exchange_with_pings((reader, writer), [(Op.HELLO, b"")])
            if hello != [protocol.U32.pack(protocol.VERSION)]:
                raise GuestError(f"the guest's init does not speak protocol {protocol.VERSION}")
        except BaseException as error:
            self._drop(writer)
            if isinstance(error, asyncio.LimitOverrunError):
                raise GuestError("the VMM sent a malformed reply to a vsock request") from error
            raise
        return reader, writer

    async def _exchange_with_pings(
        self, connection: _Connection, requests: list[Request]
    ) -> list[bytes | RefusedError]:
        """A guest that has reset a connection says so only when more comes on it. Then the VMM closes it."""
        reader, writer = connection
        pings = answered = 0

        async def keep_pinging() -> None:
            nonlocal pings
            while True:
                await asyncio.sleep(self._timeouts.handshake * _SILENCE * 2**pings)
                writer.write(protocol.HEADER.pack(Op.HELLO, 0))
                pings += 1

        pinging = asyncio.create_task(keep_pinging())
        try:
            replies = await _exchange(connection, requests)
            while answered < pings:
                await _reply(reader, Op.HELLO)
                answered += 1
        finally:
            pinging.cancel()
        return replies

    def _drop(self, writer: asyncio.StreamWriter) -> None:
        self._writers.discard(writer)
        writer.transport.abort()


async def _exchange(connection: _Connection, requests: list[Request]) -> list[bytes | RefusedError]:
    reader, writer = connection
    writer.write(b"".join(protocol.HEADER.pack(op, len(payload)) + payload for op, payload in requests))
    return [await _reply(reader, op) for op, _ in requests]


async def _reply(reader: asyncio.StreamReader, op: Op) -> bytes | RefusedError:
    code, length = protocol.HEADER.unpack(await reader.readexactly(protocol.HEADER.size))
    if length > protocol.PAYLOAD_LIMIT:
        raise GuestError(
            f"the guest announced a reply of {length} bytes; the limit is {protocol.PAYLOAD_LIMIT}"
        )
    reply = await reader.readexactly(length)
    return RefusedError(op, code) if code else reply
