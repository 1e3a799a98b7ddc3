"""The agent's real network code, among a node, guests and a world that are the test's own namespaces.

A guest here is a kernel's network stack, and a thread that moves its frames as a VMM does.
"""

import asyncio
import fcntl
import os
import select
import socket
import struct
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from emberbox_agent import libc
from emberbox_agent.network import namespace
from emberbox_agent.network.audit import Audit
from emberbox_agent.network.credentials import Credentials
from emberbox_agent.network.uplink import Network
from emberbox_agent.settings import Settings
from emberbox_api.network import Egress
from emberbox_local.shell import SEARCH_PATH
from tests.doubles import internet
from tests.support import provider
from tests.support.waiting import eventually

TIMEOUT = 5
os.environ["PATH"] = SEARCH_PATH


def new_namespace():
    with namespace._returning():
        libc.call("unshare", libc.CLONE_NEWNET, to="make a host")
        return namespace.of("thread-self")


def shell(inside, script):
    with namespace.entered(inside):
        ended = subprocess.run(["sh", "-ec", script], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def open_tap(inside):
    with namespace.entered(inside):
        tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, namespace._TUNSETIFF, struct.pack("16sH22x", namespace.TAP.encode(), 0x5002))
    return tap


class Rig:
    def __init__(self, directory, **settings):
        self.node, self.world, self.guests = new_namespace(), new_namespace(), []
        self.run("ip link set lo up\n" + internet.WIRING.format(world=f"/proc/{os.getpid()}/fd/{self.world}"))
        self._log, self._lines_seen = directory / "world.log", 0
        self._log.touch()
        with namespace.entered(self.world):
            self._hosts = subprocess.Popen([sys.executable, "-IS", internet.__file__, self._log])
        self._loop = asyncio.new_event_loop()
        # A thread begins in the namespace of the one that starts it.
        with namespace.entered(self.node):
            self._thread = threading.Thread(target=self._loop.run_forever)
            self._thread.start()
        network = {"resolvers": [internet.RESOLVER], "alsoDeny": [internet.DENIED_BY_NODE], **settings}
        paths = dict.fromkeys(("data", "identity", "firecracker", "guestKernel"), Path())
        self.settings = Settings.model_validate(
            paths | {"network": network, "broker": provider.BROKER_SETTINGS}
        )
        self.start_agent()
        eventually(lambda: self.seen() == ["ready"])

    def start_agent(self):
        self.network = Network(self.settings)
        self.install()

    def install(self):
        self.call(asyncio.to_thread(self.network.install))

    def begin(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def call(self, coroutine):
        return self.begin(coroutine).result()

    def run(self, script):
        return shell(self.node, script)

    def seen(self):
        """What has reached the world since this was last asked."""
        lines = self._log.read_text().splitlines()[self._lines_seen :]
        self._lines_seen += len(lines)
        return lines

    def guest(self, **egress):
        self.guests.append(guest := Guest(self))
        guest.allow(**egress)
        return guest

    def close(self):
        for guest in self.guests:
            guest.close()
        self.network.brokers.close()
        self._hosts.kill()
        self._hosts.wait()
        self.call(self._loop.shutdown_default_executor())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        os.close(self.node)
        os.close(self.world)


class Guest:
    def __init__(self, rig):
        self._rig = rig
        self.uplink = rig.call(rig.network.create(0))
        self.credentials = self.uplink.credentials = Credentials("default", Audit("default/dev", False))
        self.inside = new_namespace()
        self._taps = open_tap(self.uplink.inside), open_tap(self.inside)
        self.run(f"""
            ip address add {namespace.GUEST_ADDRESS}/30 dev tap0
            ip link set tap0 up
            ip route add default via {namespace.TAP_ADDRESS}""")
        self._ending, self._end = os.pipe()
        self._vmm = threading.Thread(target=self._move_frames)
        self._vmm.start()

    def allow(self, **egress):
        self._rig.call(self.uplink.enforce(Egress.model_validate({"allowInternetAccess": True} | egress)))

    def refusals(self):
        return [str(each).partition(" ")[2] for each in self._rig.call(self.uplink.refusals())]

    def run(self, script):
        return shell(self.inside, script)

    def open(self, kind=socket.SOCK_STREAM, family=socket.AF_INET):
        with namespace.entered(self.inside):
            made = socket.socket(family, kind)
        made.settimeout(TIMEOUT)
        return made

    def connect(self, address, port, kind=socket.SOCK_STREAM):
        connection = self.open(kind)
        try:
            connection.connect((address, port))
        except OSError:
            connection.close()
            raise
        return connection

    def reaches(self, address, port=7000, kind=socket.SOCK_STREAM):
        """A refusal must be told, so silence is an error."""
        try:
            with self.connect(address, port, kind) as connection:
                connection.send(b"ping")
                return connection.recv(4) == b"ping"
        except TimeoutError:
            raise
        except OSError:
            return False

    def says(self, address, port, *pieces, pause=lambda: None):
        """Return the whole answer."""
        with self.connect(address, port) as connection, connection.makefile("rb") as answer:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for piece in pieces:
                connection.sendall(piece)
                pause()
            return answer.read()

    def close(self):
        os.close(self._end)
        self._vmm.join()
        for fd in (*self._taps, self._ending, self.inside):
            os.close(fd)
        self._rig.call(self.uplink.close())

    def _move_frames(self):
        other, ready = dict(zip(self._taps, reversed(self._taps), strict=True)), select.poll()
        for fd in (*self._taps, self._ending):
            ready.register(fd, select.POLLIN)
        while True:
            for fd, _ in ready.poll():
                if fd == self._ending:
                    return
                with suppress(OSError):
                    os.write(other[fd], os.read(fd, 1 << 17))
