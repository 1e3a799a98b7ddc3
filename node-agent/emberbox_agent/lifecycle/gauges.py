"""The metrics that are read when they are asked for: the store, and what each VM takes."""

from collections.abc import Iterator
from contextlib import suppress

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from emberbox_agent.lifecycle.node import Node
from emberbox_agent.lifecycle.quotas import published_bytes
from emberbox_agent.store import usage

_WHOSE = ["namespace", "sandbox"]


class Gauges(Collector):
    def __init__(self, node: Node) -> None:
        self._node = node

    def collect(self) -> Iterator[Metric]:
        residents, services = self._node.residents, self._node.services
        published = published_bytes(residents)
        store = GaugeMetricFamily("emberbox_store_bytes", "The node's checkpoint store", labels=["state"])
        store.add_metric(["published"], sum(published.values()))
        store.add_metric(["staging"], sum(each.reserved_bytes for each in residents))
        store.add_metric(["free"], usage.free(services.layout.root, services.settings.data))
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
        yield from (cpu, memory)
