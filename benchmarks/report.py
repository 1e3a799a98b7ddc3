"""The targets, and the results as text, JSON and a plot."""

import json
import os
import random
import re
from collections.abc import Mapping
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks.results import Results

_FEWEST_SAMPLES, _RESAMPLES = 3, 2000


class Target(NamedTuple):
    name: str
    limit: float
    measured: str
    over: str | None = None
    less: str | None = None

    @property
    def names(self) -> list[str]:
        return [name for name in (self.measured, self.over, self.less) if name]

    def value(self, samples: Mapping[str, list[float]]) -> float:
        value = median(samples[self.measured]) - (median(samples[self.less]) if self.less else 0)
        return value / median(samples[self.over]) if self.over else value

    def interval(self, samples: Mapping[str, list[float]]) -> tuple[float, float] | None:
        """Of 90%, by the bootstrap. None if there are too few samples for one."""
        if min(len(samples[name]) for name in self.names) < _FEWEST_SAMPLES:
            return None
        chance = random.Random(0)
        values = [
            self.value({name: chance.choices(samples[name], k=len(samples[name])) for name in self.names})
            for _ in range(_RESAMPLES)
        ]
        low, *_, high = quantiles(values, n=20)
        return low, high


TARGETS = [
    Target("resume / bare", 1, "resume s", "bare resume s"),
    Target("start from a checkpoint / bare", 1.2, "start s", "bare start s"),
    Target("start with a warm guest / bare", 0.6, "warm start s", "bare start s"),
    Target("pause / full-copy", 1 / 30, "pause 1024 MiB s", "full-copy pause 1024 MiB s"),
    Target("pause, 2 GiB / 256 MiB", 1.5, "pause 2048 MiB s", "pause 256 MiB s"),
    Target("50th cycle / 2nd", 1.2, "cycles 46-50 s", "cycles 2-6 s"),
    Target("freeze, 1 child / bare", 1.2, "freeze for 1 s", "bare freeze s"),
    Target("freeze, 20 from a Checkpoint / bare", 1.2, "freeze for 20 s", "bare freeze s"),
    Target("memory of an idle fork, MiB", 15, "fork PSS MiB"),
    Target("disk of an idle fork, MiB", 2, "fork disk MiB"),
    Target("downtime of a move / pause and resume", 2, "downtime s", "pause and resume s"),
    Target("bytes sent / bytes changed", 1.2, "handover sent MiB", "handover changed MiB"),
    Target("time of a transfer / zstd -1", 2, "transfer s", "zstd -1 s"),
    Target("extra memory in an agent, MiB", 64, "extra agent memory MiB"),
    Target("pause with a bucket / without", 1.1, "pause with a bucket s", "pause without a bucket s"),
    Target("bytes uploaded / bytes changed", 1.2, "uploaded MiB", "changed before the upload MiB"),
    Target(
        "resume from the bucket / download",
        1.5,
        "resume on an empty node s",
        "plain download s",
        less="local resume s",
    ),
    Target("extra memory for the bucket, MiB", 64, "most extra agent memory, bucket MiB"),
    Target("a request, brokered - direct, s", 0.002, "brokered request s", less="direct request s"),
    Target("rewind / pause and resume", 1.2, "rewind s", "local pause and resume s"),
    *(
        Target(
            f"start with a volume of {size} / without",
            1.5,
            f"start with a volume of {size} s",
            "start without a volume s",
        )
        for size in ("64Mi", "16Gi")
    ),
    Target("build with no change / warm start", 2, "build with no change s", "start from that build s"),
    Target("earlier steps repeated", 0, "earlier steps repeated"),
    Target("run_code / a command", 2, "run_code s", "a command s"),
    Target("fetched for a start / image", 0.1, "fetched for a start MiB", "large image MiB"),
    Target("start on demand / with the image", 2, "start on demand s", "start with the image s"),
    Target(
        "reading a filled image / converted", 1.1, "reading a filled image s", "reading a converted image s"
    ),
    Target("room for a conversion / image", 1.5, "peak room for a conversion MiB", "large image MiB"),
    Target("exec, SDK - agent, s", 0.03, "exec by the SDK s", less="exec at the agent s"),
    Target("apply to Ready / floor", 1.7, "apply s", "floor apply s"),
    Target("burst of 1,000 / floor", 2.5, "burst s", "floor burst s"),
    Target("writes to a sandbox", 3, "writes to a sandbox"),
    Target("writes for a sandbox, with Events", 3, "writes for a sandbox, with Events"),
    Target("failover at 10,000, s", 2, "at 10000: failover s"),
    *(
        target
        for count in (10_000, 50_000)
        for target in (
            Target(f"writes when {count:,} are idle", 0, f"at {count}: writes when idle"),
            Target(f"operator's KiB for each of {count:,}", 25, f"at {count}: operator KiB each"),
            Target(
                f"cost at {count:,} / at 1,000",
                1.3,
                f"at {count}: CPU a sandbox from {count - 1000} s",
                f"at {count}: CPU a sandbox from 0 s",
            ),
        )
    ),
    Target("--help, s", 0.3, "kubectl sandbox --help s"),
    Target("list, s", 0.4, "kubectl sandbox list s"),
]


