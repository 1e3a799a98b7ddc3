"""The real operator and a real API server, with simulated agents."""

import asyncio
import os
import re
import secrets
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.error import URLError
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.results import Results
from emberbox_api import access, crd
from emberbox_api.kube import Kube, resource_path
from emberbox_api.names import API_VERSION, Kind
from emberbox_local import manifests
from emberbox_local.cluster_dir import ClusterDir
from emberbox_local.control_plane import ControlPlane
from emberbox_local.daemons import Daemon
from emberbox_local.downloads import control_plane
from emberbox_local.ports import is_listening
from emberbox_node import tls

NODES = 100
BURST = 1000
_CREATORS = 16
_IDLE_SECONDS = 30
_SETTLING_SECONDS = 10
_TIMEOUT = 3600
_FOR_GUARDS = {
    "apiVersion": "v1",
    "kind": "ServiceAccount",
    "metadata": {"name": "default", "namespace": manifests.NAMESPACE},
}
"""No controller manager runs here to make it."""
_ROOT = Path(__file__).parents[1]


class Rig:
    def __init__(self, cluster_dir: ClusterDir, nodes: int) -> None:
        self.dir, self.plane, self.floor = cluster_dir, ControlPlane(cluster_dir), cluster_dir.daemon("floor")
        self.nodes = nodes
        self.leader, self.standby = self.plane.operator, cluster_dir.daemon("standby")

    async def start_floor(self) -> None:
        self.floor.start(sys.executable, "-m", "benchmarks.floor", env=self.plane.environment(), cwd=_ROOT)
        self.floor.wait_until_ready(lambda: "watching" in self.floor.log.read_text(), 60)

    async def start_operator(self, daemon: Daemon) -> None:
        """Return when it has filled its cache."""
        port = self.dir.ports.claim(f"{daemon.name}-metrics")
        self.plane.start_operator(f"--metrics-port={port}", "--lease-seconds=120", daemon=daemon)
        await self._poll(daemon, "readyz", bool)

    async def wait_for_rest(self, objects: int) -> None:
        """Until the leader has reconciled at least that many, and has nothing more to do."""

        def is_at_rest(metrics: str) -> bool:
            seen = _sums(metrics)
            is_done = seen["emberbox_reconcile_seconds_count"] >= objects and not seen["emberbox_queue_depth"]
            return is_done and seen["emberbox_agent_up"] == self.nodes

        await self._poll(self.leader, "metrics", is_at_rest)

    async def _poll(self, daemon: Daemon, path: str, is_wanted: Callable[[str], bool]) -> None:
        url = f"http://127.0.0.1:{self.dir.ports[f'{daemon.name}-metrics']}/{path}"
        async with asyncio.timeout(_TIMEOUT):
            while True:
                await asyncio.sleep(1)
                with suppress(URLError):
                    if is_wanted(build_opener(ProxyHandler({})).open(url).read().decode()):
                        return

    def writes(self) -> Counter[str]:
        """By resource, as the API server has counted them. Leases are renewed whatever happens."""
        lines = self.plane.kubectl("get", "--raw=/metrics").splitlines()
        counted: Counter[str] = Counter()
        for line in lines:
            found = re.match(
                r'apiserver_request_total.*,resource="(\w+)".*verb="(POST|PUT|PATCH|APPLY|DELETE)".* (.*)',
                line,
            )
            if found and found[1] != "leases":
                counted[found[1]] += int(float(found[3]))
        return counted

    def cpu_seconds(self) -> Counter[str]:
        used = {}
        for name in ("operator", "kube-apiserver", "etcd"):
            if pid := self.dir.daemon(name).pid:
                fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
                used[name] = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
        return Counter(used)

    def peak_mib(self, name: str) -> float:
        status = Path(f"/proc/{self.dir.daemon(name).pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    def stored_mib(self) -> float:
        """With Events, and whatever history etcd has not yet compacted."""
        return (self.dir.path / "etcd/member/snap/db").stat().st_size / (1 << 20)


def _sums(metrics: str) -> Counter[str]:
    sums: Counter[str] = Counter()
    for sample in (each for family in text_string_to_metric_families(metrics) for each in family.samples):
        sums[sample.name] += int(sample.value)
    return sums


@contextmanager
def _rig(directory: Path, results: Results, nodes: int = NODES) -> Iterator[Rig]:
    """A new one for each round, so that no contender finds what another has left."""
    (cluster_dir := ClusterDir(directory / secrets.token_hex(4))).create()
    ready, agents, port = (
        Rig(cluster_dir, nodes),
        cluster_dir.daemon("agents"),
        cluster_dir.ports.claim("agents"),
    )
    with ExitStack() as held:
        for stop in (ready.plane.stop, ready.floor.stop, ready.standby.stop, agents.stop):
            held.callback(stop)
        identity = cluster_dir.agents_authority.server("agents", [tls.agent_hostname("*")])
        agents.start(sys.executable, "-m", "benchmarks.simulated", identity, str(port), cwd=_ROOT)
        ready.plane.start_kubernetes(control_plane.programs())
        ready.plane.apply([*crd.definitions(), *access.objects(), *manifests.roles(), _FOR_GUARDS])
        address = f"127.0.0.1:{port}"
        ready.plane.apply(manifests.node(f"node-{number}", address, address) for number in range(nodes))
        agents.wait_until_ready(lambda: is_listening(port), 60)
        results.setting["scale"] = f"Kubernetes {control_plane.KUBERNETES}, with SIMULATED agents"
        yield ready


async def _until_ready(kube: Kube, count: int) -> float:
    """Create that many, and return the seconds until the last is Ready."""
    collection, batch = resource_path(Kind.SANDBOX, "default"), secrets.token_hex(4)
    names = (f"s-{batch}-{number}" for number in range(count))
    # From the API server's cache, and of nothing, which is quick however many there are.
    listing = await kube.request("GET", f"{collection}?resourceVersion=0&fieldSelector=metadata.name=none")

    async def create() -> None:
        for name in names:
            about = {"apiVersion": API_VERSION, "kind": Kind.SANDBOX, "metadata": {"name": name}}
            await kube.request("POST", collection, about | {"spec": {"source": {"image": "busybox"}}})

    async def watch() -> None:
        ready = set()
        async for _, body in kube.changes(collection, listing["metadata"]["resourceVersion"]):
            conditions = {(each["type"], each["status"]) for each in body["status"].get("conditions", ())}
            if ("Ready", "True") in conditions and batch in body["metadata"]["name"]:
                ready.add(body["metadata"]["name"])
            if len(ready) == count:
                return
        raise RuntimeError("the watch broke off")

    watching = asyncio.create_task(watch())
    await asyncio.sleep(0.05)
    began = time.perf_counter()
    async with asyncio.timeout(_TIMEOUT):
        await asyncio.gather(watching, *(create() for _ in range(min(count, _CREATORS))))
    return time.perf_counter() - began


async def _settled_writes(rig: Rig) -> Counter[str]:
    """With 50,000, an API server can take seconds over one of the Events that are still to come."""
    settled = None
    while settled != (latest := rig.writes()):
        settled = latest
        await asyncio.sleep(_SETTLING_SECONDS)
    return latest


async def _burst(rig: Rig, kube: Kube, count: int = BURST) -> tuple[float, dict[str, float], Counter[str]]:
    """Its seconds; and once the Events have followed, CPU seconds for each sandbox, and all writes."""
    writes, cpu = rig.writes(), rig.cpu_seconds()
    seconds = await _until_ready(kube, count)
    settled = await _settled_writes(rig)
    return seconds, {name: used / count for name, used in (rig.cpu_seconds() - cpu).items()}, settled - writes


async def apply(directory: Path, results: Results) -> None:
    for prefix in ("floor ", "") * 2:
        with _rig(directory, results) as rig:
            if prefix:
                await rig.start_floor()
            else:
                await rig.start_operator(rig.leader)
                await rig.wait_for_rest(NODES)
            async with Kube.connect(str(rig.dir.kubeconfig)) as kube:
                # One for each node comes first, so that every connection is open.
                await _until_ready(kube, NODES)
                await asyncio.sleep(2)
                for _ in range(50):
                    results.add(f"{prefix}apply s", await _until_ready(kube, 1))
                seconds, cpu, writes = await _burst(rig, kube)
        results.add(f"{prefix}burst s", seconds)
        results.add_stages(f"{prefix}burst, CPU for each sandbox", cpu)
        if not prefix:
            results.add("writes to a sandbox", writes["sandboxes"] / BURST - 1)
            results.add("writes for a sandbox, with Events", writes.total() / BURST - 1)


async def scale(directory: Path, results: Results, *, count: int, nodes: int, failovers: int) -> None:
    at = f"at {count}"
    with _rig(directory, results, nodes) as rig:
        await rig.start_operator(rig.leader)
        await rig.wait_for_rest(nodes)
        async with Kube.connect(str(rig.dir.kubeconfig)) as kube:
            await _until_ready(kube, nodes)
            await _settled_writes(rig)
            empty = rig.peak_mib("operator")
            for before, size in ((0, BURST), (BURST, count - 2 * BURST), (count - BURST, BURST)):
                seconds, cpu, _ = await _burst(rig, kube, size)
                if size == BURST:
                    results.add(f"{at}: burst from {before} s", seconds)
                    results.add(f"{at}: CPU a sandbox from {before} s", cpu["operator"])
                    results.add_stages(f"{at}: burst from {before}, CPU for each sandbox", cpu)
            results.add(f"{at}: operator KiB each", (rig.peak_mib("operator") - empty) * 1024 / count)
            await _at_rest(rig, results, at)
            for _ in range(failovers):
                await _fail_over(rig, kube, results, count)


async def _at_rest(rig: Rig, results: Results, at: str) -> None:
    before, cpu_before = rig.writes(), rig.cpu_seconds()
    await asyncio.sleep(_IDLE_SECONDS)
    results.add(f"{at}: operator idle CPU", (rig.cpu_seconds() - cpu_before)["operator"] / _IDLE_SECONDS)
    results.add(f"{at}: writes when idle", (rig.writes() - before).total())
    results.add(f"{at}: operator peak MiB", rig.peak_mib("operator"))
    results.add(f"{at}: API server peak MiB", rig.peak_mib("kube-apiserver"))
    results.add(f"{at}: etcd's database MiB", rig.stored_mib())


async def _fail_over(rig: Rig, kube: Kube, results: Results, count: int) -> None:
    """The leader is told to stop as a sandbox is created, which only its successor can then start."""
    with results.timing(f"at {count}: a standby's start s"):
        await rig.start_operator(rig.standby)
    await asyncio.sleep(_SETTLING_SECONDS)
    assert rig.leader.pid
    with results.timing(f"at {count}: failover, until all are reconciled s"):
        with results.timing(f"at {count}: failover s"):
            os.kill(rig.leader.pid, signal.SIGTERM)
            await _until_ready(kube, 1)
        rig.leader.stop()
        rig.leader, rig.standby = rig.standby, rig.leader
        await rig.wait_for_rest(count)
