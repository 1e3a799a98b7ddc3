"""A rewind, and a start with a volume, through the SDK and the operator."""

import time
import warnings
from pathlib import Path

from benchmarks.contenders import IMAGE
from benchmarks.gauges import DIRTY_16_MIB
from benchmarks.results import Results
from benchmarks.stages import timed_cluster, whole_operations
from emberbox import Config, CopiedCredentialsWarning, Sandbox, Volume
from emberbox_local.cluster import Cluster

SAMPLES = 5
_REST_SECONDS = 3
"""For the node to make its spare VMMs again."""


def measure(directory: Path, results: Results) -> None:
    warnings.simplefilter("ignore", CopiedCredentialsWarning)
    cluster = timed_cluster(directory / "undo")
    try:
        cluster.up(offline=True)
        config = Config(kubeconfig=str(cluster.dir.kubeconfig), wait=900)
        with Sandbox.create(image=IMAGE, memory="256Mi", disk="256Mi", ttl=0, config=config) as sandbox:
            base = sandbox.checkpoint()
            _rewinds(sandbox, results)
        _starts(cluster, base, config, results)
    finally:
        cluster.down(purge=True)


def _rewinds(sandbox: Sandbox, results: Results) -> None:
    def pause_and_resume() -> None:
        sandbox.pause()
        sandbox.resume()

    sandbox.run(DIRTY_16_MIB, check=True)
    target = sandbox.checkpoint()
    operations = {"local pause and resume s": pause_and_resume, "rewind s": lambda: sandbox.rewind(target)}
    for _ in range(SAMPLES):
        for name, operation in operations.items():
            sandbox.run(DIRTY_16_MIB, check=True)
            time.sleep(_REST_SECONDS)
            with results.timing(name):
                operation()


def _starts(cluster: Cluster, base: str, config: Config, results: Results) -> None:
    """Each volume has had a writer before, which has left 16 MiB."""
    mounts: dict[str, dict[str, str]] = {"start without a volume": {}}
    for size in ("64Mi", "16Gi"):
        volume = mounts[f"start with a volume of {size}"] = {
            "/data": Volume.create(size=size, config=config).name
        }
        with Sandbox.create(checkpoint=base, volumes=volume, config=config) as writer:
            writer.run("yes | head -c 16m > /data/file", check=True)
    for _ in range(SAMPLES):
        for name, volume in mounts.items():
            with whole_operations(cluster) as taken:
                time.sleep(_REST_SECONDS)
                with results.timing(f"{name} s"):
                    sandbox = Sandbox.create(checkpoint=base, volumes=volume, config=config)
                    sandbox.run("true", check=True)
            results.add_stages(name, taken)
            sandbox.delete()
