"""An image of 1 GiB, on a node that has none of it."""

import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.results import Results
from emberbox import Config, Sandbox
from emberbox_agent.store.chunks import CHUNK
from emberbox_local.cluster import Cluster
from emberbox_local.downloads import debian, images
from emberbox_local.nodes.node import Node
from emberbox_local.shell import run

IMAGE = "emberbox.local/large"
_FILES, _FILE_BYTES = 256, 4 << 20
_READ_ALL = "echo 3 > /proc/sys/vm/drop_caches; cat /data/* > /dev/null"
_POLL_SECONDS = 2
SAMPLES = 3


def measure(directory: Path, results: Results) -> None:
    cluster = Cluster(directory / "images")
    try:
        cluster.up(nodes=2, offline=True)
        cluster.registry.push("large", _layout(directory))
        _measure(*cluster.nodes, Config(kubeconfig=str(cluster.dir.kubeconfig), wait=3600), results)
    finally:
        cluster.down(purge=True)


def _layout(directory: Path) -> Path:
    """Half of each file is random, so it compresses about as well as programs do."""
    for name in ("bin", "data"):
        (directory / "root" / name).mkdir(parents=True)
    run(shutil.copy(debian.files() / "busybox", directory / "root/bin"), "--install", directory / "root/bin")
    for number in range(_FILES):
        content = random.Random(number).randbytes(_FILE_BYTES // 2).hex()
        (directory / f"root/data/{number}").write_text(content)
    images.write_layout(directory / "layout", directory / "root", {})
    return directory / "layout"


def _measure(first: Node, second: Node, config: Config, results: Results) -> None:
    def start(node: Node) -> Sandbox:
        spec = {"nodeSelector": {"kubernetes.io/hostname": node.name}}
        sandbox = Sandbox.create(image=IMAGE, memory="256Mi", disk="256Mi", ttl=0, spec=spec, config=config)
        sandbox.run("true", check=True)
        return sandbox

    def used() -> int:
        return int(first.run(f"df --output=used -B1 {first.store}").split()[1])

    with ThreadPoolExecutor() as threads, results.timing("conversion and start s"):
        samples, converting = [used()], threads.submit(start, first)
        while not converting.done():
            samples.append(used())
            time.sleep(_POLL_SECONDS)
    converting.result().delete()
    results.add("large image MiB", _FILES * _FILE_BYTES >> 20)
    results.add("peak room for a conversion MiB", (max(samples) - samples[0]) >> 20)
    for _ in range(SAMPLES):
        with results.timing("start with the image s"):
            local = start(first)
        with results.timing("reading a converted image s"):
            local.run(_READ_ALL, check=True)
        local.delete()

    with results.timing("start on demand s"):
        remote = start(second)
    present = int(second.run(f"cat {second.store}/shared/*/present | tr -d '\\0' | wc -c"))
    results.add("fetched for a start MiB", present * CHUNK / (1 << 20))
    with results.timing("from that start until whole s"):
        while "data" in second.run(f"ls {second.store}/shared/*").split():
            time.sleep(_POLL_SECONDS)
    for _ in range(SAMPLES):
        with results.timing("reading a filled image s"):
            remote.run(_READ_ALL, check=True)
