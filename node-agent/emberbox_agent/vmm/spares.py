"""VMMs that are started before anyone asks, each in its jail and with its network, and with no guest."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import BinaryIO

from emberbox_agent.errors import AgentError
from emberbox_agent.network.uplink import Uplink
from emberbox_agent.settings import Settings
from emberbox_agent.store.manifest import Runtime
from emberbox_agent.vmm import console
from emberbox_agent.vmm.jail import Jail
from emberbox_agent.vmm.vm import Vm
from emberbox_api.network import OPEN, Egress

log = logging.getLogger(__name__)


@dataclass
class Slot:
    """What there is so far of a VM that has not started."""

    jail: Jail
    uid: int
    output: BinaryIO = field(default_factory=console.create)
    uplink: Uplink | None = None
    vm: Vm | None = None


class Spares:
    def __init__(
        self,
        settings: Settings,
        prepare: Callable[[Runtime, Egress], Awaitable[Slot]],
        release: Callable[[Slot], Awaitable[None]],
    ) -> None:
        self._settings = settings
        self._prepare, self._release = prepare, release
        self._ready: list[Slot] = []
        self._count = settings.spares.count
        self._egress = OPEN
        self._asked = asyncio.Event()
        self._refilling = asyncio.Lock()

    def take(self, runtime: Runtime, egress: Egress) -> Slot | None:
        """The next spare gets these rules, since the next start is likeliest to want the same."""
        self._egress = egress
        self._asked.set()
        newest_first = reversed(self._ready)
        for slot in sorted(newest_first, key=lambda each: not (each.uplink and each.uplink.enforces(egress))):
            if slot.vm and slot.vm.alive and slot.vm.record.runtime == runtime:
                self._ready.remove(slot)
                return slot
        return None

    async def run(self, runtime: Runtime) -> None:
        while True:
            self._asked.clear()
            try:
                await self._refill(runtime)
            except (AgentError, OSError) as error:
                log.warning("no spare VMM: %s", error)
            await self._asked.wait()
            # So that this does not compete with the start that has just taken one.
            await asyncio.sleep(self._settings.spares.delay)

    async def close(self) -> None:
        self._count = 0
        async with self._refilling:
            while self._ready:
                with suppress(OSError):
                    await self._release(self._ready.pop())

    async def _refill(self, runtime: Runtime) -> None:
        async with self._refilling:
            for dead in [each for each in self._ready if each.vm and not each.vm.alive]:
                self._ready.remove(dead)
                await self._release(dead)
            while len(self._ready) < self._count:
                self._ready.append(await self._prepare(runtime, self._egress))
                log.info("a spare VMM is ready")
