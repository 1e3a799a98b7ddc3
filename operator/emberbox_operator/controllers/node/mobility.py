"""Estimates whether all that a node has could go to other nodes now, and says what could not."""

import json

from emberbox_api.checkpoint import Checkpoint
from emberbox_api.kube import Json
from emberbox_api.move import MoveStep
from emberbox_api.sandbox import OnMemoryLoss, SandboxSpec
from emberbox_api.status import ConditionType, PlacedStatus, Reason, Status
from emberbox_node.wire import Feature, Observed, ObservedCheckpoint, ObservedSandbox, Size
from emberbox_operator.controllers.common import parking
from emberbox_operator.controllers.common.conditions import WARNING_REASONS
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.controllers.common.objects import is_template
from emberbox_operator.runtime.keys import key_of_report
from emberbox_operator.scheduling import placement
from emberbox_operator.scheduling.features import why_too_old

_NOTHING = Size(cpu=0, memory_mib=0, disk_mib=0)


def why_stuck(ctx: Context, name: str) -> str | None:
    inventory = ctx.nodes.agents[name].inventory
    if why := why_too_old([Feature.TRAVEL], inventory.features):
        return f"It is {why}."
    if inventory.unreadable:
        return "It has a record that it cannot read."
    rest = _OtherNodes(ctx, name)
    for each in (*inventory.sandboxes.values(), *inventory.checkpoints.values()):
        if each.orphaned:
            return f"{_name(each)} is an orphan, which waits for `kubectl sandbox recover` or `gc --orphans`."
        if not (each.replica or each.serves) and (why := rest.take(each)):
            return f"{_name(each)} cannot move: {why}"
    return None


class _OtherNodes:
    """Their free room, which shrinks as sandboxes are given to them."""

    def __init__(self, ctx: Context, name: str) -> None:
        self._ctx, self._name = ctx, name
        self._nodes = [
            each for each in ctx.nodes.known.values() if each.takes_sandboxes and each.name != name
        ]
        self._reachable = ctx.nodes.inventories()
        self._free: dict[str, list[int]] = {}
        self._verdicts: dict[str, dict[str | None, list[str]]] = {}

    def take(self, observed: Observed) -> str | None:
        """Return why none can take it."""
        body = self._ctx.cache.get(key_of_report(observed))
        if body and self._goes_to_bucket(observed, body):
            return None
        if body and isinstance(observed, ObservedSandbox):
            if (owner := body["status"].get("nodeName")) not in self._reachable:
                return f"it has been handed to {owner}, which does not answer."
            return None if observed.is_leaving else self._take_sandbox(observed, body)
        if body and isinstance(observed, ObservedCheckpoint) and observed.stored:
            needs = observed.stored.compatibility
            goes_anywhere = observed.differences or is_template(Checkpoint.model_validate(body))
            node_class = needs.node_class if needs and not goes_anywhere else None
            if not placement.keepers(self._nodes, self._reachable, node_class):
                return "no other node of its class is open."
        return self._why_failing(body) if body else None

    def _goes_to_bucket(self, observed: Observed, body: Json) -> bool:
        """One that runs counts only in a drain, so that no autoscaler takes its node away."""
        if not self._ctx.catalog:
            return False
        status = PlacedStatus.model_validate(body["status"])
        moving = status.condition(ConditionType.MOVING)
        if status.parked or (moving and moving.reason == Reason.PARKING):
            return True
        return status.holds(ConditionType.DURABLE) and parking.is_way_out(self._ctx, self._name, observed)

    def _take_sandbox(self, observed: ObservedSandbox, body: Json) -> str | None:
        move = body["status"].get("move", {})
        if move.get("toNode") and move["step"] == MoveStep.COPYING:
            return None
        verdicts = self._verdicts_on(observed, body["spec"])
        if not (fitting := verdicts.get(None)):
            causes = " or ".join(sorted(filter(None, verdicts)))
            return f"each other node is {causes}." if causes else "there is no other node."
        load = _amounts(observed.load or _NOTHING)
        for node in fitting:
            if all(map(int.__le__, load, free := self._free_on(node))):
                self._free[node] = list(map(int.__sub__, free, load))
                return self._why_failing(body)
        return "no other node has room for it."

    def _why_failing(self, body: Json) -> str | None:
        """What its own reconciler has found in a drain."""
        if not self._ctx.is_draining(self._name):
            return None
        status = Status.model_validate(body["status"])
        if moving := status.condition(ConditionType.MOVING):
            return moving.message if moving.status == "False" and moving.reason != Reason.QUEUED else None
        ready = status.condition(ConditionType.READY)
        return ready.message if ready and ready.status != "True" and ready.reason in WARNING_REASONS else None

    def _verdicts_on(self, observed: ObservedSandbox, spec: Json) -> dict[str | None, list[str]]:
        """The nodes, by what rules them out. Most sandboxes have the same needs, so this is remembered."""
        node_class = None if spec.get("onMemoryLoss") == OnMemoryLoss.COLD_BOOT else observed.node_class
        needs = json.dumps([node_class, spec.get("nodeSelector"), spec.get("tolerations")])
        if needs not in self._verdicts:
            parsed, verdicts = SandboxSpec.model_validate(spec), self._verdicts.setdefault(needs, {})
            request = placement.Request(parsed, _NOTHING, [], node_class, is_travelling=True)
            for node in self._nodes:
                why = placement.why_unfit(node, self._reachable.get(node.name), request)
                verdicts.setdefault(why, []).append(node.name)
        return self._verdicts[needs]

    def _free_on(self, node: str) -> list[int]:
        if node not in self._free:
            inventory = self._reachable[node]
            free = map(int.__sub__, _amounts(inventory.capacity), _amounts(inventory.used))
            self._free[node] = [max(each, 0) for each in free]
        return self._free[node]


def _amounts(size: Size) -> list[int]:
    return [size.cpu, size.memory_mib, size.disk_mib]


def _name(observed: Observed) -> str:
    return f"{key_of_report(observed).kind} {observed.namespace}/{observed.name}"
