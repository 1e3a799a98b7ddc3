"""`/files`: what is in a file, streamed in either direction."""

import posixpath
import time
import zlib
from collections.abc import AsyncIterator
from email.message import Message
from http import HTTPStatus

from aiohttp import BodyPartReader, hdrs, web
from aiohttp.http_exceptions import HttpProcessingError

from emberbox import _tree
from emberbox._transfer import Answer
from emberbox.errors import EmberboxError
from emberbox_api.kube import Json
from emberbox_api.streams import KEEP_MODE
from emberbox_gateway.e2b import errors
from emberbox_gateway.e2b.visit import Visit
from emberbox_gateway.refusals import RefusalError

_HEADERS = {"Content-Type": "application/octet-stream", "X-Content-Type-Options": "nosniff"}
_FILE_LIMIT = 10_000


async def download(visit: Visit, request: web.Request) -> web.StreamResponse:
    path = request.query.get("path", "")
    async with await visit.files("download", path=path) as connection:
        unpacker = _tree.Unpacker((answer := Answer(connection)).read, lambda _: None)
        if (await unpacker.top()).kind != _tree.Kind.FILE:
            raise RefusalError(HTTPStatus.BAD_REQUEST, f"{path} is a directory.")
        response = web.StreamResponse(headers=_HEADERS)
        try:
            await response.prepare(request)
            while piece := await unpacker.piece():
                await response.write(piece)
            await answer.finish(lambda _: None)
        except (EmberboxError, ConnectionError):
            # So that half a file does not pass for a whole one.
            if request.transport:
                request.transport.abort()
        return response


async def upload(visit: Visit, request: web.Request) -> web.StreamResponse:
    path, encoding = request.query.get("path", ""), request.headers.get(hdrs.CONTENT_ENCODING)
    is_form = request.content_type == "multipart/form-data"
    if encoding and (is_form or encoding != "gzip"):
        raise errors.unsupported("this Content-Encoding")
    try:
        if not is_form:
            pieces = request.content.iter_chunked(_tree.PIECE_LIMIT)
            return web.json_response([await _write(visit, path, _unzipped(pieces) if encoding else pieces)])
        written: list[Json] = []
        async for part in await request.multipart():
            if not isinstance(part, BodyPartReader) or len(written) >= (1 if path else _FILE_LIMIT):
                raise ValueError(f"give one file with a path, or up to {_FILE_LIMIT} without")
            written.append(await _write(visit, path or _name_of(part), _pieces_of(part)))
        return web.json_response(written)
    except (ValueError, zlib.error, HttpProcessingError) as error:
        raise RefusalError(HTTPStatus.BAD_REQUEST, f"The upload is malformed: {error}") from error


async def _write(visit: Visit, path: str, pieces: AsyncIterator[bytes]) -> Json:
    async with await visit.files("upload", path=path) as connection:
        await connection.write(_tree.Entry(_tree.Kind.FILE, b"", KEEP_MODE, int(time.time())).pack())
        async for piece in pieces:
            if connection.ended:
                break
            if piece:
                await connection.write(_tree.pack_piece(piece))
        await connection.write(_tree.pack_piece(b""))
        await connection.close_stdin()
        await Answer(connection).finish(lambda _: None)
        path = posixpath.normpath((connection.opened and connection.opened.path) or path)
    return {"name": posixpath.basename(path), "type": "file", "path": path}


def _name_of(part: BodyPartReader) -> str:
    """From the header itself, since aiohttp takes the leading slash off."""
    header = Message()
    header[hdrs.CONTENT_DISPOSITION] = part.headers.get(hdrs.CONTENT_DISPOSITION, "")
    return str(header.get_param("filename", "", hdrs.CONTENT_DISPOSITION)).replace("%22", '"')


async def _pieces_of(part: BodyPartReader) -> AsyncIterator[bytes]:
    while not part.at_eof():
        data = await part.read_chunk(_tree.PIECE_LIMIT // 2)
        for at in range(0, len(data), _tree.PIECE_LIMIT):
            yield data[at : at + _tree.PIECE_LIMIT]


async def _unzipped(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    unzipper = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
    async for piece in pieces:
        while data := unzipper.decompress(piece, _tree.PIECE_LIMIT):
            yield data
            piece = unzipper.unconsumed_tail
        if unzipper.unused_data:
            raise ValueError("something follows the gzip stream")
    if not unzipper.eof:
        raise ValueError("the gzip stream is cut short")
