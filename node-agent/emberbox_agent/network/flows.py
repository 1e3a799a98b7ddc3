"""A guest's TCP connections, read from conntrack."""

import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import IPv4Address
from typing import NamedTuple

from emberbox_agent.network.namespace import GUEST_ADDRESS
from emberbox_agent.network.policy import Policy
from emberbox_node import netlink
from emberbox_node.netlink import attribute

_NETFILTER, _GET_CONNECTIONS, _DELETE_CONNECTION = 12, 0x101, 0x102
_IPV4, _NESTED = bytes([socket.AF_INET, 0, 0, 0]), 0x8000
_ORIGINAL, _REPLY, _ADDRESSES, _PORTS = 1, 2, 1, 2
_SOURCE, _DESTINATION = 1, 2
_PROTOCOL, _SOURCE_PORT, _DESTINATION_PORT = 1, 2, 3
_SYN = 0x5002
"""The header's length, and the SYN flag."""
_GUEST = socket.inet_aton(GUEST_ADDRESS)


class Flow(NamedTuple):
    """One connection, in network byte order. The node sees the uplink as its source."""

    remote: bytes
    remote_port: bytes
    guest_port: bytes
    uplink: bytes
    uplink_port: bytes


def reset_forbidden(policy: Policy) -> None:
    """Reset the guest's connections that the policy now forbids, even those that only wait to read.

    The ruleset answers anything that the guest sends on them with a reset, so send it a stray SYN, which
    it must acknowledge. Call this in the VM's namespace."""
    with socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW) as raw:
        for flow in direct():
            if not policy.permits(IPv4Address(flow.remote)):
                raw.sendto(_syn_packet(flow.remote, flow.remote_port + flow.guest_port), (GUEST_ADDRESS, 0))


def forget(flow: Flow) -> None:
    """Delete a flow from the node's conntrack, which would keep it for days after the guest has gone."""
    addresses = attribute(_SOURCE, flow.uplink), attribute(_DESTINATION, flow.remote)
    ports = attribute(_SOURCE_PORT, flow.uplink_port), attribute(_DESTINATION_PORT, flow.remote_port)
    protocol = attribute(_PROTOCOL, bytes([socket.IPPROTO_TCP]))
    parts = attribute(_ADDRESSES | _NESTED, *addresses), attribute(_PORTS | _NESTED, protocol, *ports)
    with suppress(FileNotFoundError):
        netlink.request(_NETFILTER, _DELETE_CONNECTION, 0, _IPV4 + attribute(_ORIGINAL | _NESTED, *parts))


def direct() -> Iterator[Flow]:
    """Yield the flows of the calling thread's namespace, except those that go to the proxy."""
    for entry in netlink.request(_NETFILTER, _GET_CONNECTIONS, netlink.DUMP, _IPV4):
        fields = netlink.attributes(entry[4:])
        original, reply = (netlink.attributes(fields[side]) for side in (_ORIGINAL, _REPLY))
        addresses, ports = (netlink.attributes(original[part]) for part in (_ADDRESSES, _PORTS))
        remote, reply_addresses = addresses[_DESTINATION], netlink.attributes(reply[_ADDRESSES])
        is_direct = reply_addresses[_SOURCE] == remote and reply_addresses[_DESTINATION] != _GUEST
        if addresses[_SOURCE] == _GUEST and is_direct and ports[_PROTOCOL][0] == socket.IPPROTO_TCP:
            uplink = reply_addresses[_DESTINATION], netlink.attributes(reply[_PORTS])[_DESTINATION_PORT]
            yield Flow(remote, ports[_DESTINATION_PORT], ports[_SOURCE_PORT], *uplink)


def _syn_packet(remote: bytes, ports: bytes) -> bytes:
    segment = ports + struct.pack("!8xH2x", _SYN)
    checksummed = remote + _GUEST + struct.pack("!HH", socket.IPPROTO_TCP, len(segment) + 4) + segment
    checksum = -int.from_bytes(checksummed) % 0xFFFF
    header = struct.pack("!B7xBB2x", 0x45, 64, socket.IPPROTO_TCP) + remote + _GUEST
    return header + segment + struct.pack("!H2x", checksum)
