"""The directory of one cluster, and what all its parts share."""

import json
from functools import cached_property
from pathlib import Path

from emberbox_local.daemons import Daemon
from emberbox_local.pki import Authority
from emberbox_local.ports import Ports
from emberbox_local.shell import LocalError


class Premises:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.kubeconfig = directory / "kubeconfig"
        self.bin = directory / "bin"
        self.ports = Ports(directory / "ports.json")

    @property
    def agent_settings(self) -> dict[str, object]:
        """The user's own, which take the place of ours."""
        path = self.directory / "agent-settings.json"
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (TypeError, ValueError) as error:
            raise LocalError(f"{path} is not a JSON object: {error}") from error

    def create(self) -> None:
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in ("bin", "logs", "run"):
            (self.directory / name).mkdir(exist_ok=True)

    def daemon(self, name: str) -> Daemon:
        return Daemon(self.directory, name)

    def authority(self, name: str) -> Authority:
        return Authority(self.directory / "pki" / name)

    @cached_property
    def agents_authority(self) -> Authority:
        return self.authority("agents")
