"""Chooses a node for a sandbox: pure functions that filter the nodes, and score those that are left."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from emberbox_api.kube import Json
from emberbox_api.machine import TaintEffect, Toleration, TolerationOperator
from emberbox_api.names import MAINTENANCE_ANNOTATION, NODE_LABEL, Maintenance
from emberbox_api.sandbox import SandboxSpec, State
from emberbox_api.sizes import from_mib
from emberbox_api.status import Reason
from emberbox_node.client import agent_address
from emberbox_node.wire import Feature, Size
from emberbox_operator.runtime.errors import WaitError
from emberbox_operator.scheduling.features import why_too_old
from emberbox_operator.scheduling.inventory import Inventory

_IMAGE_BONUS = 0.05
"""A node that has the image is chosen until it is this much fuller than another."""


@dataclass(frozen=True)
class NodeInfo:
    """The parts of a Node object that matter to the operator."""

    name: str
    address: str | None
    labels: dict[str, str]
    taints: list[Json]
    cordoned: bool
    maintenance: Maintenance | None

    @classmethod
    def of(cls, node: Json) -> Self:
        spec, metadata = node.get("spec", {}), node["metadata"]
        mode = metadata.get("annotations", {}).get(MAINTENANCE_ANNOTATION)
        return cls(
            name=metadata["name"],
            address=agent_address(node),
            labels=metadata.get("labels", {}),
            taints=spec.get("taints", []),
            cordoned=spec.get("unschedulable", False),
            maintenance=Maintenance(mode) if mode in list(Maintenance) else None,
        )

    @property
    def takes_sandboxes(self) -> bool:
        return self.labels.get(NODE_LABEL) == "true"


@dataclass(frozen=True)
class Request:
    spec: SandboxSpec
    size: Size
    features: list[Feature]

    @property
    def load(self) -> Size:
        """What the sandbox takes of its node. A stopped one takes only disk."""
        is_stopped = self.spec.state is State.STOPPED
        return Size(cpu=0, memory_mib=0, disk_mib=self.size.disk_mib) if is_stopped else self.size


def choose(
    nodes: Iterable[NodeInfo], reachable: Mapping[str, Inventory], request: Request, now: float
) -> str:
    """Return the name of the best node. If none will do, raise a WaitError that counts the causes."""
    spec, size, image = request.spec, request.size, request.spec.source.image or ""
    rejections: Counter[str] = Counter()
    ranked = []
    for node in nodes:
        if not node.takes_sandboxes:
            continue
        taints = node.taints and _untolerated(node, spec)
        if why := _why_closed(node, spec) or (taints and _why_tainted(taints)):
            rejections[why] += 1
        elif not (inventory := reachable.get(node.name)):
            rejections["unreachable"] += 1
        elif why := why_too_old(request.features, inventory.features) or _why_full(inventory, request):
            rejections[why] += 1
        else:
            score = _fullness(inventory, size) - _IMAGE_BONUS * inventory.has_image(image, now)
            ranked.append((bool(taints), score, inventory.count, node.name))
    if ranked:
        return min(ranked)[-1]
    raise WaitError(Reason.UNSCHEDULABLE, _no_node_message(size, rejections))


def check_source_node(node: NodeInfo, inventory: Inventory | None, request: Request) -> None:
    """Raise a WaitError unless a copy may start on the node that has its source.

    Taints are not checked, since the copy has no other choice. Nor is room: the agent makes the copy wait.
    """
    why = _why_closed(node, request.spec)
    if not why and request.features:
        why = why_too_old(request.features, inventory.features) if inventory else "unreachable"
    if why:
        message = f"It must start on {node.name}, which has its source, and waits while that node is {why}."
        raise WaitError(Reason.UNSCHEDULABLE, message)


def _why_closed(node: NodeInfo, spec: SandboxSpec) -> str | None:
    if not node.takes_sandboxes:
        return f"not labelled {NODE_LABEL}=true"
    if node.cordoned:
        return "cordoned"
    if node.maintenance:
        return "in maintenance"
    if not (spec.node_selector or {}).items() <= node.labels.items():
        return "not matched by nodeSelector"
    return None


def _why_tainted(untolerated: list[Json]) -> str | None:
    keys = [each["key"] for each in untolerated if each["effect"] != TaintEffect.PREFER_NO_SCHEDULE]
    return f"tainted with {keys[0]}" if keys else None


def _untolerated(node: NodeInfo, spec: SandboxSpec) -> list[Json]:
    tolerations = spec.tolerations or ()
    return [taint for taint in node.taints if not any(_tolerates(each, taint) for each in tolerations)]


def _tolerates(toleration: Toleration, taint: Json) -> bool:
    any_value = toleration.operator is TolerationOperator.EXISTS
    return (
        toleration.effect in (None, taint["effect"])
        and toleration.key in (None, "", taint["key"])
        and (any_value or (toleration.value or "") == taint.get("value", ""))
    )


def _why_full(inventory: Inventory, request: Request) -> str | None:
    """A stopped sandbox needs no free CPU or memory, but must fit the node when that is empty."""
    size, used, total = request.size, inventory.used, inventory.capacity
    runs = request.spec.state is not State.STOPPED
    if size.cpu + used.cpu * runs > total.cpu:
        return "short of CPU"
    if size.memory_mib + used.memory_mib * runs > total.memory_mib:
        return "short of memory"
    return "short of disk" if size.disk_mib + used.disk_mib > total.disk_mib else None


def _fullness(inventory: Inventory, size: Size) -> float:
    """The share of its scarcest resource that the node would use, with the sandbox on it."""
    used, total = inventory.used, inventory.capacity
    return max(
        (size.cpu + used.cpu) / total.cpu,
        (size.memory_mib + used.memory_mib) / total.memory_mib,
        (size.disk_mib + used.disk_mib) / total.disk_mib,
    )


def _no_node_message(size: Size, rejections: Counter[str]) -> str:
    if not rejections:
        return f"No node takes sandboxes. Run the node agent on one, and label it {NODE_LABEL}=true."
    room = f"{size.cpu} CPU, {from_mib(size.memory_mib)} of memory and {from_mib(size.disk_mib)} of disk"
    causes = ", ".join(f"{count} {why}" for why, count in sorted(rejections.items()))
    return f"It needs a node with {room} free, and starts when there is one. Nodes: {causes}."
