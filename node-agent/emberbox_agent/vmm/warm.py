"""Guests that are restored before anyone asks, and frozen. Each is given out once."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from emberbox_agent.store import durable
from emberbox_agent.vmm.launcher import Launcher
from emberbox_agent.vmm.vm import Vm
from emberbox_api.network import Egress
from emberbox_node.wire import Size


@dataclass(eq=False)
class WarmGuest:
    checkpoint: str
    size: Size
    vm: Vm
    disk: Path
    """In a directory of its own, which the next agent would remove."""


class WarmGuests:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self.waiting: list[WarmGuest] = []
        self.last_egress: dict[str, Egress] = {}
        """By checkpoint. Its next guest gets these rules once it is frozen, since they are the likeliest."""
        self.may_have_changed = asyncio.Event()

    def take(self, checkpoint: str, egress: Egress) -> WarmGuest | None:
        if guest := next(
            (each for each in self.waiting if each.checkpoint == checkpoint and each.vm.alive), None
        ):
            self.waiting.remove(guest)
            self.last_egress[checkpoint] = egress
        return guest

    async def discard(self, guest: WarmGuest) -> None:
        if guest in self.waiting:
            self.waiting.remove(guest)
        await self._launcher.destroy(guest.vm)
        await asyncio.to_thread(durable.discard, guest.disk.parent)

    async def close(self) -> None:
        while self.waiting:
            await self.discard(self.waiting[0])
