"""The real operator and a real API server, with simulated agents."""

import asyncio
import os
import re
import secrets
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
from emberbox_local.downloads import control_plane
from emberbox_local.ports import is_listening
from emberbox_node import tls

NODES = 100
BURST = 1000
MANY = 10_000
_CREATORS = 16
_IDLE_SECONDS = 30
_TIMEOUT = 1800
_ROOT = Path(__file__).parents[1]


class Rig:
    def __init__(self, cluster_dir: ClusterDir) -> None:
        self.dir, self.plane, self.floor = cluster_dir, ControlPlane(cluster_dir), cluster_dir.daemon("floor")

    async def start_floor(self) -> None:
        self.floor.start(sys.executable, "-m", "benchmarks.floor", env=self.plane.environment(), cwd=_ROOT)
        self.floor.wait_until_ready(lambda: "watching" in self.floor.log.read_text(), 60)

    async def start_operator(self, objects: int) -> None:
        """Return when it has reconciled at least that many, and has come to rest."""
        port = self.dir.ports.claim("metrics")
        self.plane.start_operator(f"--metrics-port={port}", "--lease-seconds=120")
        async with asyncio.timeout(_TIMEOUT):
            while True:
                await asyncio.sleep(1)
                try:
                    text = (
                        build_opener(ProxyHandler({}))
                        .open(f"http://127.0.0.1:{port}/metrics")
                        .read()
                        .decode()
                    )
                except URLError:
                    continue
                seen = _sums(text)
                has_begun = (
                    seen["emberbox_agent_up"] == NODES and seen["emberbox_reconcile_seconds_count"] >= objects
                )
                if has_begun and not seen["emberbox_queue_depth"]:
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
def _rig(directory: Path, results: Results) -> Iterator[Rig]:
    """A new one for each round, so that no contender finds what another has left."""
    (cluster_dir := ClusterDir(directory / secrets.token_hex(4))).create()
    ready, agents, port = Rig(cluster_dir), cluster_dir.daemon("agents"), cluster_dir.ports.claim("agents")
    with ExitStack() as held:
        for stop in (ready.plane.stop, ready.floor.stop, agents.stop):
            held.callback(stop)
        identity = cluster_dir.agents_authority.server("agents", [tls.agent_hostname("*")])
        agents.start(sys.executable, "-m", "benchmarks.simulated", identity, str(port), cwd=_ROOT)
        ready.plane.start_kubernetes(control_plane.programs())
        ready.plane.apply([*crd.definitions(), *access.objects(), *manifests.roles()])
        address = f"127.0.0.1:{port}"
        ready.plane.apply(manifests.node(f"node-{number}", address, address) for number in range(NODES))
        agents.wait_until_ready(lambda: is_listening(port), 60)
        results.setting["scale"] = f"Kubernetes {control_plane.KUBERNETES}, with {NODES} SIMULATED agents"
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
    settled = None
    while settled != (latest := rig.writes()):
        settled = latest
        await asyncio.sleep(1)
    return latest


async def _burst(rig: Rig, kube: Kube) -> tuple[float, dict[str, float], Counter[str]]:
    """Its seconds; and once the Events have followed, CPU seconds for each sandbox, and all writes."""
    writes, cpu = rig.writes(), rig.cpu_seconds()
    seconds = await _until_ready(kube, BURST)
    settled = await _settled_writes(rig)
    return seconds, {name: used / BURST for name, used in (rig.cpu_seconds() - cpu).items()}, settled - writes


async def apply(directory: Path, results: Results) -> None:
    for prefix in ("floor ", "") * 2:
        with _rig(directory, results) as rig:
            await (rig.start_floor() if prefix else rig.start_operator(NODES))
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


async def scale(directory: Path, results: Results) -> None:
    with _rig(directory, results) as rig:
        await rig.start_operator(NODES)
        async with Kube.connect(str(rig.dir.kubeconfig)) as kube:
            await _until_ready(kube, NODES)
            await _settled_writes(rig)
            for count in range(BURST, MANY + 1, BURST):
                seconds, cpu, _ = await _burst(rig, kube)
                if count in (BURST, MANY):
                    results.add(f"burst to {count} s", seconds)
                    results.add(f"CPU a sandbox at {count} s", cpu["operator"])
                    results.add_stages(f"burst to {count}, CPU for each sandbox", cpu)
        await _at_rest(rig, results)


async def _at_rest(rig: Rig, results: Results) -> None:
    before, cpu_before = rig.writes(), rig.cpu_seconds()
    await asyncio.sleep(_IDLE_SECONDS)
    results.add("operator idle, share of a CPU", (rig.cpu_seconds() - cpu_before)["operator"] / _IDLE_SECONDS)
    peak = rig.peak_mib("operator")
    rig.plane.operator.stop()
    with results.timing("operator restart s"):
        await rig.start_operator(MANY)
    await asyncio.sleep(5)
    results.add("operator peak MiB", max(peak, rig.peak_mib("operator")))
    results.add("API server peak MiB", rig.peak_mib("kube-apiserver"))
    results.add("etcd's database MiB", rig.stored_mib())
    results.add("writes when idle", (rig.writes() - before).total())
