"""Turns a server's response into what the guest may see."""

import zlib
from collections.abc import AsyncIterator
from http import HTTPStatus

import h11

from emberbox_agent.broker import rules
from emberbox_agent.broker.errors import RefusedError
from emberbox_agent.broker.masking import mask
from emberbox_agent.broker.rules import Headers
from emberbox_agent.broker.stream import CHUNK, Http1

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_WITHOUT_BODY = (HTTPStatus.SWITCHING_PROTOCOLS, HTTPStatus.NO_CONTENT, HTTPStatus.NOT_MODIFIED)


def head_for_guest(
    response: h11.Response | h11.InformationalResponse, request: h11.Request, values: set[bytes]
) -> tuple[Headers, bool]:
    """Return the headers, and whether the body must be decompressed before it can be masked."""
    encodings = [text.lower() for name, text in response.headers if name == b"content-encoding"]
    has_body = request.method != b"HEAD" and response.status_code not in _WITHOUT_BODY
    is_compressed = bool(values) and has_body and encodings not in ([], [b"identity"])
    if is_compressed and encodings not in ([b"gzip"], [b"deflate"]):
        why = "the server's answer has an encoding in which a credential could not be masked"
        raise RefusedError(why, HTTPStatus.BAD_GATEWAY)
    dropped = {b"alt-svc", b"transfer-encoding"}
    if is_compressed:
        dropped |= {b"content-encoding", b"content-length"}
    if b"transfer-encoding" in dict(response.headers):
        dropped.add(b"content-length")
    kept = rules.without(response.headers.raw_items(), dropped)
    return [(mask(name, values), mask(text, values)) for name, text in kept], is_compressed


async def body(server: Http1, is_compressed: bool) -> AsyncIterator[bytes]:
    """Yield the body as it arrives, in pieces of a bounded size."""
    inflater, is_whole = zlib.decompressobj(_GZIP_OR_ZLIB), True
    while isinstance(event := await server.receive(), h11.Data):
        data = bytes(event.data)
        if not is_compressed:
            yield data
            continue
        try:
            while (piece := inflater.decompress(data, CHUNK)) or data:
                data, is_whole = inflater.unused_data or inflater.unconsumed_tail, inflater.eof
                if is_whole:
                    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
                yield piece
        except zlib.error as error:
            raise ConnectionError from error
    if not is_whole:
        raise ConnectionError
