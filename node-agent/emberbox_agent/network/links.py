"""Interfaces, addresses and routes, in the namespace that the calling thread is in."""

import socket
import struct
from ipaddress import IPv4Address, IPv4Interface

from emberbox_node import netlink
from emberbox_node.netlink import attribute

_NEW_LINK, _DELETE_LINK, _NEW_ADDRESS, _GET_ADDRESS, _NEW_ROUTE, _GET_ROUTE = 16, 17, 20, 22, 24, 26
_MAC, _NAME, _LINK_INFO, _NAMESPACE, _TX_QUEUES, _RX_QUEUES = 1, 3, 18, 28, 31, 32
_KIND, _DATA, _PEER = 1, 2, 1
_LOCAL, _GATEWAY = 2, 5
_UP = 1
_MAIN_TABLE, _STATIC, _UNICAST = 254, 4, 1
_ADDRESS = struct.Struct("BBxxI")
_U32 = struct.Struct("I")


def add_veth(name: str, peer: str, peer_namespace: int) -> None:
    """Create a veth pair. Raises FileExistsError if either name is taken."""
    # By default there is a queue for each CPU, and each is slow to make and to remove.
    queues = attribute(_TX_QUEUES, _U32.pack(1)) + attribute(_RX_QUEUES, _U32.pack(1))
    other = attribute(_PEER, _link(peer), queues, attribute(_NAMESPACE, _U32.pack(peer_namespace)))
    info = attribute(_LINK_INFO, attribute(_KIND, b"veth"), attribute(_DATA, other))
    _request(_NEW_LINK, netlink.CREATE, _link(name) + queues + info)


def bring_up(name: str, address: IPv4Interface, mac: str | None = None) -> None:
    header = _ADDRESS.pack(socket.AF_INET, address.network.prefixlen, socket.if_nametoindex(name))
    _request(_NEW_ADDRESS, netlink.CREATE, header + attribute(_LOCAL, address.packed))
    hardware = attribute(_MAC, bytes.fromhex(mac.replace(":", ""))) if mac else b""
    _request(_NEW_LINK, 0, _link(name, _UP) + hardware)


def add_default_route(gateway: IPv4Address) -> None:
    route = struct.pack("B3xBBxB4x", socket.AF_INET, _MAIN_TABLE, _STATIC, _UNICAST)
    _request(_NEW_ROUTE, netlink.CREATE, route + attribute(_GATEWAY, gateway.packed))


def has_default_route() -> bool:
    routes = _request(_GET_ROUTE, netlink.DUMP, struct.pack("B11x", socket.AF_INET))
    return any(prefix_length == 0 for _, prefix_length, *_ in routes)


def remove(name: str) -> None:
    if name in (each for _, each in socket.if_nameindex()):
        _request(_DELETE_LINK, 0, _link(name))


def addresses() -> list[IPv4Address]:
    replies = _request(_GET_ADDRESS, netlink.DUMP, _ADDRESS.pack(socket.AF_INET, 0, 0))
    return [IPv4Address(netlink.attributes(each[_ADDRESS.size :])[_LOCAL]) for each in replies]


def _link(name: str, flags: int = 0) -> bytes:
    return struct.pack("8xII", flags, flags) + attribute(_NAME, name.encode() + b"\0")


def _request(kind: int, flags: int, body: bytes) -> list[bytes]:
    return netlink.request(socket.NETLINK_ROUTE, kind, flags, body)
