"""Reads the host name from a TLS client's first bytes, and leaves them unread."""

import socket
import ssl
from contextlib import suppress

from emberbox_agent.broker.channel import readable

LIMIT = 64 << 10


class TooLongError(Exception):
    pass


async def server_name(client: socket.socket) -> str | None:
    """Return the SNI. OpenSSL parses the ClientHello, however it is split, and then aborts the handshake."""
    names: list[str | None] = []

    def on_sni(_: object, name: str | None, __: object) -> int:
        names.append(name)
        return ssl.ALERT_DESCRIPTION_HANDSHAKE_FAILURE

    context, incoming, seen = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.MemoryBIO(), 0
    context.sni_callback = on_sni
    handshake = context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    with suppress(ssl.SSLError):
        while more := await _peek_past(client, seen):
            seen += incoming.write(more)
            with suppress(ssl.SSLWantReadError):
                handshake.do_handshake()
    return names[0] if names else None


async def _peek_past(client: socket.socket, seen: int) -> bytes:
    """Wait for more than `seen` bytes, and return the new ones. There are none if the client has finished."""
    if seen >= LIMIT:
        raise TooLongError
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, seen + 1)
    await readable(client)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
    return client.recv(LIMIT, socket.MSG_PEEK)[seen:]
