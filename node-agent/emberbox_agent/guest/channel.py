"""Requests to a guest's init that outlast captures.

A capture resets vsock, and the host's end then hears nothing, not even an end of file. So the channel is
held for a capture: it drops its connections, and each request waits and is then sent again on a new one.
The protocol makes that safe. A request that goes unanswered for too long is sent again the same way.
"""

import asyncio
import errno
import os
import socket
from collections.abc import Callable
from typing import NoReturn

from emberbox_agent.errors import AgentError
from emberbox_agent.guest import protocol
from emberbox_agent.guest.protocol import Feature, Op
from emberbox_agent.settings import Timeouts
from emberbox_api.status import Reason

_IDLE_LIMIT = 4
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.1

_Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class GuestError(AgentError):
    """The guest is gone, silent or talking nonsense."""

    def __init__(self, message: str) -> None:
        super().__init__(Reason.GUEST_UNRESPONSIVE, message)


class SilenceError(GuestError):
    """The VM is there, and its init does not answer."""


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
        self._holds = 0
        self._closed_because: str | None = None
        self._closed = asyncio.Event()
        self._features: dict[Feature, bool] = {}

    def hold(self) -> None:
        self._usable.clear()
        self._holds += 1
        self._idle.clear()
        for writer in list(self._writers):
            self._drop(writer)

    def release(self) -> None:
        self._usable.set()

    def close(self, because: str) -> None:
        """Fail all requests, present and future. The first cause given is the one reported."""
        self._closed_because = self._closed_because or because
        self._closed.set()
        self.hold()
        self.release()

    async def fail_when_closed(self) -> NoReturn:
        """For those who have no request under way, and must hear of the VM's end all the same."""
        await self._closed.wait()
        assert self._closed_because
        raise GuestError(self._closed_because)

    async def has(self, feature: Feature) -> bool:
        """The init may come from a checkpoint of an earlier release."""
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
        self, op: Op, payload: bytes | Callable[[], bytes] = b"", *, within: float = 0, may_wait: bool = False
    ) -> bytes:
        """`may_wait` is for requests that wait on a command: those go on while init answers a handshake."""
        loop = asyncio.get_running_loop()
        within = within or self._timeouts.guest
        deadline, patience, pause = loop.time() + within, self._timeouts.handshake, _FIRST_PAUSE
        while True:
            if self._closed_because:
                raise GuestError(self._closed_because)
            if not self._usable.is_set():
                await self._usable.wait()
                deadline = loop.time() + within
                continue
            holds, connection = self._holds, None
            try:
                connection = self._idle.pop() if self._idle else await self._connect(patience)
                async with asyncio.timeout(within if may_wait else max(patience, within / 3)):
                    code, reply = await _exchange(connection, op, payload() if callable(payload) else payload)
            except (OSError, EOFError) as error:
                if (connection and may_wait) or holds != self._holds:
                    deadline = loop.time() + within
                elif loop.time() > deadline:
                    raise SilenceError(f"the guest's init has not answered for {within:g} s") from error
                if isinstance(error, TimeoutError):
                    patience = max(self._timeouts.handshake, min(2 * patience, deadline - loop.time()))
            else:
                if holds == self._holds and len(self._idle) < _IDLE_LIMIT:
                    self._idle.append(connection)
                    connection = None
                if code:
                    raise RefusedError(op, code)
                return reply
            finally:
                if connection:
                    self._drop(connection[1])
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _connect(self, patience: float) -> _Connection:
        """Just after a restore a connection can be accepted and then go silent, so each is tried first."""
        holds = self._holds
        reader, writer = await asyncio.open_unix_connection(sock=self._dial(), limit=protocol.CHUNK_LIMIT)
        self._writers.add(writer)
        try:
            if holds != self._holds:
                raise ConnectionResetError
            async with asyncio.timeout(patience):
                writer.write(b"CONNECT %d\n" % protocol.VSOCK_PORT)
                await reader.readuntil(b"\n")
                hello = await _exchange((reader, writer), Op.HELLO, b"")
            if hello != (0, protocol.U32.pack(protocol.VERSION)):
                raise GuestError(f"the guest's init does not speak protocol {protocol.VERSION}")
        except BaseException as error:
            self._drop(writer)
            if isinstance(error, asyncio.LimitOverrunError):
                raise GuestError("the VMM answered a vsock request with nonsense") from error
            raise
        return reader, writer

    def _drop(self, writer: asyncio.StreamWriter) -> None:
        self._writers.discard(writer)
        writer.transport.abort()


async def _exchange(connection: _Connection, op: Op, payload: bytes) -> tuple[int, bytes]:
    reader, writer = connection
    writer.write(protocol.HEADER.pack(op, len(payload)) + payload)
    code, length = protocol.HEADER.unpack(await reader.readexactly(protocol.HEADER.size))
    if length > protocol.PAYLOAD_LIMIT:
        raise GuestError(
            f"the guest announced a reply of {length} bytes; the limit is {protocol.PAYLOAD_LIMIT}"
        )
    return code, await reader.readexactly(length)
