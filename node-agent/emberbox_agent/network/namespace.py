"""A network namespace for each VM, with one tap device in it.

A fork keeps its parent's addresses, so every namespace has the same ones. A namespace has no name or mount:
it and its rules last as long as the VMM inside it or the agent's descriptors of it.
"""

import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import IPv4Interface
from pathlib import Path

from emberbox_agent import libc
from emberbox_agent.network import links

# Checkpoints contain these values, so they cannot change.
TAP = "tap0"
TAP_MAC = "06:00:a9:fe:00:01"
TAP_ADDRESS = "169.254.0.1"
GUEST_MAC = "06:00:a9:fe:00:02"
GUEST_ADDRESS = "169.254.0.2"
TAP_INTERFACE = IPv4Interface(f"{TAP_ADDRESS}/30")

_TUNSETIFF, _TUNSETPERSIST, _TUNSETOWNER = 0x400454CA, 0x400454CB, 0x400454CC
_IFF_TAP, _IFF_NO_PI, _IFF_VNET_HDR = 0x2, 0x1000, 0x4000


def create(owner: int) -> int:
    """Return a descriptor of a new namespace, whose tap only that uid can open."""
    with _returning():
        libc.call("unshare", libc.CLONE_NEWNET, to="make a network namespace")
        # Do this first: a new interface would start IPv6 neighbour discovery.
        disable_ipv6("default")
        with Path("/dev/net/tun").open("r+b", buffering=0) as tun:
            flags = _IFF_TAP | _IFF_NO_PI | _IFF_VNET_HDR
            fcntl.ioctl(tun, _TUNSETIFF, struct.pack("16sH22x", TAP.encode(), flags))
            fcntl.ioctl(tun, _TUNSETOWNER, owner)
            fcntl.ioctl(tun, _TUNSETPERSIST, 1)
        links.bring_up(TAP, TAP_INTERFACE, mac=TAP_MAC)
        return of("thread-self")


def of(process: int | str) -> int:
    return os.open(f"/proc/{process}/ns/net", os.O_RDONLY | os.O_CLOEXEC)


@contextmanager
def entered(namespace: int) -> Iterator[None]:
    """Move this thread into a namespace. Sockets and processes made here stay in it. Do not await inside."""
    with _returning():
        _enter(namespace)
        yield


def set_sysctl(setting: str, value: int) -> None:
    """Set a network sysctl in this thread's namespace."""
    Path("/proc/sys/net", setting).write_text(str(value))


def disable_ipv6(interface: str) -> None:
    # The kernel may be built without IPv6.
    with suppress(FileNotFoundError):
        set_sysctl(f"ipv6/conf/{interface}/disable_ipv6", 1)


@contextmanager
def _returning() -> Iterator[None]:
    original = of("thread-self")
    try:
        yield
    finally:
        try:
            _enter(original)
        except OSError:
            # Abort rather than let this thread do the node's work in a guest's network.
            os.abort()
        os.close(original)


def _enter(namespace: int) -> None:
    libc.call("setns", namespace, libc.CLONE_NEWNET, to="enter a network namespace")
