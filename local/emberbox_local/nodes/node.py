"""What the cluster needs from a node of any kind."""

import asyncio
import hashlib
import importlib.util
import secrets
import shlex
import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from pathlib import Path
from typing import TypeVar

from emberbox_api.kube import Json
from emberbox_api.names import OPERATOR
from emberbox_local import manifests
from emberbox_local.bucket import LocalBucket
from emberbox_local.cluster_dir import ClusterDir
from emberbox_local.downloads.cache import location
from emberbox_local.pki import LOOPBACK
from emberbox_local.shell import run
from emberbox_node import tls
from emberbox_node.client import AgentCallError, AgentClient, agent_session
from emberbox_node.wire import Report

T = TypeVar("T")

CAPACITY = {"cpuOvercommit": 32}
"""Generous, since most guests are idle. Memory is not overcommitted, since running out of it ends a VM."""

_START_SECONDS = 300
_REPORT_SECONDS = 10
_SUSPEND_SECONDS = 1800


class Node(ABC):
    def __init__(self, cluster_dir: ClusterDir, number: int) -> None:
        self.name, self.number = f"node-{number}", number
        self.daemon = cluster_dir.daemon(self.name)
        self.directory = cluster_dir.path / self.name
        self.cgroup = f"emberbox-{hashlib.sha256(bytes(self.directory)).hexdigest()[:12]}"
        self._cluster_dir = cluster_dir
        self._bucket = LocalBucket(cluster_dir)

    @property
    @abstractmethod
    def store(self) -> Path:
        """The agent's store, as a script on the node sees it."""

    @abstractmethod
    def start(self, firecracker: Path, debian: Path) -> None:
        """Start the node, and return without waiting for its agent."""

    @abstractmethod
    def run(self, script: str) -> str:
        """Run a shell script on the node as root, and return its output."""

    def has_vms_without_agent(self) -> bool:
        """Whether the agent has died and left VMs running. An emulated node restarts its agent by itself."""
        return False

    def revive(self) -> None:
        """Start the agent again, if it has died and left VMs running."""
        return

    def stop(self) -> None:
        """Stop the node, and with it any VM that is still running."""
        self.daemon.stop()

    def purge(self) -> None:
        """Remove the files that the user cannot. Most nodes have none."""
        return

    @property
    def address(self) -> str:
        return f"{LOOPBACK}:{self._cluster_dir.ports[self.name]}"

    @property
    def peer_address(self) -> str:
        """Where other nodes find it."""
        return f"{LOOPBACK}:{self._cluster_dir.ports[peer_port_name(self.number)]}"

    def manifest(self) -> Json:
        return manifests.node(self.name, self.address, self.peer_address)

    def vmm_pids(self) -> list[int]:
        """The node's live Firecracker processes, as its kernel sees them, less the spare ones."""
        script = f"""
            for cgroup in $(grep -ls '^0::/{self.cgroup}/' /proc/[0-9]*/cgroup); do
                process=${{cgroup%/cgroup}}
                name=$(sed -n 's|^0::.*/spare-|spare-|p' "$cgroup" 2>/dev/null)
                [ -n "$name" ] && [ -d {shlex.quote(str(self.store))}/jails/firecracker/"$name" ] && continue
                if [ -e "$process/exe" ]; then echo "${{process#/proc/}}"; fi
            done"""
        return sorted(map(int, self.run(script).split()))

    def identity(self) -> Path:
        return self._cluster_dir.agents_authority.server(self.name, [tls.agent_hostname(self.name)])

    def machine_id(self) -> Path:
        if not (path := self.directory / "machine-id").exists():
            path.write_text(secrets.token_hex(16))
        return path

    def wait_for_agent(self) -> None:
        self.daemon.wait_until_ready(self.report, _START_SECONDS)

    def report(self) -> Report | None:
        """Return the agent's full report, or None if it does not answer."""

        async def first(agent: AgentClient) -> Report:
            async with aclosing(agent.watch()) as reports:
                return await anext(reports)

        try:
            return self._call(first, _REPORT_SECONDS)
        except AgentCallError:
            return None

    def suspend(self) -> list[str]:
        return self._call(AgentClient.suspend, _SUSPEND_SECONDS)

    def unsuspend(self) -> None:
        self._call(AgentClient.unsuspend, _START_SECONDS)

    def _call(self, request: Callable[[AgentClient], Awaitable[T]], timeout: float) -> T:
        async def call() -> T:
            context = tls.client_context(self._cluster_dir.agents_authority.client(OPERATOR))
            async with agent_session(context, timeout) as session:
                return await request(AgentClient(session, self.name, self.address))

        return asyncio.run(call())


def peer_port_name(number: int) -> str:
    return f"node-{number}-peers"


def python_path() -> list[Path]:
    """The directories that the agent is imported from, free of symlinks so that a node can mount them."""
    specs = map(
        importlib.util.find_spec,
        (
            "emberbox_agent",
            "emberbox_api",
            "aiohttp",
            "cryptography",
            "dns",
            "h11",
            "h2",
            "obstore",
            "prometheus_client",
            "pydantic",
            "tenacity",
            "wsproto",
            "zstandard",
        ),
    )
    return list(
        dict.fromkeys(Path(spec.origin).resolve().parents[1] for spec in specs if spec and spec.origin)
    )


def agent_command(config: Path) -> list[str]:
    """Compile the agent and return its command. An emulated node compiles slowly, and root should not."""
    python = [
        "env",
        f"PYTHONPATH={':'.join(map(str, python_path()))}",
        f"PYTHONPYCACHEPREFIX={location('bytecode')}",
    ]
    python += ["PYTHONDONTWRITEBYTECODE=", str(Path(sys.executable).resolve()), "-S", "-P"]
    run(
        *python,
        "-c",
        "import emberbox_agent.__main__ as agent, emberbox_agent.broker.__main__, encodings.idna,"
        " emberbox_agent.images.conversion.__main__; agent.Settings.model_rebuild()",
    )
    return [*python, "-B", "-m", "emberbox_agent", str(config)]
