"""A build from the cache, `run_code` and a start from `base`, through the SDKs and the operator."""

import time
from pathlib import Path

import e2b

from benchmarks.contenders import IMAGE
from benchmarks.results import Results
from emberbox import Checkpoint, Config, Sandbox, e2b_templates
from emberbox_local.cluster import Cluster

SAMPLES = 5
CALLS = 20
_REST_SECONDS = 3
"""For the node to make its spare VMMs again."""
_WARMING_SECONDS = 8
_TICKS_PER_SECOND = 100


def measure(directory: Path, results: Results) -> None:
    cluster = Cluster(directory / "builds")
    try:
        cluster.up(offline=True, e2b=True)
        cluster.build_templates()
        config = Config(kubeconfig=str(cluster.dir.kubeconfig), wait=900)
        _builds(directory, config, results)
        _calls(config, results)
        _creations(cluster, config, results)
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
        pids = sandbox.run_code("import os; print(os.getpid(), os.getppid())").stdout.split()
        before = _cpu_seconds(sandbox, pids)
        for _ in range(CALLS):
            for name, call in calls.items():
                with results.timing(name):
                    call()
        stages = zip(("Jupyter's kernel", "its server"), before, _cpu_seconds(sandbox, pids), strict=True)
        results.add_stages("CPU of run_code", {name: (end - start) / CALLS for name, start, end in stages})


def _cpu_seconds(sandbox: Sandbox, pids: list[str]) -> list[float]:
    stats = sandbox.run(["cat", *(f"/proc/{pid}/stat" for pid in pids)], check=True).stdout
    return [sum(map(int, line.split()[13:15])) / _TICKS_PER_SECOND for line in stats.splitlines()]


def _creations(cluster: Cluster, config: Config, results: Results) -> None:
    """What a user waits for. The first rounds are off the clock, and earn the template its warm guests."""
    url, key = cluster.control_plane.public_url, cluster.control_plane.api_key_file.read_text()
    for round in range(-2, CALLS // 2):
        time.sleep(_WARMING_SECONDS)
        began = time.perf_counter()
        with Sandbox.create(checkpoint="base", config=config) as ours:
            created = time.perf_counter()
            ours.run("true", check=True)
            if round >= 0:
                results.add_whole("SDK create", _stages(began, created))
        time.sleep(_WARMING_SECONDS)
        began = time.perf_counter()
        with e2b.Sandbox.create(api_key=key, api_url=url, sandbox_url=url) as theirs:
            created = time.perf_counter()
            theirs.commands.run("true")
            if round >= 0:
                results.add_whole("E2B create", _stages(began, created))


def _stages(began: float, created: float) -> dict[str, float]:
    return {"create": created - began, "command": time.perf_counter() - created}
