"""The nodes: which there are, how to reach them, and where a new sandbox goes."""

from collections.abc import Callable

import aiohttp

from emberbox_api.kube import Kube
from emberbox_api.names import Maintenance
from emberbox_api.network import Egress
from emberbox_api.sandbox import Sandbox, State
from emberbox_api.status import Reason
from emberbox_node.client import AgentClient
from emberbox_node.wire import Feature, Size
from emberbox_operator.agents import addresses, features
from emberbox_operator.agents.addresses import Addresses
from emberbox_operator.agents.connection import Link
from emberbox_operator.objects import key_of, largest_size, own_egress
from emberbox_operator.runtime.cache import ANY_NODE, HELD, View, node_key
from emberbox_operator.runtime.errors import BlockedError, SupersededError
from emberbox_operator.runtime.index import Key
from emberbox_operator.scheduling import placement
from emberbox_operator.scheduling.placement import NodeFacts


class Fleet:
    def __init__(
        self, kube: Kube, view: View, session: aiohttp.ClientSession, enqueue: Callable[[Key], None]
    ) -> None:
        self._kube = kube
        self._view = view
        self._session = session
        self._enqueue = enqueue
        self.addresses = Addresses(on_change=self._notify_all)
        self._nodes: dict[str, NodeFacts] = {}
        self._links: dict[str, Link] = {}
        self._keys: dict[str, Key] = {}
        self._uids: dict[Key, str] = {}

    def node_changed(self, name: str) -> None:
        self._enqueue(node_key(name))
        self.addresses.set(name, addresses.of_node(self._view.get(node_key(name)) or {}))
        facts = self._facts(name)
        # A kubelet writes its Node often, and seldom anything that matters here.
        if facts == self._nodes.get(name):
            return
        if (link := self._links.get(name)) and (not facts or facts.address != link.agent.address):
            self._links.pop(name).close()
        self._nodes.pop(name, None)
        if facts:
            self._nodes[name] = facts
        if facts and facts.takes_sandboxes:
            self.link(name)
        self._notify(name)

    def link(self, name: str) -> Link | None:
        """A node that has lost its label gets no new sandboxes, but those that it has are still served."""
        if name not in self._links and (facts := self._facts(name)) and facts.address:
            self._links[name] = Link(
                AgentClient(self._session, name, facts.address),
                self.addresses,
                on_change=lambda: self._notify(name),
                on_report=lambda uid: self._reported(name, uid),
                on_room=lambda: self._view.changed(ANY_NODE),
            )
        return self._links.get(name)

    def existing_link(self, name: str) -> Link | None:
        return self._links.get(name)

    def reachability(self) -> dict[str, bool]:
        return {name: link.up for name, link in self._links.items()}

    def maintenance(self, name: str) -> Maintenance | None:
        return facts.maintenance if (facts := self._facts(name)) else None

    async def exists(self, name: str) -> bool:
        """Much follows from its absence, so the API server is asked and not only the view."""
        return bool(self._view.get(node_key(name)) or await self._kube.find(f"/api/v1/nodes/{name}"))

    def holder(self, sandbox: Sandbox) -> str | None:
        """The node that has it already. After a restore of etcd, its status may name none."""
        if not sandbox.status.conditions:
            return None
        self._wait_for_new_links(sandbox)
        return next(
            (name for name, link in self._links.items() if sandbox.metadata.uid in link.observed), None
        )

    def why_too_old(self, link: Link, egress: Egress | None) -> str | None:
        return features.objection(self._needs(egress), link.features)

    def place(self, sandbox: Sandbox) -> str:
        """Choose a node for one that starts from an image, and count it there until its agent reports it."""
        for link in self._links.values():
            link.withdraw(sandbox.metadata.uid)
        size = largest_size(sandbox, None)
        chosen = placement.choose(
            self._nodes, self._links, sandbox.spec, size, self._needs(own_egress(sandbox))
        )
        if isinstance(chosen, str):
            self._wait_for_new_links(sandbox)
            self._view.depend(key_of(sandbox), on=ANY_NODE)
            raise BlockedError(Reason.UNSCHEDULABLE, chosen)
        runs = sandbox.spec.state is not State.STOPPED
        chosen.promise(
            sandbox.metadata.uid, size if runs else Size(cpu=0, memory_mib=0, disk_mib=size.disk_mib)
        )
        return chosen.agent.node

    def require_open(self, name: str, copy: Sandbox, egress: Egress | None) -> None:
        """A copy has no choice of node, and waits there for room."""
        self._view.depend(key_of(copy), on=node_key(name))
        facts, link = self._facts(name), self.link(name)
        why = placement.objection(facts, copy.spec) if facts else None
        if link and self._needs(egress):
            why = why or (self.why_too_old(link, egress) if link.up else "out of reach")
        if why:
            message = f"It must start on {name}, where its source is, and waits while that is {why}."
            raise BlockedError(Reason.UNSCHEDULABLE, message)

    def track(self, key: Key, uid: str | None) -> None:
        """Agents speak of UIDs, and the queue of names. What the name stood for before may be an orphan."""
        if (before := self._uids.pop(key, None)) and before != uid:
            del self._keys[before]
            for name, link in self._links.items():
                link.withdraw(before)
                if before in link.observed:
                    self._enqueue(Key(HELD, name, before))
        if uid:
            self._keys[uid], self._uids[key] = key, uid

    def close(self) -> None:
        for link in self._links.values():
            link.close()

    def _wait_for_new_links(self, sandbox: Sandbox) -> None:
        """A node that has neither answered nor failed yet, as just after a start, is not out of reach."""
        if any(not link.up and not link.error for link in self._links.values()):
            self._view.depend(key_of(sandbox), on=ANY_NODE)
            raise SupersededError

    def _needs(self, egress: Egress | None) -> list[Feature]:
        return features.needed(egress, self.addresses.public)

    def _facts(self, name: str) -> NodeFacts | None:
        return NodeFacts.of(node) if (node := self._view.get(node_key(name))) else None

    def _reported(self, name: str, uid: str) -> None:
        self._enqueue(self._keys.get(uid) or Key(HELD, name, uid))
        self._enqueue(node_key(name))

    def _notify(self, name: str) -> None:
        self._enqueue(node_key(name))
        self._view.changed(node_key(name))
        self._view.changed(ANY_NODE)

    def _notify_all(self) -> None:
        for name, link in self._links.items():
            self._enqueue(node_key(name))
            if Feature.CLUSTER_DENY not in link.features:
                self._notify(name)
