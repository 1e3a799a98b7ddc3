"""A node that is this machine: the agent runs here as root, on its KVM."""

import json
from pathlib import Path

from emberbox_local import registry
from emberbox_local.nodes import proxy
from emberbox_local.nodes.node import CAPACITY, Node, agent_command, peer_port_name
from emberbox_local.pki import LOOPBACK, write_secret
from emberbox_local.shell import SEARCH_PATH, run_as_root

_FIRST_UID = 1_900_000_000
_UIDS_PER_NODE = 10_000

_END_VMS = """
echo 1 > "$1/cgroup.kill"
for attempt in $(seq 100); do
    find "$1" -depth -type d -exec rmdir {} + && exit 0
    sleep 0.1
done
exit 1
"""


class NativeNode(Node):
    def start(self, firecracker: Path, debian: Path) -> None:
        self.directory.mkdir(exist_ok=True)
        registries, config = self.directory / "registries.conf", self.directory / "agent.json"
        registries.write_text(registry.registries_conf(f"{LOOPBACK}:{self._cluster_dir.ports['registry']}"))
        port = self._cluster_dir.ports.claim(self.name)
        settings = {
            "data": self.directory / "data",
            "identity": self.identity(),
            "firecracker": firecracker,
            "guestKernel": debian / "guest",
            "registriesConf": registries,
            "machineId": self.machine_id(),
            "port": port,
            "peerPort": self._cluster_dir.ports.claim(peer_port_name(self.number)),
            "cgroupParent": self.cgroup,
            "capacity": CAPACITY,
            # No two agents on this machine share a port, so none share uids.
            "firstUid": _FIRST_UID + port % 20_000 * _UIDS_PER_NODE,
        }
        if self._bucket.exists:
            settings["bucket"] = self._bucket.settings()
        config.write_text(json.dumps(settings | self._cluster_dir.agent_settings, default=str))
        self._start_agent()

    def has_vms_without_agent(self) -> bool:
        cgroup = Path("/sys/fs/cgroup", self.cgroup)
        return (
            not self.daemon.pid
            and cgroup.exists()
            and "populated 1" in run_as_root("cat", cgroup / "cgroup.events")
        )

    def revive(self) -> None:
        if self.has_vms_without_agent():
            self._start_agent()

    def run(self, script: str) -> str:
        return run_as_root("nsenter", "--mount", f"--target={self.daemon.pid}", "sh", "-c", script)

    def stop(self) -> None:
        super().stop()
        if (cgroup := Path("/sys/fs/cgroup", self.cgroup)).exists():
            run_as_root("sh", "-c", _END_VMS, "sh", cgroup)
        if (config := self.directory / "agent.json").exists():
            run_as_root("env", f"PATH={SEARCH_PATH}", *agent_command(config), "--remove-rules")
            config.unlink()

    def purge(self) -> None:
        if (data := self.directory / "data").exists():
            run_as_root("rm", "-rf", "--one-file-system", data)

    @property
    def store(self) -> Path:
        return self.directory / "data/store"

    def _start_agent(self) -> None:
        command = agent_command(self.directory / "agent.json")
        # Use a file, since a proxy's URL can hold a password, and every user can see a command line.
        write_secret(exports := self.directory / "proxy.sh", proxy.exports(LOOPBACK, LOOPBACK).encode())
        command = ["sh", "-c", '. "$0" && exec "$@"', str(exports), *command]
        # In a mount namespace of its own, so that its XFS pool is unmounted when it and its VMs have ended.
        self.daemon.start_as_root("unshare", "--mount", "env", f"PATH={SEARCH_PATH}", *command)
