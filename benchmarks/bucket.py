"""Pausing with a bucket, and resuming from it, through the SDK and the operator."""

import asyncio
import json
import shlex
import sys
from pathlib import Path

from benchmarks.contenders import IMAGE
from benchmarks.gauges import DIRTY_16_MIB, chunks_script, memory_of, reset_peak
from benchmarks.results import Results
from benchmarks.stages import stages, timed_cluster, whole_operations
from emberbox import AsyncSandbox, Config
from emberbox_api.sizes import MIB
from emberbox_local.cluster import Cluster
from emberbox_local.nodes import emulated
from emberbox_local.nodes.node import python_path
from emberbox_local.shell import run
from emberbox_node.bucket import index, layout
from emberbox_node.bucket.client import Bucket, BucketSettings
from emberbox_operator.bucket import heads
from emberbox_operator.bucket.heads import Head
from emberbox_operator.bucket.keys import Keyring

PAUSES = 5
RESUMES = 3
_NAMESPACE = "default"

# It gets the objects whole, four at a time, onto the node's disk, and prints the seconds.
_DOWNLOAD = """
import json, os, sys, time
from concurrent.futures import ThreadPoolExecutor
from emberbox_node.bucket.client import Bucket, BucketSettings
bucket = Bucket(BucketSettings(**json.load(open(sys.argv[1]))["bucket"]))
def get(path):
    with open(os.path.join(sys.argv[2], os.path.basename(path)), "wb") as file:
        file.writelines(bucket.stream(path))
        file.flush()
        os.fsync(file.fileno())
began = time.perf_counter()
list(ThreadPoolExecutor(4).map(get, sys.argv[3:]))
print(time.perf_counter() - began)
"""


def measure(directory: Path, results: Results) -> None:
    cluster = timed_cluster(directory / "with-bucket", upkeep={"grace": 0})
    try:
        cluster.up(offline=True, bucket=True)
        rig = _Rig(cluster, results)
        with asyncio.Runner() as runner:
            runner.run(rig.pauses())
            runner.run(rig.resumes())
    finally:
        cluster.down(purge=True)


class _Rig:
    def __init__(self, cluster: Cluster, results: Results) -> None:
        self._cluster, self._results, self._node = cluster, results, cluster.nodes[0]
        self._bucket = Bucket(BucketSettings(**cluster.bucket.settings()))
        self._config = Config(kubeconfig=str(cluster.dir.kubeconfig), wait=900)
        self._kept = AsyncSandbox("kept", self._config)

    async def pauses(self) -> None:
        """The first pause of each uploads or stores all that the boot touched, so it is off the clock."""
        local, results, node = AsyncSandbox("local", self._config), self._results, self._node
        for each, durability in ((self._kept, "Bucket"), (local, "Node")):
            await AsyncSandbox.create(
                each.name, image=IMAGE, memory="1Gi", disk="256Mi", ttl=0, config=self._config
            )
            self._kubectl(
                "patch",
                "sandbox",
                each.name,
                "--type=merge",
                "-p",
                json.dumps({"spec": {"durability": durability}}),
            )
            await each.run(DIRTY_16_MIB, check=True)
            resident = reset_peak(node)
            await each.pause(durable=each is self._kept)
            if each is self._kept:
                results.add("extra agent memory, bucket MiB", memory_of(node, "VmHWM") - resident)
        for _ in range(PAUSES):
            node.run(f"cp -al {await self._checkpoint()} {(before := node.store / 'scratch/before')}")
            size = self._size()
            for each, name in ((local, "pause without a bucket"), (self._kept, "pause with a bucket")):
                await each.resume()
                await each.run(DIRTY_16_MIB, check=True)
                with stages(self._cluster, "pause") as taken:
                    await asyncio.sleep(5)
                    with results.timing(f"{name} s"):
                        await each.pause()
                    if each is self._kept:
                        with results.timing("from paused to durable s"):
                            await each.pause(durable=True)
                results.add_stages(name, taken)
            results.add("uploaded MiB", (self._size() - size) / MIB)
            changed = node.run(f"{chunks_script(before, await self._checkpoint())}; rm -r {before}")
            results.add("changed before the upload MiB", float(changed))
        await local.delete()

    async def resumes(self) -> None:
        results, node = self._results, self._node
        for _ in range(RESUMES):
            await asyncio.sleep(5)
            with results.timing("local resume s"):
                await self._kept.resume()
            await self._kept.pause(durable=True)
            self._kubectl("drain", node.name, "--ignore-daemonsets")
            self._kubectl("uncordon", node.name)
            run(self._cluster.dir.bin / "kubectl-sandbox", "gc", env=self._cluster.environment())
            assert not node.run(
                f"ls {node.store}/blobs/*/rootfs {node.store}/checkpoints/* 2>/dev/null || true"
            )
            self._download()
            resident = reset_peak(node)
            with whole_operations(self._cluster) as taken:
                await asyncio.sleep(5)
                with results.timing("resume on an empty node s"):
                    await self._kept.resume()
            results.add_stages("resume on an empty node", taken)
            results.add("extra agent memory, bucket MiB", memory_of(node, "VmHWM") - resident)
            await self._kept.pause(durable=True)
        samples = results.samples["extra agent memory, bucket MiB"]
        results.add("most extra agent memory, bucket MiB", max(samples))

    def _download(self) -> None:
        node, paths = self._node, self._objects()
        self._results.add("plain download MiB", sum(self._bucket.stat(each).size for each in paths) / MIB)
        is_emulated = isinstance(node, emulated.EmulatedNode)
        settings = "/etc/emberbox/agent.json" if is_emulated else str(node.directory / "agent.json")
        python = [
            "env",
            f"PYTHONPATH={':'.join(map(str, python_path()))}",
            str(Path(sys.executable).resolve()),
        ]
        target = str(node.store / "scratch/plain")
        command = shlex.join([*python, "-SBc", _DOWNLOAD, settings, target, *paths])
        self._results.add("plain download s", float(node.run(f"mkdir {target}; {command}; rm -r {target}")))

    def _objects(self) -> list[str]:
        """Those that an empty node needs. It has its own Firecracker and kernel."""
        keyring = Keyring(self._bucket, self._cluster.bucket.root_key)
        keyring.read_roots()
        keyring.load(_NAMESPACE)
        latest = (each[-1].path for each in heads.listing(self._bucket, _NAMESPACE).values())
        (head,) = (each for path in latest if isinstance(each := heads.read(keyring, _NAMESPACE, path), Head))
        present = self._node.run(f"ls {self._node.store}/blobs").split()
        names = [
            head.stored.index,
            *(name for blob, name in head.stored.blobs.items() if blob not in present),
        ]
        key = keyring.for_data(_NAMESPACE, head.key_id)
        packs = (
            each for name in names for each in index.read_header(self._bucket, key, _NAMESPACE, name).packs
        )
        return [
            *(layout.path(_NAMESPACE, layout.INDEXES, name) for name in names),
            *(layout.path(_NAMESPACE, layout.PACKS, each.name) for each in packs),
        ]

    def _size(self) -> int:
        return sum(each.size for each in self._bucket.entries(layout.path(_NAMESPACE)))

    async def _checkpoint(self) -> Path:
        stored = (await self._kept.status()).checkpoint
        assert stored
        return self._node.store / "checkpoints" / stored.id

    def _kubectl(self, *arguments: str) -> None:
        self._cluster.control_plane.kubectl(*arguments)
