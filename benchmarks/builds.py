"""A build from the cache, and `run_code`, through the SDK and the operator."""

import time
from pathlib import Path

from benchmarks.contenders import IMAGE
from benchmarks.results import Results
from emberbox import Checkpoint, Config, Sandbox, e2b_templates
from emberbox_local.cluster import Cluster

SAMPLES = 5
CALLS = 20
_REST_SECONDS = 3
"""For the node to make its spare VMMs again."""


def measure(directory: Path, results: Results) -> None:
    cluster = Cluster(directory / "builds")
    try:
        cluster.up(offline=True, e2b=True)
        cluster.build_templates()
        config = Config(kubeconfig=str(cluster.dir.kubeconfig), wait=900)
        _builds(directory, config, results)
        _calls(config, results)
    finally:
        cluster.down(purge=True)


def _builds(directory: Path, config: Config, results: Results) -> None:
    (context := directory / "context").mkdir()
    (context / "file").write_bytes(bytes(1 << 20))

    def build(last: int) -> int:
        """Return how many of the earlier steps ran."""
        said: list[str] = []
        steps = f"FROM {IMAGE}\nCOPY file /\nRUN cp /file /copy\nRUN echo {last} > /last\n"
        (context / "Dockerfile").write_text(steps)
        Checkpoint.build(
            "app",
            context,
            memory="256Mi",
            disk="256Mi",
            config=config,
            on_log=lambda each: said.append(each.text),
        )
        return sum(each.startswith(("Step 1", "Step 2")) and not each.endswith("cached") for each in said)

    if build(0) != 2:
        raise RuntimeError("the log of a first build does not show its steps")
    for number in range(1, SAMPLES + 1):
        with results.timing("build with a new last step s"):
            results.add("earlier steps repeated", build(number))
        time.sleep(_REST_SECONDS)
        with results.timing("build with no change s"):
            build(number)
        with results.timing("start from that build s"):
            sandbox = Sandbox.create(checkpoint="app", config=config)
            sandbox.run("true", check=True)
        sandbox.delete()


def _calls(config: Config, results: Results) -> None:
    with Sandbox.create(checkpoint=e2b_templates.INTERPRETER, config=config) as sandbox:
        calls = {"run_code s": lambda: sandbox.run_code("1"), "a command s": lambda: sandbox.run("true")}
        for call in calls.values():
            call()
        for _ in range(CALLS):
            for name, call in calls.items():
                with results.timing(name):
                    call()
