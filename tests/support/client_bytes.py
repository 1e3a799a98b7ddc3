"""The first bytes that a TLS or HTTP client sends."""

import ssl
from contextlib import suppress

ACCESS_DENIED = bytes([21, 3, 3, 0, 2, 2, 49])


def client_hello(name):
    context, outgoing = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.check_hostname = False
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()


def get(host, path="/"):
    return f"GET {path} HTTP/1.0\r\nHost: {host}\r\n\r\n".encode()
