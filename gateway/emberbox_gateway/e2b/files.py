"""`/files`: uploading and downloading the content of a file, as a stream."""

import posixpath
import zlib
from collections.abc import AsyncIterator
from email.message import Message
from http import HTTPStatus

from aiohttp import BodyPartReader, hdrs, web
from aiohttp.http_exceptions import HttpProcessingError

from emberbox.errors import EmberboxError
from emberbox.streams import transfer, tree
from emberbox_api.kube import Json
from emberbox_api.streams import FileOp, Verb
from emberbox_gateway.e2b import errors
from emberbox_gateway.e2b.session import GuestSession
from emberbox_gateway.errors import HttpError

_HEADERS = {"Content-Type": "application/octet-stream", "X-Content-Type-Options": "nosniff"}
_FILE_LIMIT = 10_000
_METADATA = "x-metadata-"
_METADATA_LIMIT, _XATTR_OVERHEAD = 4000, 28
"""ext4 keeps all of a file's extended attributes in one block."""


async def download(
    session: GuestSession, request: web.Request, path: str | None = None
) -> web.StreamResponse:
    path = path or request.query.get("path", "")
    async with await session.files("download", path=path) as connection:
        pieces = await transfer.read_file(connection, path, lambda _: None)
        response = web.StreamResponse(headers=_HEADERS)
        try:
            await response.prepare(request)
            async for piece in pieces:
                await response.write(piece)
        except (EmberboxError, ConnectionError):
            # Abort, so that the client does not take half a file for a whole one.
            if request.transport:
                request.transport.abort()
        return response


async def upload(session: GuestSession, request: web.Request) -> web.StreamResponse:
    path, encoding = request.query.get("path", ""), request.headers.get(hdrs.CONTENT_ENCODING)
    is_form = request.content_type == "multipart/form-data"
    if encoding and (is_form or encoding != "gzip"):
        raise errors.unsupported("this Content-Encoding")
    metadata = _metadata_of(request)
    try:
        if not is_form:
            pieces = request.content.iter_chunked(tree.PIECE_LIMIT)
            return web.json_response(
                [await write(session, path, unzipped(pieces) if encoding else pieces, metadata)]
            )
        written: list[Json] = []
        async for part in await request.multipart():
            if not isinstance(part, BodyPartReader) or len(written) >= (1 if path else _FILE_LIMIT):
                raise ValueError(f"give one file with a path, or up to {_FILE_LIMIT} without")
            written.append(await write(session, path or _name_of(part), _pieces_of(part), metadata))
        return web.json_response(written)
    except (ValueError, zlib.error, HttpProcessingError) as error:
        raise HttpError(HTTPStatus.BAD_REQUEST, f"The upload is malformed: {error}") from error


async def write(
    session: GuestSession, path: str, pieces: AsyncIterator[bytes], metadata: Json | None = None
) -> Json:
    async with await session.files("upload", path=path) as connection:
        await connection.write(transfer.file_header())
        async for piece in pieces:
            if connection.ended:
                break
            if piece:
                await connection.write(tree.pack_piece(piece))
        await connection.write(tree.pack_piece(b""))
        await connection.close_stdin()
        await transfer.ToolOutput(connection).finish()
        path = posixpath.normpath((connection.opened and connection.opened.path) or path)
    if metadata:
        await session.file_op(Verb.SET_METADATA, str, 1, path=path, metadata=metadata)
    return {"name": posixpath.basename(path), "type": "file", "path": path, "metadata": metadata or {}}


def _metadata_of(request: web.Request) -> Json:
    headers = ((name.lower(), value) for name, value in request.headers.items())
    metadata = {name.removeprefix(_METADATA): value for name, value in headers if name.startswith(_METADATA)}
    if sum(len(name) + len(value) + _XATTR_OVERHEAD for name, value in metadata.items()) > _METADATA_LIMIT:
        raise HttpError(
            HTTPStatus.BAD_REQUEST,
            f"A file's metadata can take {_METADATA_LIMIT} bytes, with {_XATTR_OVERHEAD} more for each key.",
        )
    # Checked now, so that nothing is written if it is invalid.
    return FileOp(verb=Verb.SET_METADATA, metadata=metadata).metadata or {}


def _name_of(part: BodyPartReader) -> str:
    """Read the file name from the header itself, since aiohttp strips its leading slash."""
    header = Message()
    header[hdrs.CONTENT_DISPOSITION] = part.headers.get(hdrs.CONTENT_DISPOSITION, "")
    return str(header.get_param("filename", "", hdrs.CONTENT_DISPOSITION)).replace("%22", '"')


async def _pieces_of(part: BodyPartReader) -> AsyncIterator[bytes]:
    while not part.at_eof():
        data = await part.read_chunk(tree.PIECE_LIMIT // 2)
        for at in range(0, len(data), tree.PIECE_LIMIT):
            yield data[at : at + tree.PIECE_LIMIT]


async def unzipped(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    unzipper = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
    async for piece in pieces:
        while data := unzipper.decompress(piece, tree.PIECE_LIMIT):
            yield data
            piece = unzipper.unconsumed_tail
        if unzipper.unused_data:
            raise ValueError("something follows the gzip stream")
    if not unzipper.eof:
        raise ValueError("the gzip stream is cut short")
