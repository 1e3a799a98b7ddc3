"""A network namespace for each VM, with one tap device in it.

Copies of a guest keep its addresses, so every namespace is alike. A namespace has no name and is no mount:
it lasts as long as the VMM inside it and the agent's descriptors of it, and its rules go with it.
"""

import ctypes
import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import IPv4Interface
from pathlib import Path

from emberbox_agent.network import links

# Checkpoints have these frozen into them.
TAP = "tap0"
TAP_MAC = "06:00:a9:fe:00:01"
TAP_ADDRESS = "169.254.0.1"
GUEST_MAC = "06:00:a9:fe:00:02"
GUEST_ADDRESS = "169.254.0.2"
TAP_INTERFACE = IPv4Interface(f"{TAP_ADDRESS}/30")

_CLONE_NEWNET = 0x40000000
_TUNSETIFF, _TUNSETPERSIST, _TUNSETOWNER = 0x400454CA, 0x400454CB, 0x400454CC
_IFF_TAP, _IFF_NO_PI, _IFF_VNET_HDR = 0x2, 0x1000, 0x4000

_libc = ctypes.CDLL(None, use_errno=True)


def create(owner: int) -> int:
    """Return a descriptor of a new namespace, whose tap only that uid can open."""
    with _returning():
        _check(_libc.unshare(_CLONE_NEWNET), "make")
        # Before there is an interface, which would begin to look for IPv6 neighbours.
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
    """Sockets and processes that this thread makes meanwhile stay there. Nothing may be awaited inside."""
    with _returning():
        _check(_libc.setns(namespace, _CLONE_NEWNET), "enter")
        yield


def configure(setting: str, value: int) -> None:
    """Of the namespace that this thread is in."""
    Path("/proc/sys/net", setting).write_text(str(value))


def disable_ipv6(interface: str) -> None:
    # The kernel may have none.
    with suppress(FileNotFoundError):
        configure(f"ipv6/conf/{interface}/disable_ipv6", 1)


@contextmanager
def _returning() -> Iterator[None]:
    home = of("thread-self")
    try:
        yield
    finally:
        # A thread that stayed would do the node's work in a guest's network.
        if _libc.setns(home, _CLONE_NEWNET):
            os.abort()
        os.close(home)


def _check(result: int, verb: str) -> None:
    if result:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot {verb} a network namespace: {os.strerror(code)}")
