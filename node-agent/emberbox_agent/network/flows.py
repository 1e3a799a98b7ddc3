"""A guest's TCP connections, as the kernel tracks them."""

import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import IPv4Address
from typing import NamedTuple

from emberbox_agent.network import netlink
from emberbox_agent.network.namespace import GUEST_ADDRESS
from emberbox_agent.network.netlink import attribute
from emberbox_agent.network.policy import Policy

_NETFILTER, _GET_CONNECTIONS, _DELETE_CONNECTION = 12, 0x101, 0x102
_IPV4, _NESTED = bytes([socket.AF_INET, 0, 0, 0]), 0x8000
_ORIGINAL, _REPLY, _ADDRESSES, _PORTS = 1, 2, 1, 2
_SOURCE, _DESTINATION = 1, 2
_PROTOCOL, _SOURCE_PORT, _DESTINATION_PORT = 1, 2, 3
_SYN = 0x5002
"""With the length of the header."""
_GUEST = socket.inet_aton(GUEST_ADDRESS)


class Flow(NamedTuple):
    """As on the wire. The node sees it come from the uplink."""

    remote: bytes
    remote_port: bytes
    guest_port: bytes
    uplink: bytes
    uplink_port: bytes


def prod_forbidden(policy: Policy) -> None:
    """Tell the guest of the calling thread's namespace of the cut, though it only waits to read.

    The ruleset resets whatever it sends on them. So it gets a segment out of sequence to answer."""
    with socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW) as raw:
        for flow in direct():
            if not policy.permits(IPv4Address(flow.remote)):
                raw.sendto(_packet(flow.remote, flow.remote_port + flow.guest_port), (GUEST_ADDRESS, 0))


def forget(flow: Flow) -> None:
    """In the node's namespace, which would otherwise track it for days after the guest has gone."""
    addresses = attribute(_SOURCE, flow.uplink), attribute(_DESTINATION, flow.remote)
    ports = attribute(_SOURCE_PORT, flow.uplink_port), attribute(_DESTINATION_PORT, flow.remote_port)
    protocol = attribute(_PROTOCOL, bytes([socket.IPPROTO_TCP]))
    parts = attribute(_ADDRESSES | _NESTED, *addresses), attribute(_PORTS | _NESTED, protocol, *ports)
    with suppress(FileNotFoundError):
        netlink.request(_NETFILTER, _DELETE_CONNECTION, 0, _IPV4 + attribute(_ORIGINAL | _NESTED, *parts))


def direct() -> Iterator[Flow]:
    """Those of the calling thread's namespace, less those that go to the proxy."""
    for entry in netlink.request(_NETFILTER, _GET_CONNECTIONS, netlink.DUMP, _IPV4):
        fields = netlink.attributes(entry[4:])
        original, reply = (netlink.attributes(fields[side]) for side in (_ORIGINAL, _REPLY))
        addresses, ports = (netlink.attributes(original[part]) for part in (_ADDRESSES, _PORTS))
        remote, answering = addresses[_DESTINATION], netlink.attributes(reply[_ADDRESSES])
        is_direct = answering[_SOURCE] == remote and answering[_DESTINATION] != _GUEST
        if addresses[_SOURCE] == _GUEST and is_direct and ports[_PROTOCOL][0] == socket.IPPROTO_TCP:
            uplink = answering[_DESTINATION], netlink.attributes(reply[_PORTS])[_DESTINATION_PORT]
            yield Flow(remote, ports[_DESTINATION_PORT], ports[_SOURCE_PORT], *uplink)


def _packet(remote: bytes, ports: bytes) -> bytes:
    segment = ports + struct.pack("!8xH2x", _SYN)
    covered = remote + _GUEST + struct.pack("!HH", socket.IPPROTO_TCP, len(segment) + 4) + segment
    checksum = -int.from_bytes(covered) % 0xFFFF
    header = struct.pack("!B7xBB2x", 0x45, 64, socket.IPPROTO_TCP) + remote + _GUEST
    return header + segment + struct.pack("!H2x", checksum)
