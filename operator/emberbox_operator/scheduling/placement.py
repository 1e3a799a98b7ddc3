"""Chooses a node for a sandbox: pure functions that filter the nodes, and score those that are left."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from emberbox_api.kube import Json
from emberbox_api.machine import TaintEffect, Toleration, TolerationOperator
from emberbox_api.names import MAINTENANCE_ANNOTATION, NODE_LABEL, Maintenance
from emberbox_api.sandbox import SandboxSpec, State
from emberbox_api.sizes import from_mib
from emberbox_api.status import Reason
from emberbox_node.client import agent_address, peer_address
from emberbox_node.wire import Feature, Size
from emberbox_operator.runtime.errors import WaitError
from emberbox_operator.scheduling.features import why_too_old
from emberbox_operator.scheduling.inventory import Inventory

_SAMPLE = 32
"""How many nodes that fit are compared."""
_IMAGE_BONUS = 0.05
"""A node that has the image is chosen until it is this much fuller than another."""
_DATA_BONUS = 0.25
"""The same for a node that has the source of a copy."""
_OTHER_CLASS = "of another class"
_OUT_OF_SERVICE = "node.kubernetes.io/out-of-service"
_AUTOSCALERS_TAINTS = ("ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted")


@dataclass(frozen=True)
class NodeInfo:
    """The parts of a Node object that matter to the operator."""

    name: str
    address: str | None
    labels: dict[str, str]
    taints: list[Json]
    cordoned: bool
    maintenance: Maintenance | None
    peer_address: str | None = None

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
            peer_address=peer_address(node),
        )

    @property
    def takes_sandboxes(self) -> bool:
        return self.labels.get(NODE_LABEL) == "true"

    @property
    def is_out_of_service(self) -> bool:
        return any(each["key"] == _OUT_OF_SERVICE for each in self.taints)

    @property
    def isolation(self) -> set[tuple[str, str]]:
        """The taints with which an administrator keeps it for some sandboxes."""
        return {
            (each["key"], each.get("value", ""))
            for each in self.taints
            if each["effect"] != TaintEffect.PREFER_NO_SCHEDULE
            and not each["key"].startswith(("node.kubernetes.io/", *_AUTOSCALERS_TAINTS))
        }

    @property
    def is_closing(self) -> bool:
        """Whether it has been marked as each kind of drain marks a node first."""
        return self.cordoned or any(each["key"] in _AUTOSCALERS_TAINTS for each in self.taints)


@dataclass(frozen=True)
class Request:
    spec: SandboxSpec
    size: Size
    features: list[Feature]
    node_class: str | None = None
    """The class that its memory needs."""
    home: str | None = None
    """The node of its source. A copy may start there whatever that node's taints and class."""
    with_data: Collection[str] = ()
    """The nodes that have its source, or are getting it."""
    is_travelling: bool = False
    """Whether its data must be sent to any node but `home`."""
    needs_vm: bool | None = None
    """Whether it starts a VM where it goes. A new sandbox does unless it is stopped."""
    is_move: bool = False
    last_choice: str | None = None
    """Where its last move failed."""

    @property
    def runs(self) -> bool:
        return self.spec.state is not State.STOPPED if self.needs_vm is None else self.needs_vm

    @property
    def load(self) -> Size:
        """What the sandbox takes of its node. One that does not run takes only disk."""
        return self.size if self.runs else Size(cpu=0, memory_mib=0, disk_mib=self.size.disk_mib)


def choose(
    nodes: Sequence[NodeInfo], reachable: Mapping[str, Inventory], request: Request, now: float
) -> str:
    """Return the best of the first nodes that fit. If none does, raise a WaitError that counts the causes."""
    size, image = request.size, request.spec.source.image or ""
    rejections: Counter[str] = Counter()
    ranked, good = [], 0
    for node in _likeliest_first(nodes, reachable, request, now):
        if good == _SAMPLE:
            break
        if not node.takes_sandboxes:
            continue
        inventory = reachable.get(node.name)
        if why := why_unfit(node, inventory, request) or (inventory and _why_full(inventory, request)):
            rejections[why] += 1
        elif inventory:
            score = _fullness(inventory, size) - _IMAGE_BONUS * inventory.has_image(image, now)
            score -= _DATA_BONUS * (node.name in request.with_data)
            is_poor = node.name == request.last_choice or not inventory.restores(request.node_class)
            is_tainted = bool(node.taints and _untolerated(node, request.spec))
            ranked.append((is_poor and inventory.can_travel, is_tainted, score, inventory.count, node.name))
            good += not any(ranked[-1][:2])
    if ranked:
        return min(ranked)[-1]
    raise WaitError(Reason.UNSCHEDULABLE, _no_node_message(request, rejections))


