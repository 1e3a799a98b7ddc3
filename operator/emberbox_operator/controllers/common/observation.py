"""What the steps of one reconcile have learnt. The status is derived from it."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from emberbox_api.machine import EffectiveResources
from emberbox_api.sizes import from_mib
from emberbox_node.wire import ObservedCheckpoint, ObservedSandbox, Problem
from emberbox_operator.controllers.common.conditions import ConditionUpdate
from emberbox_operator.controllers.common.objects import Placed
from emberbox_operator.runtime.errors import ReconcileError

Reported = TypeVar("Reported", bound=ObservedSandbox | ObservedCheckpoint)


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

    @property
    def problem(self) -> Problem | None:
        """The problem that the operator met. One that the agent met is in `observed`."""
        return self.error.problem if self.error else None

    def resources(self, obj: Placed) -> EffectiveResources | None:
        """The object's size. A copy has its source's until the agent reports its own."""
        if self.observed and (size := self.observed.size):
            memory, disk = from_mib(size.memory_mib), from_mib(size.disk_mib)
            return EffectiveResources(cpu=size.cpu, memory=memory, disk=disk)
        return (self.parent or obj).status.resources
