"""Sends Kubernetes Events from backlogs, so that no reconcile waits for one. Warnings have their own."""

import asyncio
import logging
import time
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

_Backlog = asyncio.Queue[tuple[float, Json]]
"""Each Event, after the time at which it was recorded."""


class Event(NamedTuple):
    type: Literal["Normal", "Warning"]
    reason: str
    message: str


class Recorder:
    def __init__(self, kube: Kube, is_busy: Callable[[], bool]) -> None:
        self._kube = kube
        self._is_busy = is_busy
        self._normal: _Backlog = asyncio.Queue(_BACKLOG_LIMIT)
        self._warnings: _Backlog = asyncio.Queue(_BACKLOG_LIMIT)

    def record(self, obj: Resource, event: Event) -> None:
        subject = {"apiVersion": API_VERSION, "kind": obj.kind, "namespace": obj.metadata.namespace}
        self._add(subject | {"name": obj.metadata.name, "uid": obj.metadata.uid}, event)

    def record_for_node(self, name: str, event: Event) -> None:
        # `kubectl describe node` looks for events whose UID is the node's name.
        self._add({"apiVersion": "v1", "kind": NODE, "name": name, "uid": name}, event)

    async def run(self) -> None:
        await asyncio.gather(self._send(self._warnings, 0), self._send(self._normal, _LONGEST_DELAY))

    async def _send(self, backlog: _Backlog, longest_delay: float) -> None:
        while True:
            recorded_at, body = await backlog.get()
            # Reconciles get the API server's time first, since users are waiting for them.
            while self._is_busy() and time.monotonic() < recorded_at + longest_delay:
                await asyncio.sleep(_POLL_SECONDS)
            try:
                namespace = body["metadata"]["namespace"]
                await self._kube.request("POST", f"/api/v1/namespaces/{namespace}/events", body)
            except KubeError as error:
                log.info("dropped an event: %s", error)

    def _add(self, subject: Json, event: Event) -> None:
        backlog = self._normal if event.type == "Normal" else self._warnings
        if backlog.full():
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
        backlog.put_nowait((time.monotonic(), body))
