"""The connection to one node's agent, and the latest that it has reported."""

import asyncio
import logging
import math
import time
from collections.abc import Callable

from emberbox_api.names import Kind
from emberbox_node.client import AgentCallError, AgentClient
from emberbox_node.wire import (
    ClusterAddresses,
    Desired,
    Feature,
    Observed,
    ObservedSandbox,
    Problem,
    Report,
    Size,
)
from emberbox_operator.agents.addresses import Addresses

log = logging.getLogger(__name__)

_FIRST_DELAY, _LONGEST_DELAY = 0.1, 2.0
_IMAGE_GRACE = 3600
"""How long an agent keeps an unused image, by default."""
_IMAGE_LIMIT = 1000
_NOTHING = Size(cpu=0, memory_mib=0, disk_mib=0)


class Link:
    """It is up, or down with an `error`, or for a moment neither."""

    def __init__(
        self,
        agent: AgentClient,
        addresses: Addresses,
        on_change: Callable[[], None],
        on_report: Callable[[str], None],
        on_room: Callable[[], None],
    ) -> None:
        self.agent = agent
        self.up = False
        self.error: str | None = None
        self.observed: dict[str, Observed] = {}
        self.unreadable: dict[str, Problem] = {}
        self.features: set[str] = set()
        self.capacity = self.used = _NOTHING
        self._promised: set[str] = set()
        """UIDs that have been placed here and not yet reported."""
        self._loads: dict[str, Size] = {}
        self._images: dict[str, float] = {}
        """Until when the node is thought to hold each."""
        self._sent: dict[str, Desired] = {}
        self._addresses = addresses
        self._denied: ClusterAddresses | None = None
        self._denying = asyncio.Lock()
        self._on_change = on_change
        self._on_report = on_report
        self._on_room = on_room
        self._task = asyncio.create_task(self._follow())

    @property
    def count(self) -> int:
        return len(self.observed) + len(self._promised)

    def holds(self, image: str) -> bool:
        return self._images.get(image, 0) > time.monotonic()

    def promise(self, uid: str, load: Size) -> None:
        self._promised.add(uid)
        self._set_load(uid, load)

    def withdraw(self, uid: str) -> None:
        if uid in self._promised:
            self._promised.remove(uid)
            self._set_load(uid, None)

    async def send(self, kind: Kind, desired: Desired) -> None:
        """Nothing is sent twice while its report is on the way."""
        # No VM starts before its node has the addresses. One that runs must be able to stop, whatever fails.
        if not isinstance(seen := self.observed.get(desired.uid), ObservedSandbox) or not seen.has_vm:
            await self.send_addresses()
        if self._sent.get(desired.uid) != desired:
            self._sent[desired.uid] = desired
            try:
                await self.agent.put(kind, desired)
            except AgentCallError:
                self._sent.pop(desired.uid, None)
                raise

    async def send_addresses(self) -> None:
        async with self._denying:
            if Feature.CLUSTER_DENY in self.features and self._denied is not (
                public := self._addresses.public
            ):
                await self.agent.deny(public)
                self._denied = public

    def close(self) -> None:
        self._task.cancel()

    async def _follow(self) -> None:
        delay = _FIRST_DELAY
        while True:
            try:
                async for report in self.agent.watch():
                    self._take(report)
                    delay = _FIRST_DELAY
            except Exception as error:
                if not isinstance(error, AgentCallError | ValueError):
                    log.exception("cannot follow the agent on %s", self.agent.node)
                # One dropped connection is not yet news: the next attempt usually succeeds.
                if not self.up and not self.error:
                    log.warning("%s", error)
                    self.error = str(error) or repr(error)
                    self._on_change()
                self.up = False
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LONGEST_DELAY)

    def _take(self, report: Report) -> None:
        reported: dict[str, Observed] = {each.uid: each for each in (*report.sandboxes, *report.checkpoints)}
        removed = set(report.removed)
        if not self.up:
            log.info("connected to the agent on %s", self.agent.node)
            removed |= self.observed.keys() - reported.keys()
            self.up, self.error, self.features = True, None, set(report.features)
            self._sent, self._denied = {}, None
            self._on_change()
        self.observed |= reported
        if report.capacity.disk_mib > self.capacity.disk_mib:
            self._on_room()
        self.unreadable, self.capacity = report.unreadable, report.capacity
        for uid in removed:
            self._note_image(self.observed.pop(uid, None), time.monotonic() + _IMAGE_GRACE)
            self._set_load(uid, None)
        for sandbox in report.sandboxes:
            self._note_image(sandbox, math.inf)
            self._set_load(sandbox.uid, sandbox.load)
        for uid in (*reported, *removed):
            self._promised.discard(uid)
            self._sent.pop(uid, None)
            self._on_report(uid)

    def _note_image(self, resident: Observed | None, until: float) -> None:
        if resident and resident.has_content and (image := resident.source.image):
            self._images.pop(image, None)
            self._images[image] = until
            if len(self._images) > _IMAGE_LIMIT:
                del self._images[next(iter(self._images))]

    def _set_load(self, uid: str, load: Size | None) -> None:
        before, after = self._loads.pop(uid, _NOTHING), load or _NOTHING
        if load:
            self._loads[uid] = load
        changes = {name: getattr(after, name) - getattr(before, name) for name in Size.model_fields}
        self.used = Size(**{name: getattr(self.used, name) + change for name, change in changes.items()})
        if min(changes.values()) < 0:
            self._on_room()
