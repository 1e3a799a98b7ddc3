"""Sniffs the host name from a client's first bytes: HTTP's Host header, or TLS's SNI."""

import re
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress

Read = Callable[[], Awaitable[bytes]]
"""Returns the next bytes. Raises at the end of the stream, or past the size limit."""

_REQUEST_LINE = re.compile(rb"[A-Z][-A-Z]* (/[!-~\x80-\xff]*|\*) HTTP/1\.[01]")
_FIELD = re.compile(rb"([-!#$%&'*+.^_`|~0-9A-Za-z]+):([^\0\r\n]*)")


async def http_host(read: Read) -> str | None:
    """Return the Host, or None if the request is so ambiguous that a server could read another."""
    head = b""
    while not re.search(rb"\n\r?\n", head):
        head += await read()
        if not head[:1].isupper():
            return None
    first, *lines = head.partition(b"\r\n\r\n")[0].split(b"\r\n")
    fields = [_FIELD.fullmatch(line) for line in lines]
    hosts = [field[2].strip() for field in fields if field and field[1].lower() == b"host"]
    if not _REQUEST_LINE.fullmatch(first) or not all(fields) or len(hosts) != 1:
        return None
    return hosts[0].decode(errors="replace").removesuffix(":80")


async def tls_server_name(read: Read) -> str | None:
    """Return the SNI. OpenSSL parses the ClientHello, however it is split, and then aborts the handshake."""
    names: list[str | None] = []

    def on_sni(_: object, name: str | None, __: object) -> int:
        names.append(name)
        return ssl.ALERT_DESCRIPTION_HANDSHAKE_FAILURE

    context, incoming = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.MemoryBIO()
    context.sni_callback = on_sni
    handshake = context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    with suppress(ssl.SSLError):
        while True:
            incoming.write(await read())
            with suppress(ssl.SSLWantReadError):
                handshake.do_handshake()
    return names[0] if names else None
