"""Guests that are restored before anyone asks, and frozen. Each is given out once."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from emberbox_agent.errors import AgentError
from emberbox_agent.store import durable
from emberbox_agent.store.verified import VerifiedFiles
from emberbox_agent.vmm.launcher import Launcher
from emberbox_agent.vmm.vm import Vm
from emberbox_api.network import Egress
from emberbox_api.status import Reason
from emberbox_node.wire import Size

_POLL_SECONDS = 0.05


@dataclass(eq=False)
class WarmGuest:
    checkpoint: str
    size: Size
    vm: Vm
    disk: Path
    """In a directory of its own, which the next agent would remove."""
    made_from: list[Path]
    verified_at: float


@dataclass(eq=False)
class WarmUp:
    vm: Vm | None = None


class WarmGuests:
    def __init__(self, launcher: Launcher, verified: VerifiedFiles) -> None:
        self._launcher, self._verified = launcher, verified
        self._warm_ups: set[WarmUp] = set()
        self._is_closed = False
        self.waiting: list[WarmGuest] = []
        self.last_egress: dict[str, Egress] = {}
        """By checkpoint. Its next guest gets these rules once it is frozen, since they are the likeliest."""
        self.may_have_changed = asyncio.Event()

    def is_usable(self, guest: WarmGuest) -> bool:
        """Mending a damaged file does not mend a guest that was made from it."""
        return guest.vm.alive and not any(
            self._verified.was_hashed_since(path, guest.verified_at) for path in guest.made_from
        )

    def take(self, checkpoint: str, egress: Egress) -> WarmGuest | None:
        if guest := next(
            (each for each in self.waiting if each.checkpoint == checkpoint and self.is_usable(each)), None
        ):
            self.waiting.remove(guest)
            self.last_egress[checkpoint] = egress
        return guest

    @contextmanager
    def warming_up(self) -> Iterator[WarmUp]:
        if self._is_closed:
            raise AgentError(Reason.START_FAILED, "the agent is ending")
        self._warm_ups.add(warm_up := WarmUp())
        try:
            yield warm_up
        finally:
            self._warm_ups.remove(warm_up)

    def interrupt(self) -> None:
        """Kill the guests that are not frozen yet. Each warm-up then fails, and cleans up."""
        for warm_up in self._warm_ups:
            if warm_up.vm:
                warm_up.vm.process.signal_kill()

    async def discard(self, guest: WarmGuest) -> None:
        if guest in self.waiting:
            self.waiting.remove(guest)
        await self._launcher.destroy(guest.vm)
        await asyncio.to_thread(durable.discard, guest.disk.parent)

    async def close(self) -> None:
        self._is_closed = True
        while self._warm_ups or self.waiting:
            self.interrupt()
            await (self.discard(self.waiting[0]) if self.waiting else asyncio.sleep(_POLL_SECONDS))
