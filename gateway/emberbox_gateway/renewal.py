"""Renewing the deadlines of sandboxes that are in use. `emberbox_api.deadline.renewal` has the rules.

Each sandbox has at most one task here, however many users it has. A client that dies closes its streams,
which ends its use.
"""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from http import HTTPStatus
from typing import NamedTuple

from emberbox_api.deadline.renewal import Usage
from emberbox_api.kube import Kube, KubeError
from emberbox_api.sandbox import Sandbox
from emberbox_api.status import Metadata
from emberbox_gateway import deadline
from emberbox_gateway.errors import HttpError

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1


class _Renewal(NamedTuple):
    usage: Usage
    rescheduled: asyncio.Event
    task: asyncio.Task[None]


class Renewer:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._renewals: dict[str, _Renewal] = {}

    @contextmanager
    def in_use(self, sandbox: Sandbox) -> Iterator[None]:
        """Count the block as use of the sandbox. Every route into a guest does this."""
        if (uid := sandbox.metadata.uid) not in self._renewals:
            usage, rescheduled = Usage(sandbox, datetime.now(UTC)), asyncio.Event()
            task = asyncio.create_task(self._renew(sandbox.metadata, usage, rescheduled))
            self._renewals[uid] = _Renewal(usage, rescheduled, task)
        usage, rescheduled, _ = self._renewals[uid]
        usage.begin(sandbox, datetime.now(UTC))
        rescheduled.set()
        try:
            yield
        finally:
            usage.end(datetime.now(UTC))

    def note_attempt(self, sandbox: Sandbox) -> None:
        """Renew a default deadline for a client that may be waiting out its node's maintenance or absence."""
        if sandbox.status.has_default_deadline and not sandbox.status.has_expired:
            with self.in_use(sandbox):
                pass

    async def _renew(self, metadata: Metadata, usage: Usage, rescheduled: asyncio.Event) -> None:
        namespace, name, uid = metadata.namespace, metadata.name, metadata.uid
        try:
            while True:
                with suppress(TimeoutError):
                    while True:
                        rescheduled.clear()
                        async with asyncio.timeout((usage.check_at - datetime.now(UTC)).total_seconds()):
                            await rescheduled.wait()
                if usage.is_settled(datetime.now(UTC)):
                    return
                try:
                    sandbox = await deadline.annotate(self._kube, namespace, name, uid, usage.patch)
                    usage.checked(sandbox, datetime.now(UTC))
                except (KubeError, HttpError) as error:
                    is_gone = error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)
                    if is_gone or not usage.needs_renewal(datetime.now(UTC)):
                        return
                    log.warning("cannot renew the deadline of %s/%s: %s", namespace, name, error)
                    await asyncio.sleep(_RETRY_SECONDS)
        finally:
            del self._renewals[uid]
