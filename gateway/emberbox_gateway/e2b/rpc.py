"""As much of the Connect protocol as SDKs use: JSON over HTTP/1.1, uncompressed.

A stream is a series of envelopes, each with flags and a length. The server's last says how the stream ended.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable
from contextlib import suppress
from http import HTTPStatus
from struct import Struct
from typing import TypeVar

from aiohttp import web

from emberbox_api.kube import Json
from emberbox_gateway.e2b import bodies, errors
from emberbox_gateway.e2b.bodies import Body
from emberbox_gateway.errors import HttpError

STREAM_TYPE = "application/connect+json"
MESSAGE_LIMIT = 8 << 20

_ENVELOPE = Struct(">BI")
_END = 2
_KEEPALIVE_SECONDS = 30

_Result = TypeVar("_Result")


class Call:
    def __init__(self, request: web.Request) -> None:
        self.request = request
        self.is_stream = request.content_type == STREAM_TYPE
        self._stream = web.StreamResponse(headers={"Content-Type": STREAM_TYPE, "X-Accel-Buffering": "no"})

    @property
    def timeout(self) -> float | None:
        given = self.request.headers.get("Connect-Timeout-Ms", "")
        return float(given) / 1000 or None if given.isdecimal() else None

    async def message(self, model: type[Body]) -> Body:
        if not self.is_stream:
            return await bodies.read(self.request, model, MESSAGE_LIMIT)
        async for first in self.messages(model):
            return first
        raise HttpError(HTTPStatus.BAD_REQUEST, "The request has no message.")

    async def messages(self, model: type[Body]) -> AsyncIterator[Body]:
        content = self.request.content
        try:
            while first := await content.read(1):
                flags, length = _ENVELOPE.unpack(first + await content.readexactly(_ENVELOPE.size - 1))
                if flags:
                    raise errors.unsupported("compressed messages")
                bodies.require_within(length, MESSAGE_LIMIT)
                yield bodies.parse(await content.readexactly(length), model)
        except asyncio.IncompleteReadError as error:
            raise HttpError(HTTPStatus.BAD_REQUEST, "The request ends inside a message.") from error

    async def send(self, message: Json, flags: int = 0) -> None:
        await self._stream.prepare(self.request)
        data = json.dumps(message).encode()
        await self._stream.write(_ENVELOPE.pack(flags, len(data)) + data)

    async def with_keepalive(self, keepalive: Json, work: Awaitable[_Result]) -> _Result:
        """Await `work`, and send keepalives meanwhile, so that no proxy closes a quiet stream."""
        task = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([task], timeout=_KEEPALIVE_SECONDS))[0]:
                await self.send(keepalive)
            return task.result()
        finally:
            task.cancel()

    async def finish(self, outcome: Json | Exception | None) -> web.StreamResponse:
        if not self.is_stream:
            return (
                errors.response(outcome, is_connect=True)
                if isinstance(outcome, Exception)
                else web.json_response(outcome or {})
            )
        with suppress(ConnectionError):
            if isinstance(outcome, dict):
                await self.send(outcome)
            await self.send(
                {"error": errors.as_connect_json(outcome)} if isinstance(outcome, Exception) else {}, _END
            )
        return self._stream
