"""The CPU, memory and disk that this node's VMs may have. Whatever the operator believes, this decides."""

import os
from collections.abc import Callable, Collection
from typing import Protocol

from emberbox_agent.errors import AgentError
from emberbox_agent.settings import Settings
from emberbox_api.sizes import MIB, from_mib
from emberbox_api.status import Reason
from emberbox_node.wire import Size


class Claimant(Protocol):
    claimed: Size | None
    waits_for_room: bool


class Capacity:
    def __init__(self, settings: Settings, claimants: Callable[[], Collection[Claimant]]) -> None:
        given = settings.capacity
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        memory = max(installed - given.reserved_memory, 0) if given.memory is None else given.memory
        self.total = Size(
            cpu=int((given.cpu or os.cpu_count() or 1) * given.cpu_overcommit),
            memory_mib=int(memory * given.memory_overcommit) // MIB,
            disk_mib=0,
        )
        self._settings = settings
        self._claimants = claimants

    def follow_store(self, size: int) -> None:
        """In whole GiB, so that the figure seldom changes."""
        given, promised = self._settings.capacity, self._settings.quotas.writable_disks
        if promised is None:
            promised = int((max(size - given.reserved_disk, 0) >> 30 << 30) * given.disk_overcommit)
        self.total = self.total.model_copy(update={"disk_mib": promised // MIB})

    def has_room_for(self, sizes: Collection[Size]) -> bool:
        """Beside all claims. Warm guests make none, since they give way to any."""
        taken = [*sizes, *(each.claimed for each in self._claimants() if each.claimed)]
        cpu, memory_mib = sum(each.cpu for each in taken), sum(each.memory_mib for each in taken)
        return cpu <= self.total.cpu and memory_mib <= self.total.memory_mib

    def claim(self, claimant: Claimant, size: Size) -> None:
        """The message has no figure that changes, since each change would be a write to the API."""
        taken = [each.claimed for each in self._claimants() if each.claimed and each is not claimant]
        if size.cpu + sum(each.cpu for each in taken) > self.total.cpu:
            lack = f"{size.cpu} of the node's {self.total.cpu} CPUs"
        elif size.memory_mib + sum(each.memory_mib for each in taken) > self.total.memory_mib:
            lack = f"{from_mib(size.memory_mib)} of the node's {from_mib(self.total.memory_mib)} of memory"
        else:
            claimant.claimed = size
            return
        claimant.waits_for_room = True
        message = f"It needs {lack}, and less is free. It starts when other sandboxes there make room."
        raise AgentError(Reason.UNSCHEDULABLE, message)
