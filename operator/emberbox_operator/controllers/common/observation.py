"""What the steps of one reconcile have learnt. The status is derived from it."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, NamedTuple, TypeVar

from emberbox_api.checkpoint import Checkpoint
from emberbox_api.durability import Durability
from emberbox_api.machine import EffectiveResources
from emberbox_api.sizes import from_mib
from emberbox_api.status import ConditionType
from emberbox_node.wire import ObservedCheckpoint, ObservedSandbox, Problem
from emberbox_operator.controllers.common.conditions import ConditionUpdate
from emberbox_operator.controllers.common.objects import Placed, durability_of, is_template, resources_from
from emberbox_operator.runtime.errors import ReconcileError

Reported = TypeVar("Reported", bound=ObservedSandbox | ObservedCheckpoint)


class InBucket(NamedTuple):
    condition: ConditionUpdate | None = None
    durable_at: datetime | None = None

    @property
    def is_current(self) -> bool:
        return bool(self.condition and self.condition.status == "True")


@dataclass
class Observation(Generic[Reported]):
    node: str | None = None
    observed: Reported | None = None
    """The agent's latest report of the object."""
    parent: Placed | None = None
    """The object that it is copied from, until the agent has made the copy."""
    error: ReconcileError | None = None
    """What ended the reconcile early."""
    moving: ConditionUpdate | None = None
    replicas: list[str] | None = None
    """The other nodes that have a Checkpoint, if the reconcile got as far as asking."""
    in_bucket: InBucket | None = None
    """None if the reconcile did not get as far as asking. The status then keeps what it says."""

    notice: str = ""
    """What the owner of a Ready object should still be told."""

    @property
    def problem(self) -> Problem | None:
        """The problem that the operator met. One that the agent met is in `observed`."""
        return self.error.problem if self.error else None

    def bucket_fields(self, obj: Placed) -> tuple[dict[str, Any], list[ConditionUpdate]]:
        """The fields and the condition that both kinds have for the bucket."""
        status, fields = obj.status, dict[str, Any]()
        if self.observed and self.observed.has_content:
            fields["parked"] = None
        has_its_own = is_template(obj) or (isinstance(obj, Checkpoint) and obj.spec.volume)
        if self.parent and not has_its_own and durability_of(self.parent) is Durability.NODE:
            fields["inherited_durability"] = Durability.NODE
        if self.in_bucket:
            condition, fields["durable_at"] = self.in_bucket
            return fields, [condition] if condition else []
        if not (kept := status.condition(ConditionType.DURABLE)):
            return fields, []
        return fields, [ConditionUpdate(ConditionType.DURABLE, kept.status, kept.reason, kept.message)]

    def resources(self, obj: Placed) -> EffectiveResources | None:
        """The object's size. A copy has its source's until the agent reports its own."""
        if self.observed and (size := self.observed.size):
            memory, disk = from_mib(size.memory_mib), from_mib(size.disk_mib)
            volumes = self.observed.attached or None
            return EffectiveResources(cpu=size.cpu, memory=memory, disk=disk, volumes=volumes)
        return resources_from(obj, self.parent)
