"""A minimal netlink client. Running `ip` would slow each VM's start, and importing pyroute2 the agent's."""

import os
import socket
import struct
from collections.abc import Iterator

DUMP = 0x300
CREATE = 0x600
"""NLM_F_CREATE | NLM_F_EXCL: fails if it exists."""

_HEADER = struct.Struct("IHHII")
_ATTRIBUTE = struct.Struct("HH")
_REQUEST_AND_ACKNOWLEDGE = 0x5
_ERROR, _DONE = 2, 3
_TYPE_MASK = 0x3FFF


def request(family: int, kind: int, flags: int, body: bytes) -> list[bytes]:
    """Send a request, and return the body of each reply."""
    replies: list[bytes] = []
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, family) as kernel:
        kernel.send(
            _HEADER.pack(_HEADER.size + len(body), kind, flags | _REQUEST_AND_ACKNOWLEDGE, 0, 0) + body
        )
        while True:
            for message_type, content in _split(kernel.recv(1 << 16), _HEADER):
                if message_type not in (_ERROR, _DONE):
                    replies.append(content)
                elif code := -struct.unpack_from("i", content)[0]:
                    raise OSError(code, os.strerror(code))
                else:
                    return replies


def attribute(kind: int, *parts: bytes) -> bytes:
    value = b"".join(parts)
    return _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value + bytes(-len(value) % 4)


def attributes(content: bytes) -> dict[int, bytes]:
    return {kind & _TYPE_MASK: value for kind, value in _split(content, _ATTRIBUTE)}


def _split(content: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    start = 0
    while start < len(content):
        length, kind = header.unpack_from(content, start)[:2]
        yield kind, content[start + header.size : start + length]
        start += length + -length % 4
