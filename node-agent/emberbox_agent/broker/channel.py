"""What the node agent and the broker say to each other. Each guest connection has a channel of its own."""

import asyncio
import json
import socket
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

MESSAGE_LIMIT = 400 << 10
TEXT_LIMIT = 300
"""For each text in an `Entry`."""

Json = dict[str, Any]


@dataclass(frozen=True)
class Route:
    methods: list[str] | None = None
    path_prefix: str | None = None


@dataclass(frozen=True)
class Binding:
    """A credential and its value, which is None while its Secret is missing."""

    name: str
    header: str
    placeholder: str | None = None
    value: str | None = field(default=None, repr=False)
    set_to: list[str] | None = None
    """The pieces of the header's text, between which the value goes."""
    allow: list[Route] | None = None
    models: list[str] | None = None


@dataclass(frozen=True)
class Terms:
    """All that applies to one host, for one sandbox."""

    host: str
    identity: str = field(repr=False)
    bindings: list[Binding]
    refusal: str | None = None
    """Why no request may be made."""
    models: list[str] | None = None
    """The namespace's limit."""

    @property
    def rules(self) -> object:
        return self.models, [(each.allow, each.models) for each in self.bindings]

    @classmethod
    def from_json(cls, fields: Json) -> Self:
        bindings = [
            Binding(**each | {"allow": each["allow"] and [Route(**route) for route in each["allow"]]})
            for each in fields["bindings"]
        ]
        return replace(cls(**fields), bindings=bindings)


@dataclass
class Entry:
    """One request, for the audit trail. Its status is 0 if the guest left before the answer."""

    method: str = ""
    path: str = ""
    status: int = 0
    model: str = ""
    credentials: str = ""
    refusal: str = ""


class Channel:
    """Carries JSON messages, each with up to two sockets. One task receives, and any can send."""

    def __init__(self, end: socket.socket) -> None:
        self._end = end
        self._waiting_for_room = asyncio.Lock()
        end.setblocking(False)
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, MESSAGE_LIMIT)

    @classmethod
    def pair(cls) -> tuple[Self, socket.socket]:
        """Return a channel, and the socket for its other end."""
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        return cls(ours), theirs

    def send(self, message: Json, *sockets: socket.socket) -> None:
        """Raises OSError if the other side has gone, or is far behind."""
        socket.send_fds(self._end, [json.dumps(message).encode()], [each.fileno() for each in sockets])

    async def receive(
        self, limit: int = MESSAGE_LIMIT, sockets: int = 2
    ) -> tuple[bytes, list[socket.socket]]:
        """The message is empty once the other side has closed."""
        while True:
            try:
                message, descriptors, _, _ = socket.recv_fds(self._end, limit, sockets)
                return message, [socket.socket(fileno=each) for each in descriptors]
            except BlockingIOError:
                await readable(self._end)

    async def wait_for_room(self) -> None:
        loop = asyncio.get_running_loop()
        async with self._waiting_for_room:
            await _ready(self._end, loop.add_writer, loop.remove_writer)

    def close(self) -> None:
        self._end.close()


async def readable(sock: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    await _ready(sock, loop.add_reader, loop.remove_reader)


async def _ready(sock: socket.socket, add: Callable[..., None], remove: Callable[[int], bool]) -> None:
    is_ready = asyncio.Event()
    add(descriptor := sock.fileno(), is_ready.set)
    try:
        await is_ready.wait()
    finally:
        remove(descriptor)
