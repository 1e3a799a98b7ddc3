"""Events: what a change of status is worth telling, sent without holding up a reconcile."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

from emberbox_api.deadline import expiry
from emberbox_api.kube import Json, Kube, KubeError
from emberbox_api.names import API_VERSION
from emberbox_api.sandbox import COPIED_CREDENTIALS, Sandbox
from emberbox_api.sandbox_set import SandboxSet
from emberbox_api.status import ConditionType, Reason
from emberbox_operator.controllers.conditions import OBSTACLES
from emberbox_operator.objects import Object, has_had_content, is_template, source_key

log = logging.getLogger(__name__)

_BACKLOG_LIMIT = 10_000
_MESSAGE_LIMIT = 1024
_GIVE_WAY_SECONDS = 30
_LOOK_SECONDS = 0.2


def _news_of_sandbox(before: Sandbox, after: Sandbox) -> Iterator[tuple[str, str, str]]:
    if (after.status.restarts or 0) > (before.status.restarts or 0):
        yield "Warning", "MemoryLost", "Its memory was lost. Booting from its disk, as onMemoryLoss allows."
    if after.status.exit_code and after.status.exit_code != before.status.exit_code:
        yield "Warning", "CommandFailed", f"The command exited with {after.status.exit_code}."
    was, now = (each.status.deadline and each.status.deadline.expired_at for each in (before, after))
    if now and not was:
        yield "Normal", Reason.EXPIRED, f"Its time is up. The action is {expiry.action(after)}."


def news(before: Object | SandboxSet, after: Object | SandboxSet) -> Iterator[tuple[str, str, str]]:
    """The type, reason and message of each event."""
    if isinstance(before, Object) and isinstance(after, Object) and not is_template(after):
        is_new = has_had_content(after) and not has_had_content(before)
        if is_new and (source := source_key(after)):
            yield "Normal", "Copied", f"Copied from {source.kind} {source.name}. {COPIED_CREDENTIALS}"
    if isinstance(before, Sandbox) and isinstance(after, Sandbox):
        yield from _news_of_sandbox(before, after)
    was, now = before.status.condition(ConditionType.READY), after.status.condition(ConditionType.READY)
    if not now or (was and (was.status, was.reason) == (now.status, now.reason)):
        return
    if now.status == "True" and now.reason != Reason.EXPIRED:
        yield "Normal", now.reason, f"The {after.kind.lower()} is {now.reason.lower()}. {now.message}".strip()
    elif now.reason in OBSTACLES:
        yield "Warning", now.reason, now.message


class Recorder:
    def __init__(self, kube: Kube, is_busy: Callable[[], bool]) -> None:
        self._kube = kube
        self._is_busy = is_busy
        self._backlog: asyncio.Queue[tuple[float, Json]] = asyncio.Queue(_BACKLOG_LIMIT)

    def record(self, before: Object | SandboxSet, after: Object | SandboxSet) -> None:
        about = after.metadata
        subject = {"apiVersion": API_VERSION, "kind": after.kind, "namespace": about.namespace}
        for type, reason, message in news(before, after):
            self._add(subject | {"name": about.name, "uid": about.uid}, type, reason, message)

    def warn_about_node(self, name: str, reason: str, message: str) -> None:
        # `kubectl describe node` looks for events whose UID is the node's name.
        self._add({"apiVersion": "v1", "kind": "Node", "name": name, "uid": name}, "Warning", reason, message)

    def _add(self, subject: Json, type: str, reason: str, message: str) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        name, namespace = f"{subject['name']}.{time.time_ns():x}", subject.get("namespace", "default")
        event = {
            "metadata": {"name": name, "namespace": namespace},
            "involvedObject": subject,
            "type": type,
            "reason": reason,
            "message": message[:_MESSAGE_LIMIT],
            "source": {"component": "emberbox-operator"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            self._backlog.put_nowait((time.monotonic() + _GIVE_WAY_SECONDS, event))
        except asyncio.QueueFull:
            log.warning("dropped the event %s, since %d are waiting", reason, _BACKLOG_LIMIT)

    async def run(self) -> None:
        while True:
            due, event = await self._backlog.get()
            # The API server's time goes first to those who wait for a sandbox.
            while self._is_busy() and time.monotonic() < due:
                await asyncio.sleep(_LOOK_SECONDS)
            try:
                await self._kube.request(
                    "POST", f"/api/v1/namespaces/{event['metadata']['namespace']}/events", event
                )
            except KubeError as error:
                log.info("dropped an event: %s", error)