def write(results: Results, directory: Path) -> None:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    setting = {"machine": f"{os.cpu_count()} CPUs, {processor and processor[1]}", **results.setting}
    figures = {
        name: {"median": results.median(name), "p95": results.p95(name), "samples": samples}
        for name, samples in results.samples.items()
    }
    judged = {
        each: each.value(results.samples) for each in TARGETS if results.samples.keys() >= set(each.names)
    }
    intervals = {each: each.interval(results.samples) for each in judged}

    print("", *(f"{name}: {value}" for name, value in setting.items()), sep="\n")
    print(f"\n{'':48}{'median':>10}{'p95':>10}{'n':>5}")
    for name, samples in results.samples.items():
        print(f"{name:48}{results.median(name):10.4g}{results.p95(name):10.4g}{len(samples):5}")
    for name, stages in results.stages.items():
        print(
            f"\n{name}, mean ms:", ", ".join(f"{stage} {1000 * mean:.0f}" for stage, mean in stages.items())
        )
    print(f"\n{'':48}{'measured':>10}{'90% interval':>20}{'at most':>10}")
    for target, value in judged.items():
        interval = " to ".join(f"{each:.3g}" for each in intervals[target] or ())
        verdict = "met" if value <= target.limit else "MISSED"
        print(f"{target.name:48}{value:10.3g}{interval:>20}{target.limit:10g}  {verdict}")

    directory.mkdir(parents=True, exist_ok=True)
    targets = {
        target.name: {"measured": value, "interval": intervals[target], "limit": target.limit}
        for target, value in judged.items()
    }
    content = {
        "format": 1,
        "setting": setting,
        "figures": figures,
        "stages": results.stages,
        "targets": targets,
    }
    (directory / "results.json").write_text(json.dumps(content, indent=1))
    _plot(judged, setting, directory / "results.png")
    print(f"\nThe JSON and the plot are in {directory}")


def _plot(judged: dict[Target, float], setting: dict[str, str], path: Path) -> None:
    shares = {each: value / each.limit if each.limit else value for each, value in reversed(judged.items())}
    figure = Figure(figsize=(9, 1.6 + 0.3 * len(shares)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a7f62" if judged[each] <= each.limit else "#c8553d" for each in shares]
    bars = axes.barh([each.name for each in shares], list(shares.values()), color=colours)
    axes.bar_label(
        bars, [f"{judged[each]:.3g} (at most {each.limit:g})" for each in shares], padding=3, fontsize=8
    )
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.margins(x=0.25)
    axes.set_xlabel("As a multiple of the target. Shorter is better.")
    figure.suptitle("\n".join(setting.values()), fontsize=9)
    figure.savefig(path, dpi=90)
