"""The parts of the operator that a reconcile can use."""

import asyncio
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from emberbox_api.kube import Json, Kube
from emberbox_node.images import Offer
from emberbox_operator.agents.authorities import Authorities
from emberbox_operator.agents.contexts import ContextCarrier
from emberbox_operator.agents.guards import Guards
from emberbox_operator.agents.registry import NodeRegistry
from emberbox_operator.bucket.catalog import Catalog
from emberbox_operator.options import Options
from emberbox_operator.runtime.cache import Cache
from emberbox_operator.runtime.events import Recorder
from emberbox_operator.runtime.keys import Key
from emberbox_operator.runtime.queue import WorkQueue
from emberbox_operator.runtime.secrets import BoundSecrets
from emberbox_operator.runtime.writer import Writer
from emberbox_operator.scheduling.limits import Limits
from emberbox_operator.scheduling.quota import Quotas
from emberbox_operator.scheduling.turns import Turns

_CHILD_WRITES_AT_ONCE = 16


class Mobility(NamedTuple):
    """What was last found out about emptying a node."""

    why_stuck: str | None
    was_draining: bool
    checked_at: float


class Eviction(NamedTuple):
    """What was last chosen to leave a node that is short of room."""

    uid: str
    chosen_at: float


class ImageUpload(NamedTuple):
    """One that a node was asked for. It lasts as long as that node's question."""

    node: str
    question: str
    namespace: str
    offer: Offer
    key_id: str
    issued_at: datetime


@dataclass(frozen=True)
class Context:
    kube: Kube
    cache: Cache
    queue: WorkQueue[Key]
    writer: Writer
    events: Recorder
    nodes: NodeRegistry
    guards: Guards
    secrets: BoundSecrets
    authorities: Authorities
    move_turns: Turns
    quotas: Quotas
    default_limits: Limits
    options: Options
    catalog: Catalog | None = None
    contexts: ContextCarrier = field(default_factory=ContextCarrier)
    needed_at: dict[Key, datetime] = field(default_factory=dict)
    """When a copy last waited for each source. One that is parked comes back, and the others stay."""
    backlog: dict[Key, float] = field(default_factory=dict)
    """Since when each object at rest has waited for its upload, by `time.time()`."""
    evictions: dict[str, Eviction] = field(default_factory=dict)
    """By node."""
    listed_orphans: dict[Key, set[str]] = field(default_factory=dict)
    """The UIDs of the Orphan objects, by the name that each object had."""
    image_uploads: dict[str, ImageUpload] = field(default_factory=dict)
    mobility: dict[str, Mobility] = field(default_factory=dict)
    child_writes: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_CHILD_WRITES_AT_ONCE))
    """Shared by all SandboxSets, so that they cannot flood the API server."""

    def watch(self, subscriber: Key, key: Key) -> Json | None:
        """Return an object from the cache, and reconcile `subscriber` again when it changes or appears."""
        self.cache.subscribe(subscriber, to=key)
        return self.cache.get(key)

    def is_draining(self, name: str) -> bool:
        node = self.nodes.known.get(name)
        return bool(node and node.is_closing and self.guards.is_evicted(name))
