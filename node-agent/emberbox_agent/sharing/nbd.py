"""The kernel's network block devices, through generic netlink. Each is read-only, and outlasts its server."""

import os
import socket
import struct
from contextlib import suppress
from enum import IntEnum
from pathlib import Path

from emberbox_node import netlink
from emberbox_node.netlink import attribute

BLOCK = 4096

_GENERIC, _CONTROL, _GET_FAMILY, _FAMILY_ID, _FAMILY_NAME = 16, 16, 3, 1, 2
_CONNECT, _DISCONNECT, _RECONFIGURE = 1, 2, 3
_NESTED, _READ_ONLY = 0x8000, 0b11
_U32, _U64 = struct.Struct("I").pack, struct.Struct("Q").pack
_RESEND_SECONDS = 10
"""A read that has had no answer by then is sent again, to a new server."""
_FOR_EVER = 10 * 365 * 86400
"""How long reads wait for a new server, before they would fail."""


class _Field(IntEnum):
    INDEX = 1
    SIZE = 2
    BLOCK_SIZE = 3
    TIMEOUT = 4
    SERVER_FLAGS = 5
    SOCKETS = 7
    DEAD_CONNECTION_TIMEOUT = 8
    BACKEND = 10


def is_loaded() -> bool:
    with suppress(OSError):
        return bool(_family())
    return False


def find(backend: str) -> int | None:
    """Return the index of the device that was connected under this name."""
    for path in Path("/sys/block").glob("nbd*/backend"):
        with suppress(OSError):
            if path.read_text().strip() == backend:
                return int(path.parent.name.removeprefix("nbd"))
    return None


def number(index: int) -> int:
    return os.makedev(*map(int, Path(f"/sys/block/nbd{index}/dev").read_text().split(":")))


def connect(backend: str, size: int, server: socket.socket) -> int:
    """Linux takes a name from 5.14 on. Without one, a later agent could not find the device."""
    numbers = {_Field.SIZE: size, _Field.BLOCK_SIZE: BLOCK, _Field.SERVER_FLAGS: _READ_ONLY}
    (reply,) = _call(
        _CONNECT, *(attribute(key, _U64(each)) for key, each in numbers.items()), *_link(backend, server)
    )
    index = int.from_bytes(netlink.attributes(reply[4:])[_Field.INDEX], "little")
    if find(backend) != index:
        disconnect(index)
        raise OSError("this kernel's nbd devices have no names")
    return index


def reconnect(index: int, backend: str, server: socket.socket) -> None:
    """If the kernel has yet to notice the end of the last server, it just closes this one's socket."""
    _call(_RECONFIGURE, attribute(_Field.INDEX, _U32(index)), *_link(backend, server))


def disconnect(index: int) -> None:
    _call(_DISCONNECT, attribute(_Field.INDEX, _U32(index)))


def _link(backend: str, server: socket.socket) -> list[bytes]:
    return [
        attribute(_Field.BACKEND, backend.encode(), b"\0"),
        attribute(_Field.TIMEOUT, _U64(_RESEND_SECONDS)),
        attribute(_Field.DEAD_CONNECTION_TIMEOUT, _U64(_FOR_EVER)),
        attribute(_Field.SOCKETS | _NESTED, attribute(1 | _NESTED, attribute(1, _U32(server.fileno())))),
    ]


def _family() -> int:
    (reply,) = _request(_CONTROL, _GET_FAMILY, attribute(_FAMILY_NAME, b"nbd\0"))
    return int.from_bytes(netlink.attributes(reply[4:])[_FAMILY_ID], "little")


def _call(command: int, *attributes: bytes) -> list[bytes]:
    return _request(_family(), command, *attributes)


def _request(family: int, command: int, *attributes: bytes) -> list[bytes]:
    return netlink.request(_GENERIC, family, 0, bytes([command, 1, 0, 0]) + b"".join(attributes))
