"""A node whose agent is real, and runs here without root on the Firecracker double."""

import hashlib
import json
import os
import shlex
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

from emberbox_local import registry, system
from emberbox_local.nodes.node import Node, peer_port_name
from emberbox_local.ports import is_listening
from emberbox_local.shell import SEARCH_PATH, run
from tests.support.waiting import eventually

HERE = Path(__file__).parent
TIMEOUTS = {"handshake": 0.5, "guest": 6, "boot": 10, "firstRetry": 0.02, "longestRetry": 0.5}


def _script(command):
    return f"#!/bin/sh\n{command}\n"


def write_script(path, command):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(_script(command))
    path.chmod(0o755)


def _double_command(doubles, version, name):
    return f'exec {shlex.join([sys.executable, "-IS", str(doubles / "firecracker.py"), version, name])} "$@"'


TRUSTED = [
    f"{name}@sha256:{hashlib.sha256(_script(_double_command(HERE, version, name)).encode()).hexdigest()}"
    for version in ("1.12.1", "1.16.1")
    for name in ("firecracker", "jailer")
]


class DoubleNode(Node):
    def __init__(self, cluster_dir, number, version="1.16.1", release=None):
        """With a `release`, the agent and the doubles are that release's."""
        super().__init__(cluster_dir, number)
        self.release = release
        self._version = version
        self.control = self.directory / "control"
        self.vmm_faults = self.directory / "vmm-faults"
        self.programs = self.directory / "bin"
        for directory in (self.control, self.vmm_faults, self.directory / "guest/modules"):
            directory.mkdir(parents=True)
        (self.directory / "guest/vmlinux").write_text("a kernel")
        self.install_firecracker(version)
        if release:
            # Its agent converts images with these.
            system._require({"umoci": "umoci", "mkfs.erofs": "erofs-utils"})
        if release and os.geteuid() != 0:
            umoci = shutil.which("umoci")
            write_script(self.programs / "umoci", f'shift 2; exec {umoci} raw unpack --rootless "$@"')

    @property
    def store(self):
        return self.directory / "data/store"

    @property
    def _doubles(self):
        return self.release.root / "tests/doubles" if self.release else HERE

    def install_firecracker(self, version):
        for name in ("firecracker", "jailer"):
            write_script(self.programs / name, _double_command(self._doubles, version, name))

    def start(self, firecracker=None, debian=None):
        for name in (self.name, peer_port_name(self.number)):
            self._cluster_dir.ports.claim(name)
        address = f"127.0.0.1:{self._cluster_dir.ports['registry']}"
        (self.directory / "registries.conf").write_text(registry.registries_conf(address))
        self.configure()
        command = (self._doubles / "supervisor.py", self.control, self.directory / "agent.json")
        env = {"PATH": f"{self.programs}:{SEARCH_PATH}"} | (self.release.environment if self.release else {})
        self.daemon.start(sys.executable, "-P", *command, "--unprivileged", env=env)

    def upgrade(self):
        """Put today's agent in the place of the release's. VMs run on."""
        self._kill_agent()
        self.release = None
        self.install_firecracker(self._version)
        self.start()
        self.wait_for_agent()

    def configure(self, **settings):
        """For the next agent to start."""
        defaults = {
            "data": self.directory / "data",
            "identity": self.identity(),
            "firecracker": self.programs,
            "guestKernel": self.directory / "guest",
            "registriesConf": self.directory / "registries.conf",
            "machineId": self.machine_id(),
            "port": self._cluster_dir.ports[self.name],
            "poolGib": 0,
            "spares": {"count": 0},
            "timeouts": TIMEOUTS,
            "capacity": {"cpu": 16, "cpuOvercommit": 1, "memory": "64Gi"},
            "quotas": {"keepFree": "64Mi"},
        }
        if not self.release:
            defaults["spares"]["warmByUse"] = 0
            defaults["peerPort"] = self._cluster_dir.ports[peer_port_name(self.number)]
            defaults["bucket"] = self._bucket.settings() if self._bucket.exists else None
            settings["transfers"] = {"trustedPrograms": TRUSTED} | settings.get("transfers", {})
        (self.directory / "agent.json").write_text(json.dumps(defaults | settings, default=str))

    def reset(self):
        """With the agent held: forget everything."""
        shutil.rmtree(self.directory / "data", ignore_errors=True)
        for path in (
            *self.vmm_faults.iterdir(),
            self.programs / "busctl",
            *(self.control / name for name in ("host", "hashed", "fault")),
        ):
            path.unlink(missing_ok=True)
        (self.directory / "guest/vmlinux").write_text("a kernel")
        self.install_firecracker("1.16.1")
        self.configure()

    def run(self, script):
        return run("sh", "-c", script).decode()

    def _sessions(self):
        """Of the VMMs and their jailers, by pid."""
        wanted = b"\0%s\0" % bytes(self.store / "jails")
        sessions = {}
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if wanted in (process / "cmdline").read_bytes():
                    sessions[int(process.name)] = os.getsid(int(process.name))
        return sessions

    def vmm_pids(self):
        """A VMM that is starting has a jailer with the same command line, which leads its session."""
        return sorted(pid for pid, session in self._sessions().items() if pid != session)

    def kill_vmms(self):
        def none_left():
            for pid in (pids := self._sessions()):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return not pids

        eventually(none_left)

    def cut_power(self):
        """With the agent held. Unlike a real cut, this loses nothing that was written and not flushed."""
        self.kill_vmms()
        (self.control / "hold").unlink()

    def stop(self):
        if pid := self.daemon.pid:
            os.killpg(pid, signal.SIGKILL)
            self._kill_agent()
        super().stop()
        self.kill_vmms()

    def _kill_agent(self):
        """The agent dies a moment after its supervisor, and keeps its port until then."""
        self.daemon.stop(signal.SIGKILL)
        eventually(lambda: not is_listening(self._cluster_dir.ports[self.name]))
