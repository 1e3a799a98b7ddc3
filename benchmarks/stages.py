"""Where a node agent's time goes, by its own metrics."""

import json
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from emberbox_local.cluster import Cluster
from emberbox_local.downloads import debian
from emberbox_local.nodes.node import CAPACITY

_Naming = Callable[[str, str], str | None]
"""The name under which an operation's stage is counted, if it is."""


def timed_cluster(directory: Path, **settings: object) -> Cluster:
    """For one node, whose agent serves its metrics."""
    cluster = Cluster(directory)
    cluster.dir.create()
    settings |= {
        "metricsPort": cluster.dir.ports.claim("metrics"),
        "capacity": CAPACITY | {"memoryOvercommit": 2},
    }
    (directory / "agent-settings.json").write_text(json.dumps(settings))
    return cluster


def stages(cluster: Cluster, *operations: str) -> AbstractContextManager[dict[str, float]]:
    """Yield what afterwards holds the seconds that each stage of these operations took meanwhile."""
    return _taken(cluster, lambda operation, stage: stage if operation in operations else None)


def whole_operations(cluster: Cluster) -> AbstractContextManager[dict[str, float]]:
    return _taken(cluster, lambda operation, stage: operation if stage == "total" else None)


@contextmanager
def _taken(cluster: Cluster, naming: _Naming) -> Iterator[dict[str, float]]:
    taken, before = dict[str, float](), _seconds(cluster, naming)
    yield taken
    after = _seconds(cluster, naming)
    taken |= {name: after[name] - before[name] for name in after if after[name] > before[name]}


def _seconds(cluster: Cluster, naming: _Naming) -> defaultdict[str, float]:
    busybox = shlex.quote(str(debian.files() / "busybox"))
    url = f"http://127.0.0.1:{cluster.dir.ports['metrics']}/metrics"
    text = cluster.nodes[0].run(f"{busybox} wget -Y off -qO- {url} | grep ^emberbox_operation_seconds_sum")
    seconds = defaultdict[str, float](float)
    for sample in (each for family in text_string_to_metric_families(text) for each in family.samples):
        if name := naming(sample.labels["operation"], sample.labels["stage"]):
            seconds[name] += sample.value
    return seconds
