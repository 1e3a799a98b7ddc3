"""Keeping the node's deny list in force as its addresses, its firewall and its cluster change."""

import asyncio
import logging

from emberbox_agent.lifecycle.node import Node
from emberbox_agent.programs import ProgramError
from emberbox_agent.store import records
from emberbox_node.wire import ClusterAddresses

log = logging.getLogger(__name__)


class DenyList:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._network = node.deps.network
        self._changing = asyncio.Lock()

    async def set_cluster(self, addresses: ClusterAddresses) -> None:
        async with self._changing:
            if (before := self._network.cluster) == addresses.ranges:
                return
            self._network.cluster = addresses.ranges
            try:
                await self._install()
                # So that the next agent opens nothing while it waits for the operator.
                await asyncio.to_thread(
                    records.save, addresses, self._node.deps.store.layout.cluster_addresses
                )
            except BaseException:
                self._network.cluster = before
                raise

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._node.deps.settings.network.repair_every)
            try:
                async with self._changing:
                    await self._install()
            except (OSError, ProgramError) as error:
                log.error("cannot renew the node's network rules: %s", error)

    async def _install(self) -> None:
        before = self._network.forbidden
        await asyncio.to_thread(self._network.install)
        for sandbox in self._node.sandboxes if self._network.forbidden != before else ():
            sandbox.wake()
