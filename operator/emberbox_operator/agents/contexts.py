"""Carries a context to a node that needs it. That is rare, since builds prefer the node of their uploads."""

import asyncio
import logging

from emberbox_node.affinity import in_build_order
from emberbox_node.client import AgentCallError, AgentClient
from emberbox_node.wire import Desired, Feature
from emberbox_operator.agents.registry import NodeRegistry

log = logging.getLogger(__name__)

_AT_ONCE = 2
_RETRY_SECONDS = 30


class ContextCarrier:
    def __init__(self) -> None:
        self._tasks: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._turns = asyncio.Semaphore(_AT_ONCE)

    def bring(self, nodes: NodeRegistry, node: str, desired: Desired) -> None:
        """Work in the background for as long as the node reports that this object lacks any."""
        if (key := (node, desired.uid)) not in self._tasks:
            self._tasks[key] = task = asyncio.create_task(self._bring(nodes, node, desired))
            task.add_done_callback(lambda _: self._tasks.pop(key))

    async def _bring(self, nodes: NodeRegistry, node: str, desired: Desired) -> None:
        while (observed := nodes.copies(desired.uid).get(node)) and observed.lacks_contexts:
            others = [name for name, each in nodes.inventories().items() if Feature.BUILDS in each.features]
            sources = [nodes.agents[name].client for name in in_build_order(desired.namespace, others)]
            target = nodes.agents[node].client
            # A node can report any name, and must get only what its own object has.
            for name in set(observed.lacks_contexts) & set(desired.contexts or ()):
                async with self._turns:
                    await _carry(desired.namespace, name, sources, target)
            await asyncio.sleep(_RETRY_SECONDS)


async def _carry(namespace: str, name: str, sources: list[AgentClient], target: AgentClient) -> None:
    for source in sources:
        try:
            if source.node != target.node and await source.has_context(namespace, name):
                return await target.put_context(namespace, name, source.read_context(namespace, name))
        except AgentCallError as error:
            log.warning("cannot carry a context of %s to %s: %s", namespace, target.node, error)
    return None
