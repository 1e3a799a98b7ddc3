"""Serves an HTTP program's Unix socket on a loopback port, to the user who started it and to root.

Usage: owner_only.py PORT SOCKET COMMAND...

Every user of the machine can reach loopback, but the kernel knows whose socket is at the other end of each
connection. So clients need no login. This runs the program, and neither outlives the other.
"""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

_LOOPBACK = "127.0.0.1"
_PR_SET_PDEATHSIG = 1
_BUFFER_SIZE = 1 << 18
_TABLE_READS = 3
_REFUSAL_SECONDS = 2
_REFUSAL = (
    b"HTTP/1.1 403 Forbidden\r\nContent-Type: text/plain\r\nConnection: close\r\n\r\n"
    b"This port is only for the user who ran `emberbox up`.\n"
)


def peer_uid(connection: socket.socket) -> int | None:
    """Return the uid that owns the other end, or None if that end has been closed."""
    ends = (connection.getpeername(), connection.getsockname())
    # A table that changes while it is read can leave out a row.
    for table, prefix in [("tcp", ""), ("tcp6", "0000000000000000FFFF0000")] * _TABLE_READS:
        wanted = [f"{prefix}{socket.inet_aton(host)[::-1].hex().upper()}:{port:04X}" for host, port in ends]
        with suppress(FileNotFoundError):
            for row in map(str.split, Path("/proc/net", table).read_text().splitlines()):
                # A closed socket has no inode, and is listed as root's whoever had it.
                if row[1:3] == wanted and row[9] != "0":
                    return int(row[7])
    return None


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while piece := source.recv(_BUFFER_SIZE):
            target.sendall(piece)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def _serve(client: socket.socket, path: str) -> None:
    with client, socket.socket(socket.AF_UNIX) as server, suppress(OSError):
        if peer_uid(client) not in (0, os.geteuid()):
            client.settimeout(_REFUSAL_SECONDS)
            # Closing with a request unread would reset the connection, and lose the answer.
            client.recv(_BUFFER_SIZE)
            client.sendall(_REFUSAL)
            return
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server.connect(path)
        (requests := threading.Thread(target=_copy, args=(client, server), daemon=True)).start()
        _copy(server, client)
        requests.join()


def _accept(listener: socket.socket, path: str) -> None:
    while True:
        try:
            threading.Thread(target=_serve, args=(listener.accept()[0], path), daemon=True).start()
        except (OSError, RuntimeError):
            # Out of descriptors or threads, until some connections end.
            time.sleep(0.1)


def _is_listening(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(path) == 0


def _die_with(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def main(port: str, path: str, *command: str) -> int:
    Path(path).unlink(missing_ok=True)
    # The umask closes the socket itself to other users.
    program = subprocess.Popen(command, umask=0o077, preexec_fn=partial(_die_with, os.getpid()))
    signal.signal(signal.SIGTERM, lambda *_: program.terminate())
    while program.poll() is None and not _is_listening(path):
        time.sleep(0.02)
    if program.returncode is None:
        listener = socket.create_server((_LOOPBACK, int(port)))
        threading.Thread(target=_accept, args=(listener, path), daemon=True).start()
    return program.wait()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
