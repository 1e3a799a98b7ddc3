"""Sends Kubernetes Events from a backlog, so that no reconcile waits for one. Warnings go first."""

import asyncio
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from emberbox_api.kube import Json, Kube, KubeError
from emberbox_api.names import API_VERSION, OPERATOR
from emberbox_operator.runtime.keys import NODE, Resource

log = logging.getLogger(__name__)

_BACKLOG_LIMIT = 10_000
"""For each type, so that a burst of starts crowds out no Warning."""
_MESSAGE_LIMIT = 1024
_LONGEST_DELAY = 30
_POLL_SECONDS = 0.2


class Event(NamedTuple):
    type: Literal["Normal", "Warning"]
    reason: str
    message: str


class Recorder:
    def __init__(self, kube: Kube, is_busy: Callable[[], bool]) -> None:
        self._kube = kube
        self._is_busy = is_busy
        self._backlog: asyncio.PriorityQueue[tuple[bool, int, float, Json]] = asyncio.PriorityQueue()
        self._waiting: Counter[str] = Counter()
        self._numbers = itertools.count()

    def record(self, obj: Resource, event: Event) -> None:
        subject = {"apiVersion": API_VERSION, "kind": obj.kind, "namespace": obj.metadata.namespace}
        self._add(subject | {"name": obj.metadata.name, "uid": obj.metadata.uid}, event)

    def record_for_node(self, name: str, event: Event) -> None:
        # `kubectl describe node` looks for events whose UID is the node's name.
        self._add({"apiVersion": "v1", "kind": NODE, "name": name, "uid": name}, event)

    async def run(self) -> None:
        while True:
            *_, due, body = await self._backlog.get()
            self._waiting[body["type"]] -= 1
            # Reconciles get the API server's time first, since users are waiting for them.
            while body["type"] == "Normal" and self._is_busy() and time.monotonic() < due:
                await asyncio.sleep(_POLL_SECONDS)
            try:
                namespace = body["metadata"]["namespace"]
                await self._kube.request("POST", f"/api/v1/namespaces/{namespace}/events", body)
            except KubeError as error:
                log.info("dropped an event: %s", error)

    def _add(self, subject: Json, event: Event) -> None:
        if self._waiting[event.type] >= _BACKLOG_LIMIT:
            log.warning("dropped the event %s, since %d are waiting", event.reason, _BACKLOG_LIMIT)
            return
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        name, namespace = f"{subject['name']}.{time.time_ns():x}", subject.get("namespace", "default")
        body = {
            "metadata": {"name": name, "namespace": namespace},
            "involvedObject": subject,
            "type": event.type,
            "reason": event.reason,
            "message": event.message[:_MESSAGE_LIMIT],
            "source": {"component": OPERATOR},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        self._waiting[event.type] += 1
        due = time.monotonic() + _LONGEST_DELAY
        self._backlog.put_nowait((event.type == "Normal", next(self._numbers), due, body))
