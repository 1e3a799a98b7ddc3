"""Which node may take a sandbox, and which is best. Pure functions of what is known of the nodes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from emberbox_api.kube import Json
from emberbox_api.machine import TaintEffect, Toleration, TolerationOperator
from emberbox_api.names import MAINTENANCE_ANNOTATION, NODE_LABEL, Maintenance
from emberbox_api.sandbox import SandboxSpec, State
from emberbox_api.sizes import from_mib
from emberbox_node.client import agent_address
from emberbox_node.wire import Feature, Size
from emberbox_operator.agents import features
from emberbox_operator.agents.connection import Link

_IMAGE_BONUS = 0.05
"""A node that holds the image is chosen until it is this much fuller than another."""


@dataclass(frozen=True)
class NodeFacts:
    address: str | None
    labels: dict[str, str]
    taints: list[Json]
    cordoned: bool
    maintenance: Maintenance | None

    @classmethod
    def of(cls, node: Json) -> Self:
        spec, metadata = node.get("spec", {}), node["metadata"]
        asked = metadata.get("annotations", {}).get(MAINTENANCE_ANNOTATION)
        return cls(
            address=agent_address(node),
            labels=metadata.get("labels", {}),
            taints=spec.get("taints", []),
            cordoned=spec.get("unschedulable", False),
            maintenance=Maintenance(asked) if asked in list(Maintenance) else None,
        )

    @property
    def takes_sandboxes(self) -> bool:
        return self.labels.get(NODE_LABEL) == "true"


def objection(node: NodeFacts, spec: SandboxSpec) -> str | None:
    """What keeps any new sandbox of that spec off the node, a copy too."""
    if not node.takes_sandboxes:
        return f"not labelled {NODE_LABEL}=true"
    if node.cordoned:
        return "cordoned"
    if node.maintenance:
        return "in maintenance"
    if not (spec.node_selector or {}).items() <= node.labels.items():
        return "not matched by nodeSelector"
    return None


def choose(
    nodes: Mapping[str, NodeFacts],
    links: Mapping[str, Link],
    spec: SandboxSpec,
    size: Size,
    needs: list[Feature],
) -> Link | str:
    """The best node for a sandbox from an image, or why there is none."""
    objections: Counter[str] = Counter()
    ranked = []
    for name, node in nodes.items():
        if not node.takes_sandboxes:
            continue
        link, taints = links.get(name), _untolerated(node, spec)
        barring = next((each for each in taints if each["effect"] != TaintEffect.PREFER_NO_SCHEDULE), None)
        if why := objection(node, spec) or (barring and f"tainted with {barring['key']}"):
            objections[why] += 1
        elif not link or not link.up:
            objections["out of reach"] += 1
        elif why := features.objection(needs, link.features):
            objections[why] += 1
        elif lack := _lack(link, size, runs=spec.state is not State.STOPPED):
            objections[f"short of {lack}"] += 1
        else:
            bonus = _IMAGE_BONUS * link.holds(spec.source.image or "")
            ranked.append((bool(taints), _fullness(link, size) - bonus, link.count, name))
    if ranked:
        return links[min(ranked)[-1]]
    if not objections:
        return f"No node takes sandboxes. Run an agent on one and label it {NODE_LABEL}=true."
    room = f"{size.cpu} CPU, {from_mib(size.memory_mib)} of memory and {from_mib(size.disk_mib)} of disk"
    causes = ", ".join(f"{count} {why}" for why, count in sorted(objections.items()))
    return f"It needs a node with {room} free, and starts when there is one. Nodes: {causes}."


def _untolerated(node: NodeFacts, spec: SandboxSpec) -> list[Json]:
    tolerations = spec.tolerations or ()
    return [taint for taint in node.taints if not any(_tolerates(each, taint) for each in tolerations)]


def _tolerates(toleration: Toleration, taint: Json) -> bool:
    any_value = toleration.operator is TolerationOperator.EXISTS
    return (
        toleration.effect in (None, taint["effect"])
        and toleration.key in (None, "", taint["key"])
        and (any_value or (toleration.value or "") == taint.get("value", ""))
    )


def _lack(link: Link, size: Size, runs: bool) -> str | None:
    """One that is not to run yet must still fit the node when that is empty."""
    used, total = link.used, link.capacity
    if size.cpu + used.cpu * runs > total.cpu:
        return "CPU"
    if size.memory_mib + used.memory_mib * runs > total.memory_mib:
        return "memory"
    return "disk" if size.disk_mib + used.disk_mib > total.disk_mib else None


def _fullness(link: Link, size: Size) -> float:
    """Of whatever would then be scarcest."""
    used, total = link.used, link.capacity
    return max(
        (size.cpu + used.cpu) / total.cpu,
        (size.memory_mib + used.memory_mib) / total.memory_mib,
        (size.disk_mib + used.disk_mib) / total.disk_mib,
    )
