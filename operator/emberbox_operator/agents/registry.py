"""The nodes and the connections to their agents. It turns what they report into keys on the queue."""

from collections import defaultdict

import aiohttp

from emberbox_api.kube import Kube
from emberbox_api.names import Maintenance
from emberbox_node.client import AgentClient
from emberbox_node.wire import Feature, Observed
from emberbox_operator.agents import addresses
from emberbox_operator.agents.addresses import Addresses
from emberbox_operator.agents.connection import AgentConnection
from emberbox_operator.runtime.cache import Cache
from emberbox_operator.runtime.keys import (
    ANY_NODE,
    Key,
    data_key,
    images_key,
    key_of_report,
    node_key,
    orphan_key,
    unclaimed_key,
)
from emberbox_operator.runtime.queue import WorkQueue
from emberbox_operator.scheduling.inventory import Inventory
from emberbox_operator.scheduling.placement import NodeInfo


class NodeRegistry:
    def __init__(
        self, kube: Kube, cache: Cache, session: aiohttp.ClientSession, queue: WorkQueue[Key]
    ) -> None:
        self._kube = kube
        self._cache = cache
        self._session = session
        self._enqueue, self._add_to_backlog = queue.add, queue.add_to_backlog
        self.addresses = Addresses(on_change=self._on_addresses_changed)
        self.known: dict[str, NodeInfo] = {}
        self.agents: dict[str, AgentConnection] = {}
        """The open connections, by node."""
        self._has_heard = False
        self._keys: dict[str, Key] = {}
        self._uids: dict[Key, str] = {}
        self._reporters: defaultdict[str, set[str]] = defaultdict(set)
        self._names: dict[str, Key] = {}
        """The name under which each UID is reported."""
        self._named: defaultdict[Key, set[str]] = defaultdict(set)

    def on_node_event(self, name: str) -> None:
        self._enqueue(node_key(name))
        body = self._cache.get(node_key(name))
        self.addresses.set(name, addresses.of_node(body or {}))
        node = NodeInfo.of(body) if body else None
        # A kubelet writes its Node often, and seldom anything that matters here.
        if node == self.known.get(name):
            return
        if (agent := self.agents.get(name)) and (not node or node.address != agent.client.address):
            self.agents.pop(name).close()
        self.known.pop(name, None)
        if node:
            self.known[name] = node
        if node and node.takes_sandboxes:
            self.connect(name)
        self.notify(name)

    def connect(self, name: str) -> AgentConnection | None:
        """Return the node's connection, opened if need be. None if there is no such Node, or no address.

        A node that has lost its label gets no new sandboxes, but those that it has are still served.
        """
        if name not in self.agents and (node := self.known.get(name)) and node.address:
            self.agents[name] = AgentConnection(
                AgentClient(self._session, name, node.address),
                self.addresses,
                on_change=lambda: self.notify(name),
                on_report=lambda uid, is_first: self._on_report(name, uid, is_first),
                on_room=lambda: self._cache.notify(ANY_NODE),
                on_images=lambda: self._on_images(name),
            )
        return self.agents.get(name)

    def reachable(self, name: str | None) -> AgentConnection | None:
        """Return the node's connection if it is up."""
        agent = self.connect(name) if name else None
        return agent if agent and agent.up else None

    def is_connecting(self) -> bool:
        """Whether some agent has neither answered nor failed yet, as just after the operator has started."""
        return any(not agent.up and not agent.error for agent in self.agents.values())

    def has_heard_from_all(self) -> bool:
        """Whether each agent that was there at the operator's start has reported or failed."""
        if not self._has_heard:
            self._has_heard = all(agent.has_reported or agent.error for agent in self.agents.values())
        return self._has_heard

    def is_tracked(self, uid: str) -> bool:
        return uid in self._keys

    def key_of(self, uid: str) -> Key | None:
        return self._keys.get(uid)

    def reported_names(self) -> list[Key]:
        return list(self._named)

    def uids_named(self, key: Key) -> set[str]:
        return self._named.get(key, set())

    async def why_lost(self, name: str) -> str | None:
        """Silence proves nothing. A node is lost only once a person or a cloud's controller has said so."""
        if (agent := self.connect(name)) and not agent.error:
            return None
        if node := self.known.get(name):
            return f"{name} is out of service" if node.is_out_of_service else None
        return None if await self.exists(name) else f"{name} is gone"

    def maintenance(self, name: str) -> Maintenance | None:
        return node.maintenance if (node := self.known.get(name)) else None

    async def exists(self, name: str) -> bool:
        """Ask the API server if the cache has no such Node, since its objects are then given up."""
        return bool(name in self.known or await self._kube.find(f"/api/v1/nodes/{name}"))

    def inventories(self) -> dict[str, Inventory]:
        """Return what each reachable agent has, by node."""
        return {name: agent.inventory for name, agent in self.agents.items() if agent.up}

    def copies(self, uid: str) -> dict[str, Observed]:
        """Return what each reachable agent reports under this UID, by node."""
        agents = {name: self.agents.get(name) for name in sorted(self._reporters.get(uid, ()))}
        found = {name: agent.inventory.get(uid) for name, agent in agents.items() if agent and agent.up}
        return {name: observed for name, observed in found.items() if observed}

    def track(self, key: Key, uid: str | None) -> None:
        """Note the UID by which agents report an object. What had that name before may now be an orphan."""
        if (before := self._uids.pop(key, None)) and before != uid:
            del self._keys[before]
            self._enqueue(orphan_key(key.namespace, before))
            for name, agent in self.agents.items():
                agent.inventory.unreserve(before)
                if agent.inventory.get(before):
                    self._enqueue(unclaimed_key(name, before))
        if uid:
            self._keys[uid], self._uids[key] = key, uid

    def close(self) -> None:
        for agent in self.agents.values():
            agent.close()

    def _on_report(self, name: str, uid: str, is_first: bool) -> None:
        """A connection's first report lists all that the node has, and little of that is news."""
        if observed := self.agents[name].inventory.get(uid):
            self._reporters[uid].add(name)
            self._named[self._names.setdefault(uid, key_of_report(observed))].add(uid)
        else:
            self._reporters[uid].discard(name)
        if uid in self._names and uid not in self._keys:
            self._enqueue(orphan_key(self._names[uid].namespace, uid))
            self._cache.notify(data_key(self._names[uid]))
        if not self._reporters[uid]:
            self._forget(uid)
        key = self._keys.get(uid)
        (self._add_to_backlog if key and is_first else self._enqueue)(key or unclaimed_key(name, uid))
        self._enqueue(node_key(name))

    def _on_images(self, name: str) -> None:
        self._enqueue(node_key(name))
        for other, agent in self.agents.items():
            if agent.inventory.images.questions or agent.inventory.images.loans:
                self._enqueue(images_key(other))

    def _forget(self, uid: str) -> None:
        del self._reporters[uid]
        if key := self._names.pop(uid, None):
            self._named[key].discard(uid)
            if not self._named[key]:
                del self._named[key]

    def _on_addresses_changed(self) -> None:
        for name, agent in self.agents.items():
            self._enqueue(node_key(name))
            # Whether this agent is too old for its sandboxes depends on the addresses.
            if Feature.CLUSTER_DENY not in agent.inventory.features:
                self.notify(name)

    def notify(self, name: str) -> None:
        self._enqueue(node_key(name))
        self._cache.notify(node_key(name))
        self._cache.notify(ANY_NODE)
