"""Where a pull may connect: to a host that the administrator trusts, or else to a public address."""

import socket
import struct
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address

Endpoint = tuple[str, int]

_WEB_PORTS = (443, 80)
_NAT64 = IPv6Network("64:ff9b::/96")
_RTM_NEWROUTE, _RTM_GETROUTE, _NLM_F_REQUEST, _RTA_DST, _RTN_LOCAL = 24, 26, 1, 1, 2


def endpoints(hosts: Iterable[str]) -> set[Endpoint]:
    """Parse hosts written as NAME:PORT, or as NAME for both web ports."""
    found: set[Endpoint] = set()
    for host in hosts:
        name, _, port = host.rpartition(":")
        found |= {(name, int(port))} if port.isdecimal() else {(host, each) for each in _WEB_PORTS}
    return found


def why_refused(text: str) -> str | None:
    """Describe an address that is not public, or return None for one that is."""
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    if address.is_loopback or address.is_unspecified:
        return "a loopback address"
    if address.is_link_local:
        return "a link-local address"
    if _is_local(address):
        return "an address of the node"
    is_site_local = isinstance(address, IPv6Address) and address.is_site_local
    if not address.is_global or address.is_multicast or address.is_reserved or is_site_local:
        return "not a public address"
    return None


def _is_local(address: IPv4Address | IPv6Address) -> bool:
    """Ask the kernel, as `ip route get` does. That also finds local ranges that no interface lists."""
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    route = struct.pack("BB10xHH", family, address.max_prefixlen, 4 + len(address.packed), _RTA_DST)
    body = route + address.packed
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(struct.pack("IHHII", 16 + len(body), _RTM_GETROUTE, _NLM_F_REQUEST, 0, 0) + body)
        message_type, route_type = struct.unpack_from("4xH8x7xB", kernel.recv(4096))
    return (message_type, route_type) == (_RTM_NEWROUTE, _RTN_LOCAL)