def _likeliest_first(
    nodes: Sequence[NodeInfo], reachable: Mapping[str, Inventory], request: Request, now: float
) -> Iterator[NodeInfo]:
    """Up to half of the sample is of nodes that have the sandbox's source or its image."""
    image = request.spec.source.image

    def is_likely(node: NodeInfo) -> bool:
        inventory = reachable.get(node.name)
        return node.name in request.with_data or bool(image and inventory and inventory.has_image(image, now))

    likely = {each.name: each for each in itertools.islice(filter(is_likely, nodes), _SAMPLE // 2)}
    return itertools.chain(likely.values(), (each for each in nodes if each.name not in likely))


def why_unfit(node: NodeInfo, inventory: Inventory | None, request: Request) -> str | None:
    """Say what rules the node out, apart from room, in words that follow "the node is"."""
    is_home = node.name == request.home
    if why := _why_closed(node, request.spec.node_selector):
        return why
    if node.taints and not is_home and (why := _why_tainted(_untolerated(node, request.spec))):
        return why
    if not inventory:
        return "unreachable"
    needs = [*request.features, Feature.TRAVEL] if request.is_travelling and not is_home else request.features
    if why := why_too_old(needs, inventory.features):
        return why
    return None if is_home or inventory.restores(request.node_class) else _OTHER_CLASS


def may_have_class(nodes: Iterable[NodeInfo], reachable: Mapping[str, Inventory], request: Request) -> bool:
    """Whether some open node restores this memory, or might once it answers, has room or is upgraded."""
    causes = (why_unfit(node, reachable.get(node.name), request) for node in nodes)
    return any(why in (None, "unreachable", why_too_old([Feature.TRAVEL], ())) for why in causes)


def keepers(
    nodes: Iterable[NodeInfo],
    reachable: Mapping[str, Inventory],
    node_class: str | None,
    selector: Mapping[str, str] | None = None,
) -> list[str]:
    """Return the nodes that could take a copy of a Checkpoint, the best first."""
    ranked = [
        (bool(node.taints), inventory.used.disk_mib - inventory.capacity.disk_mib, node.name)
        for node in nodes
        if not _why_closed(node, selector)
        and (inventory := reachable.get(node.name))
        and inventory.can_travel
        and inventory.restores(node_class)
    ]
    return [name for _, _, name in sorted(ranked)]


def only_other_classes(
    nodes: Iterable[NodeInfo], reachable: Mapping[str, Inventory], node_class: str | None
) -> bool:
    """Whether there are open nodes and none restores this memory, as when a pool gets a new kernel."""
    open_nodes = list(nodes)
    return bool(keepers(open_nodes, reachable, None)) and not keepers(open_nodes, reachable, node_class)


def check_source_node(node: NodeInfo, inventory: Inventory | None, request: Request) -> None:
    """Raise a WaitError unless a copy may start on the node that has its source.

    Room is not checked: the agent makes the copy at once, and has it wait.
    """
    why = _why_closed(node, request.spec.node_selector)
    if not why and request.features:
        why = why_too_old(request.features, inventory.features) if inventory else "unreachable"
    if why:
        message = f"It must start on {node.name}, which has its source, and waits while that node is {why}."
        raise WaitError(Reason.UNSCHEDULABLE, message)


def _why_closed(node: NodeInfo, selector: Mapping[str, str] | None) -> str | None:
    if not node.takes_sandboxes:
        return f"not labelled {NODE_LABEL}=true"
    if node.taints and node.is_out_of_service:
        return "out of service"
    if node.is_closing:
        return "cordoned"
    if node.maintenance:
        return "in maintenance"
    if not (selector or {}).items() <= node.labels.items():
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
    size, runs, used, total = request.size, request.runs, inventory.used, inventory.capacity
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


def _no_node_message(request: Request, rejections: Counter[str]) -> str:
    if not rejections:
        return f"No node takes sandboxes. Run the node agent on one, and label it {NODE_LABEL}=true."
    size = request.size
    room = f"{size.cpu} CPU, {from_mib(size.memory_mib)} of memory and {from_mib(size.disk_mib)} of disk"
    which = f"a node of class {request.node_class}" if _OTHER_CLASS in rejections else "a node"
    causes = ", ".join(f"{count} {why}" for why, count in sorted(rejections.items()))
    if request.is_move:
        needs = f" It needs {which} with {room} free."
        is_relevant = any(why == _OTHER_CLASS or why.startswith("short of") for why in rejections)
        return f"No node can take it: {causes}.{needs if is_relevant else ''}"
    return f"It needs {which} with {room} free, and starts when there is one. Nodes: {causes}."
