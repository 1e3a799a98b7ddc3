"""The directory of one cluster, and what all its parts share."""

import json
from functools import cached_property
from pathlib import Path

from emberbox_local.daemons import Daemon
from emberbox_local.pki import Authority
from emberbox_local.ports import Ports
from emberbox_local.shell import LocalError


class ClusterDir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.kubeconfig = path / "kubeconfig"
        self.bin = path / "bin"
        self.ports = Ports(path / "ports.json")

    @property
    def agent_settings(self) -> dict[str, object]:
        """The user's overrides of the node agent's settings."""
        file = self.path / "agent-settings.json"
        try:
            return dict(json.loads(file.read_bytes())) if file.exists() else {}
        except (TypeError, ValueError) as error:
            raise LocalError(f"{file} is not a JSON object: {error}") from error

    def create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in ("bin", "logs", "run"):
            (self.path / name).mkdir(exist_ok=True)

    def daemon(self, name: str) -> Daemon:
        return Daemon(self.path, name)

    def authority(self, name: str) -> Authority:
        return Authority(self.path / "pki" / name)

    @cached_property
    def agents_authority(self) -> Authority:
        return self.authority("agents")
