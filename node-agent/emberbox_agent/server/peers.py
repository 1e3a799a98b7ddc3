"""The port on which other nodes read checkpoints. It can change nothing, and serves only tickets."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

import zstandard
from aiohttp import web

from emberbox_agent import metrics
from emberbox_agent.store import durable
from emberbox_agent.store.chunks import CHUNK
from emberbox_agent.transfer import protocol
from emberbox_agent.transfer.grants import Grants, Readable

_PIECE = 16 * protocol.WANT.size
"""The wants that are answered at once, which bounds the memory for each reader."""


class PeerServer:
    def __init__(self, grants: Grants, bytes_per_second: int) -> None:
        self._grants = grants
        self._rate = bytes_per_second
        self._link_is_free_at = 0.0

    def application(self) -> web.Application:
        app = web.Application(client_max_size=protocol.WANT_LIMIT * protocol.WANT.size + 1)
        app.router.add_get(protocol.FILES + "{name}", self._send_small_file)
        app.router.add_post(protocol.FILES + "{name}", self._send_chunks)
        return app

    async def _send_small_file(self, request: web.Request) -> web.Response:
        readable, name = self._readable(request), request.match_info["name"]
        if (content := readable.small_files.get(name)) is None:
            raise web.HTTPNotFound(text="the ticket names no such file")
        if isinstance(content, Path):
            content = await asyncio.to_thread(durable.read, _existing(content))
        await self._pace(len(content))
        return web.Response(body=content)

    async def _send_chunks(self, request: web.Request) -> web.StreamResponse:
        path = _path(self._readable(request), request.match_info["name"])
        if len(wants := await request.read()) % protocol.WANT.size:
            raise web.HTTPBadRequest(text="the list of chunks is malformed")
        response, compressor = web.StreamResponse(), zstandard.ZstdCompressor(level=1).compressobj()

        def compress(start: int) -> bytes:
            # Opened here, so that a cancelled request cannot close it under the thread.
            with durable.opened(path) as fd:
                answers = [
                    protocol.answer(os.pread(fd, CHUNK, index * CHUNK), sums if has_older else None)
                    for index, has_older, *sums in protocol.WANT.iter_unpack(wants[start : start + _PIECE])
                ]
            is_last = start + _PIECE >= len(wants)
            mode = zstandard.COMPRESSOBJ_FLUSH_FINISH if is_last else zstandard.COMPRESSOBJ_FLUSH_BLOCK
            return compressor.compress(b"".join(answers)) + compressor.flush(mode)

        # If the file or the reader goes, the answer ends early, and the reader reports that.
        with suppress(OSError):
            await response.prepare(request)
            for start in range(0, len(wants), _PIECE):
                piece = await asyncio.to_thread(compress, start)
                await self._pace(len(piece))
                await response.write(piece)
        return response

    def _readable(self, request: web.Request) -> Readable:
        readable = self._grants.find(request.headers.get("Authorization", "").removeprefix("Bearer "))
        if not readable:
            raise web.HTTPForbidden(text="this node has issued no such ticket")
        if readable.has_expired:
            raise web.HTTPForbidden(text="the ticket has expired")
        return readable

    async def _pace(self, count: int) -> None:
        """Wait for this many bytes' turn. All readers share the rate."""
        now = asyncio.get_running_loop().time()
        turn = max(self._link_is_free_at, now)
        self._link_is_free_at = turn + count / self._rate
        await asyncio.sleep(turn - now)
        metrics.TRANSFERRED.labels("sent").inc(count)


def _path(readable: Readable, name: str) -> Path:
    if not (path := readable.files.get(name)):
        raise web.HTTPNotFound(text="the ticket names no such file")
    return _existing(path)


def _existing(path: Path) -> Path:
    if not path.exists():
        raise web.HTTPGone(text="this node no longer has the checkpoint")
    return path
