"""Use renews a default deadline, so that only a deadline that was chosen ends work.

A sandbox has at most one task here, which writes nothing until a third of the default has passed. It ends
once the deadline is a whole default past the last use. A client that dies ends its streams, and so its use.
"""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from http import HTTPStatus

from emberbox_api.deadline import RENEWED_UNTIL_ANNOTATION
from emberbox_api.durations import to_timedelta
from emberbox_api.kube import Kube, KubeError
from emberbox_api.sandbox import Sandbox, State
from emberbox_gateway import deadline
from emberbox_gateway.refusals import RefusalError

log = logging.getLogger(__name__)

_LONGEST_SLEEP = timedelta(seconds=20)
"""A sandbox that is in use may be given a default deadline, or a nearer one, at any time."""
_RETRY_SECONDS = 1


def _span(sandbox: Sandbox) -> timedelta | None:
    """None unless it has a default deadline."""
    seen = sandbox.status.deadline
    is_ticking = sandbox.spec.state is State.RUNNING and sandbox.status.expires_at
    return to_timedelta(seen.renews_for) if is_ticking and seen and seen.renews_for else None


@dataclass
class _Use:
    sandbox: Sandbox
    users: int = 0
    ended_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    has_changed: asyncio.Event = field(default_factory=asyncio.Event)

    def owed(self, sandbox: Sandbox) -> datetime | None:
        """The deadline that this use has earned, if that is later than the sandbox's."""
        span, present, now = _span(sandbox), deadline.with_renewal(sandbox), datetime.now(UTC)
        if not (span and present):
            return None
        earned = (now if self.users else self.ended_at) + span
        return earned if earned > max(present, now) else None

    def renewal(self, sandbox: Sandbox) -> deadline.Annotations:
        owed = self.owed(sandbox)
        is_due = _until_next_look(sandbox) <= timedelta(0)
        return {RENEWED_UNTIL_ANNOTATION: deadline.written(owed)} if owed and is_due else {}


def _until_next_look(sandbox: Sandbox) -> timedelta:
    span, present = _span(sandbox), deadline.with_renewal(sandbox)
    if not (span and present):
        return _LONGEST_SLEEP
    return min(present - span * 2 / 3 - datetime.now(UTC), span / 3, _LONGEST_SLEEP)


class Renewer:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._uses: dict[str, tuple[_Use, asyncio.Task[None]]] = {}

    def note_use(self, sandbox: Sandbox) -> None:
        self._use_of(sandbox).ended_at = datetime.now(UTC)

    @contextmanager
    def in_use(self, sandbox: Sandbox) -> Iterator[None]:
        use = self._use_of(sandbox)
        use.users += 1
        try:
            yield
        finally:
            use.users -= 1
            use.ended_at = datetime.now(UTC)

    def _use_of(self, sandbox: Sandbox) -> _Use:
        if (uid := sandbox.metadata.uid) not in self._uses:
            self._uses[uid] = (use := _Use(sandbox)), asyncio.create_task(self._keep(use))
        use, _ = self._uses[uid]
        if _span(sandbox) != _span(use.sandbox):
            use.sandbox = sandbox
            use.has_changed.set()
        return use

    async def _keep(self, use: _Use) -> None:
        about = use.sandbox.metadata
        try:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_until_next_look(use.sandbox).total_seconds()):
                        await use.has_changed.wait()
                use.has_changed.clear()
                try:
                    use.sandbox = await deadline.annotate(
                        self._kube, about.namespace, about.name, about.uid, use.renewal
                    )
                except (KubeError, RefusalError) as error:
                    if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                        return
                    log.warning("cannot renew the deadline of %s/%s: %s", about.namespace, about.name, error)
                    await asyncio.sleep(_RETRY_SECONDS)
                if not (use.users or use.has_changed.is_set() or use.owed(use.sandbox)):
                    return
        finally:
            del self._uses[about.uid]
