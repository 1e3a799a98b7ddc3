"""The name that a client asks for in its first bytes: the Host of HTTP, or the SNI of TLS."""

import re
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress

Read = Callable[[], Awaitable[bytes]]
"""Gives the next bytes, and raises if there are none or too many."""

_REQUEST_LINE = re.compile(rb"[A-Z][-A-Z]* (/[!-~\x80-\xff]*|\*) HTTP/1\.[01]")
_FIELD = re.compile(rb"([-!#$%&'*+.^_`|~0-9A-Za-z]+):([^\0\r\n]*)")


async def http_host(read: Read) -> str | None:
    """None also for a request that a server might take to be for another host than we do."""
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


async def server_name(read: Read) -> str | None:
    """OpenSSL reads the ClientHello, however it is split. The handshake gets no further."""
    names: list[str | None] = []

    def note(_: object, name: str | None, __: object) -> int:
        names.append(name)
        return ssl.ALERT_DESCRIPTION_HANDSHAKE_FAILURE

    context, incoming = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.MemoryBIO()
    context.sni_callback = note
    handshake = context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    with suppress(ssl.SSLError):
        while True:
            incoming.write(await read())
            with suppress(ssl.SSLWantReadError):
                handshake.do_handshake()
    return names[0] if names else None
