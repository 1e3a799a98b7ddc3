"""A network namespace for skopeo, which contains only sockets that the agent listens on.

Setting a proxy is not enough to confine skopeo: Go dials loopback addresses directly, whatever the proxy.
"""

import fcntl
import os
import socket
import struct
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from emberbox_agent import libc
from emberbox_agent.images.addresses import Endpoint

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 0x1


@dataclass(frozen=True)
class Namespace:
    command_prefix: list[str]
    """Runs a command inside the namespace."""
    proxy: socket.socket
    loopback_listeners: dict[Endpoint, socket.socket]
    """One for each trusted registry on the node's loopback, at the same address inside the namespace."""


@contextmanager
def namespace(loopback_registries: Iterable[Endpoint]) -> Iterator[Namespace]:
    with ExitStack() as stack:
        # The thread stays in the namespace, so it must not be reused.
        with ThreadPoolExecutor(max_workers=1) as thread:
            created = thread.submit(_enter_new_namespace, loopback_registries, stack).result()
        yield created


def _enter_new_namespace(loopback_registries: Iterable[Endpoint], stack: ExitStack) -> Namespace:
    libc.call("unshare", libc.CLONE_NEWNET, to="make a network namespace for a pull")
    fd = os.open("/proc/thread-self/ns/net", os.O_RDONLY | os.O_CLOEXEC)
    stack.callback(os.close, fd)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    listeners = {each: stack.enter_context(socket.create_server(each)) for each in loopback_registries}
    proxy = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    return Namespace(["nsenter", f"--net=/proc/{os.getpid()}/fd/{fd}"], proxy, listeners)
