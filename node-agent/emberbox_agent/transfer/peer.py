"""Reads another node's checkpoint with a ticket."""

import http.client
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus

import zstandard

from emberbox_agent import metrics
from emberbox_agent.errors import AgentError
from emberbox_agent.settings import Settings
from emberbox_agent.store.chunks import CHUNK, ChunkSource
from emberbox_agent.transfer import protocol
from emberbox_agent.transfer.remote import Older, Remote
from emberbox_api.status import Reason
from emberbox_node import tls
from emberbox_node.tickets import Ticket

_WINDOW_LIMIT = 8 << 20
_REFUSAL_LIMIT = 200
_SLOWEST_RATE = 16 << 10


class Peer(Remote):
    def __init__(self, ticket: Ticket, settings: Settings) -> None:
        super().__init__()
        self.name = ticket.node
        self._ticket = ticket
        self._settings = settings
        self._connection: http.client.HTTPConnection | None = None

    def cancel(self) -> None:
        super().cancel()
        if self._connection and (connected := self._connection.sock):
            with suppress(OSError):
                socket.socket.shutdown(connected, socket.SHUT_RDWR)

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def small_file(self, name: str) -> bytes:
        content = bytearray()
        with self._translated_errors(), self._request("GET", name) as response:
            body = _Body(response, self._settings.timeouts.peer)
            while piece := body.read(CHUNK):
                content += piece
                if len(content) > protocol.SMALL_FILE_LIMIT:
                    raise self._failure(f"its {name} has more than {protocol.SMALL_FILE_LIMIT} bytes")
            if response.length:
                raise self._failure("its answer ended early")
        return bytes(content)

    def file(self, name: str, older: Older = lambda _: None) -> ChunkSource:
        return _RemoteFile(self, name, older)

    def read_chunks(self, name: str, indexes: Sequence[int], older: Older) -> Iterator[bytes]:
        wants = b"".join(protocol.want(index, older(index)) for index in indexes)
        with self._translated_errors():
            response = self._request("POST", name, wants)
            body = _Body(response, self._settings.timeouts.peer)
            decompressor = zstandard.ZstdDecompressor(max_window_size=_WINDOW_LIMIT)
            stream = decompressor.stream_reader(body)  # type: ignore[arg-type]

            def read(count: int) -> bytes:
                if len(content := stream.read(count)) != count:
                    raise http.client.HTTPException("its answer ended early")
                return content

            for index in indexes:
                yield protocol.read_answer(read, lambda: older(index))  # noqa: B023
            # Only an answer that has been read to its end leaves the connection usable.
            response.read(_REFUSAL_LIMIT)

    def _request(self, method: str, name: str, body: bytes | None = None) -> http.client.HTTPResponse:
        self.require_open()
        if not self._connection or not self._connection.sock:
            self._connection = self._connect()
        headers = {"Authorization": f"Bearer {self._ticket.token}"}
        self._connection.request(method, protocol.FILES + name, body, headers)
        response = self._connection.getresponse()
        if response.status != HTTPStatus.OK:
            raise self._failure(f"it answered {response.read(_REFUSAL_LIMIT).decode(errors='replace')!r}")
        return response

    def _connect(self) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(self._ticket.address, timeout=self._settings.timeouts.peer)
        connection.connect()
        context = tls.client_context(self._settings.identity)
        connection.sock = context.wrap_socket(connection.sock, server_hostname=self._ticket.server_name)
        return connection

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, http.client.HTTPException, zstandard.ZstdError) as error:
            raise self._failure(str(error) or repr(error)) from error

    def _failure(self, why: str) -> AgentError:
        message = f"The transfer from {self.name} at {self._ticket.address} failed: {why}."
        return AgentError(Reason.TRANSFER_FAILED, message)


@dataclass(frozen=True)
class _RemoteFile:
    peer: Peer
    name: str
    older: Older

    def read(self, indexes: Sequence[int]) -> Iterator[bytes]:
        for start in range(0, len(indexes), protocol.WANT_LIMIT):
            batch = indexes[start : start + protocol.WANT_LIMIT]
            yield from self.peer.read_chunks(self.name, batch, self.older)


class _Body:
    """An answer's body. A peer that only trickles it would hold a turn to import for ever."""

    def __init__(self, response: http.client.HTTPResponse, timeout: float) -> None:
        self._response = response
        self._seconds_left = timeout

    def read(self, count: int) -> bytes:
        """Return what has come, up to `count` bytes."""
        began = time.monotonic()
        content = self._response.read1(count)
        self._seconds_left += len(content) / _SLOWEST_RATE - (time.monotonic() - began)
        if self._seconds_left < 0:
            raise TimeoutError(f"it sends less than {_SLOWEST_RATE} bytes a second")
        metrics.TRANSFERRED.labels("received").inc(len(content))
        return content
