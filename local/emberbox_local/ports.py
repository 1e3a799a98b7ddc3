"""Loopback ports. Each keeps its number from one `up` to the next, unless something else has taken it."""

import json
import random
import socket
from pathlib import Path

from emberbox_local.pki import LOOPBACK
from emberbox_local.shell import LocalError

# Below the range that the kernel usually gives to outgoing connections.
_RANGE = range(20000, 32000)


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def _reserve(port: int, ours: bool = False) -> bool:
    """Keep a free port for a minute, so that nothing takes it while its server starts.

    The port is left in TIME_WAIT. A server can bind it, since servers set SO_REUSEADDR. Another
    cluster's search cannot, and the kernel gives it to no outgoing connection.
    """
    with socket.socket() as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, ours)
        try:
            listener.bind((LOOPBACK, port))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            listener.listen()
        except OSError:
            return False
        with socket.create_connection((LOOPBACK, port)):
            listener.accept()[0].close()
    return True


class Ports:
    def __init__(self, path: Path) -> None:
        self._path = path

    def __getitem__(self, name: str) -> int:
        return self._read()[name]

    def __contains__(self, name: str) -> bool:
        return name in self._read()

    def claim(self, name: str) -> int:
        ports = self._read()
        if name not in ports or not _reserve(ports[name], ours=True):
            unused = (port for port in random.sample(_RANGE, 200) if port not in ports.values())
            if not (port := next(filter(_reserve, unused), None)):
                raise LocalError(f"found no free port from {_RANGE.start} to {_RANGE.stop}")
            ports[name] = port
            staged = self._path.with_suffix(".new")
            staged.write_text(json.dumps(ports))
            staged.rename(self._path)
        return ports[name]

    def _read(self) -> dict[str, int]:
        return json.loads(self._path.read_text()) if self._path.exists() else {}
