"""Samples, by what was measured and by contender."""

import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Results:
    def __init__(self) -> None:
        self.setting: dict[str, str] = {}
        self.samples: defaultdict[str, list[float]] = defaultdict(list)
        """Each name ends in its unit."""
        self.stages: dict[str, dict[str, float]] = {}
        """Mean seconds."""
        self._rounds: Counter[str] = Counter()

    def add(self, name: str, value: float) -> None:
        self.samples[name].append(value)

    def add_stages(self, name: str, taken: dict[str, float]) -> None:
        self._rounds[name] += 1
        means = self.stages.setdefault(name, {})
        for stage in means | taken:
            mean = means.get(stage, 0)
            means[stage] = mean + (taken.get(stage, 0) - mean) / self._rounds[name]

    def add_whole(self, name: str, taken: dict[str, float]) -> None:
        self.add_stages(name, taken)
        self.add(f"{name} s", sum(taken.values()))

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.add(name, time.perf_counter() - began)

    def median(self, name: str) -> float:
        return statistics.median(self.samples[name])

    def p95(self, name: str) -> float:
        """By nearest rank, so with fewer than 20 samples it is the worst."""
        ordered = sorted(self.samples[name])
        return ordered[math.ceil(0.95 * len(ordered)) - 1]
