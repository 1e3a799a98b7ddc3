"""The metrics that are read when they are asked for: the store, and what each VM takes."""

from collections.abc import Iterator
from contextlib import suppress

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from emberbox_agent.lifecycle.node import Node
from emberbox_agent.network import audit

_WHOSE = ["namespace", "sandbox"]


class Gauges(Collector):
    def __init__(self, node: Node) -> None:
        self._node = node

    def collect(self) -> Iterator[Metric]:
        store = GaugeMetricFamily("emberbox_store_bytes", "The node's checkpoint store", labels=["state"])
        store.add_metric(["published"], self._node.deps.store.checkpoints.held_bytes())
        store.add_metric(["staging"], sum(each.reserved_bytes for each in self._node.workers))
        store.add_metric(["free"], self._node.deps.store.free_bytes())
        yield store


class SandboxGauges(Collector):
    """These name sandboxes, so they are not for everyone."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def collect(self) -> Iterator[Metric]:
        cpu = CounterMetricFamily("emberbox_sandbox_cpu_seconds", "Used by a sandbox's VM", labels=_WHOSE)
        memory = GaugeMetricFamily(
            "emberbox_sandbox_memory_bytes", "Charged to a sandbox's VM", labels=_WHOSE
        )
        # By name, since an orphan may have a namesake.
        for whose, vm in {
            (each.namespace, each.desired.name): each.vm for each in self._node.sandboxes if each.vm
        }.items():
            with suppress(OSError):
                seconds, charged = vm.jail.usage()
                cpu.add_metric(whose, seconds)
                memory.add_metric(whose, charged)
        requests = CounterMetricFamily(
            "emberbox_brokered_requests", "Made to the hosts of credentials", labels=[*_WHOSE, *audit.LABELS]
        )
        for each in (each for each in self._node.sandboxes if not each.desired.orphaned):
            for labels, count in list(each.credentials.audit.counts.items()):
                requests.add_metric((each.namespace, each.desired.name, *labels), count)
        yield from (cpu, memory, requests)
