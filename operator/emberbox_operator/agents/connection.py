"""The connection to one node's agent: it sends desired states, and follows the agent's reports."""

import asyncio
import logging
import time
from collections.abc import Callable
from weakref import WeakValueDictionary

from emberbox_api.names import Kind
from emberbox_node.client import AgentCallError, AgentClient
from emberbox_node.wire import ClusterAddresses, Desired, Feature, Report
from emberbox_operator.agents.addresses import Addresses
from emberbox_operator.scheduling.inventory import Inventory

log = logging.getLogger(__name__)

_FIRST_DELAY, _LONGEST_DELAY = 0.1, 2.0


class AgentConnection:
    """It is `up`, or down with an `error`, or neither while it first connects or tries once to reconnect."""

    def __init__(
        self,
        client: AgentClient,
        addresses: Addresses,
        on_change: Callable[[], None],
        on_report: Callable[[str, bool], None],
        on_room: Callable[[], None],
        on_images: Callable[[], None],
    ) -> None:
        self.client = client
        self.up = False
        self.error: str | None = None
        self.has_reported = False
        self.inventory = Inventory(on_room)
        self._sent: dict[str, Desired] = {}
        self._sending: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._addresses = addresses
        self._sent_addresses: ClusterAddresses | None = None
        self._addresses_lock = asyncio.Lock()
        self._on_change = on_change
        self._on_report = on_report
        self._on_images = on_images
        self._task = asyncio.create_task(self._follow())

    async def send(self, kind: Kind, desired: Desired) -> None:
        """Send a desired state, unless the same one was sent and the agent's report is still to come."""
        # No VM starts before its node has the addresses. One that runs must be able to stop, whatever fails.
        if not ((sandbox := self.inventory.sandboxes.get(desired.uid)) and sandbox.has_vm):
            await self.send_addresses()
        # Each child of one source may ask for its replica, and none may overtake the request that makes it.
        async with self._sending.setdefault(desired.uid, asyncio.Lock()):
            if self._sent.get(desired.uid) != desired:
                self._sent[desired.uid] = desired
                try:
                    await self.client.put(kind, desired)
                except AgentCallError:
                    self._sent.pop(desired.uid, None)
                    raise

    async def send_addresses(self) -> None:
        async with self._addresses_lock:
            public = self._addresses.public
            if Feature.CLUSTER_DENY in self.inventory.features and self._sent_addresses is not public:
                await self.client.put_cluster_addresses(public)
                self._sent_addresses = public

    def close(self) -> None:
        self._task.cancel()

    async def _follow(self) -> None:
        delay = _FIRST_DELAY
        while True:
            try:
                async for report in self.client.watch(answers=True):
                    self._receive(report)
                    delay = _FIRST_DELAY
            except Exception as error:
                if not isinstance(error, AgentCallError | ValueError):
                    log.exception("cannot follow the agent on %s", self.client.node)
                # One dropped connection is not reported, since the next attempt usually succeeds.
                if not self.up and not self.error:
                    log.warning("%s", error)
                    self.error = str(error) or repr(error)
                    self._on_change()
                self.up = False
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LONGEST_DELAY)

    def _receive(self, report: Report) -> None:
        if is_first := not self.up:
            log.info("connected to the agent on %s", self.client.node)
            self.up, self.error, self.has_reported = True, None, True
            self._sent, self._sent_addresses = {}, None
            self._on_change()
        for uid in self.inventory.apply(report, is_complete=is_first, now=time.monotonic()):
            self._sent.pop(uid, None)
            self._on_report(uid, is_first)
        if report.images:
            self._on_images()
