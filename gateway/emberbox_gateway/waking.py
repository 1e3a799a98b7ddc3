"""`autoResume`: use wakes an expired sandbox, and keeps it awake. Without that, use renews only a
default deadline.

However many callers there are, each sandbox has at most one task that wakes it and one that renews its
deadline. Several gateways may each ask; the operator still resumes it once.
"""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus

from emberbox.config import DEFAULT_TTL
from emberbox_api.deadline import DeadlineRequest
from emberbox_api.durations import to_timedelta
from emberbox_api.kube import Kube, KubeError, resource_path
from emberbox_api.names import Kind
from emberbox_api.network import Ingress
from emberbox_api.sandbox import Sandbox, State
from emberbox_api.status import ConditionType, Reason
from emberbox_gateway import deadline
from emberbox_gateway.refusals import RefusalError
from emberbox_gateway.renewal import Renewer

_RENEWALS_IN_A_SPAN = 3


def ingress_of(sandbox: Sandbox) -> Ingress:
    """The spec comes first, so that closing a sandbox does not wait for its node."""
    sections = (each.ingress for each in (sandbox.spec.network, sandbox.status.network) if each)
    ingress = next(filter(None, sections), Ingress())
    return Ingress() if ingress.model_extra else ingress


def _resumes_by_itself(sandbox: Sandbox) -> bool:
    is_wanted = sandbox.spec.state is State.RUNNING and not sandbox.metadata.deletion_timestamp
    return is_wanted and ingress_of(sandbox).auto_resume


def _has_expired(sandbox: Sandbox) -> bool:
    return bool(sandbox.status.deadline and sandbox.status.deadline.expired_at)


def _has_come_to(sandbox: Sandbox, condition: ConditionType) -> bool:
    status = sandbox.status
    return status.holds(ConditionType.RUNNING) and status.holds(condition) and not _has_expired(sandbox)


def _span(sandbox: Sandbox) -> float:
    ttl = sandbox.spec.ttl
    return to_timedelta(ttl.duration).total_seconds() if ttl and ttl.duration else DEFAULT_TTL


def _next_renewal(sandbox: Sandbox) -> float:
    """By the loop's clock. An administrator's maximum may keep the deadline nearer than was asked."""
    left = (sandbox.status.expires_at or datetime.now(UTC)) - datetime.now(UTC)
    rest = max(min(_span(sandbox), left.total_seconds()), 1) / _RENEWALS_IN_A_SPAN
    return asyncio.get_running_loop().time() + rest


@dataclass
class _Kept:
    sandbox: Sandbox
    is_used: bool = True
    rest: asyncio.Timeout | None = None

    def note_use(self, sandbox: Sandbox) -> None:
        """Someone may have brought its deadline nearer than the next renewal."""
        self.sandbox, self.is_used = sandbox, True
        if (
            self.rest
            and not self.rest.expired()
            and (due := _next_renewal(sandbox)) < (self.rest.when() or 0)
        ):
            self.rest.reschedule(due)

    async def until_renewal(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(_next_renewal(self.sandbox)) as self.rest:
                await asyncio.Future()


class Waking:
    def __init__(self, kube: Kube, timeout: float) -> None:
        self._kube = kube
        self._timeout = timeout
        self._wakers: dict[tuple[str, ConditionType], asyncio.Task[Sandbox]] = {}
        self._keepers: dict[str, tuple[_Kept, asyncio.Task[None]]] = {}
        self._users: Counter[str] = Counter()
        self._renewer = Renewer(kube)

    async def awake(self, sandbox: Sandbox, condition: ConditionType) -> Sandbox:
        """Return it as it is then. One that may not or cannot be woken comes back not running."""
        if not _has_expired(sandbox) and sandbox.spec.state is State.RUNNING:
            # A client that waits out its node's maintenance or absence keeps asking, and still has a command.
            self._renewer.note_use(sandbox)
        awaited = sandbox.status.condition(condition)
        is_warming = awaited and awaited.reason == Reason.PROBE_PENDING
        if not _resumes_by_itself(sandbox) or (
            _has_come_to(sandbox, ConditionType.RUNNING) and not is_warming
        ):
            return sandbox
        if (key := (sandbox.metadata.uid, condition)) not in self._wakers:
            self._wakers[key] = asyncio.create_task(self._wake(sandbox, condition))
            self._wakers[key].add_done_callback(lambda _: self._wakers.pop(key).exception())
        return await asyncio.shield(self._wakers[key])

    @contextmanager
    def kept_awake(self, sandbox: Sandbox) -> Iterator[None]:
        """Every route into a guest holds this for as long as it is in use."""
        with self._renewer.in_use(sandbox), self._kept_by_auto_resume(sandbox):
            yield

    @contextmanager
    def _kept_by_auto_resume(self, sandbox: Sandbox) -> Iterator[None]:
        if not _resumes_by_itself(sandbox) or not sandbox.status.expires_at:
            yield
            return
        self._users[uid := sandbox.metadata.uid] += 1
        if uid in self._keepers:
            self._keepers[uid][0].note_use(sandbox)
        else:
            self._keepers[uid] = (kept := _Kept(sandbox)), asyncio.create_task(self._keep(kept))
        try:
            yield
        finally:
            self._users -= Counter([uid])

    async def _wake(self, sandbox: Sandbox, condition: ConditionType) -> Sandbox:
        about = sandbox.metadata
        versions = self._kube.follow(resource_path(Kind.SANDBOX, about.namespace), about.name)
        try:
            async with asyncio.timeout(self._timeout), aclosing(versions):
                while (body := await anext(versions)) and body["metadata"]["uid"] == about.uid:
                    sandbox = Sandbox.model_validate(body)
                    is_stuck = sandbox.status.holds(ConditionType.STALLED) and not _has_expired(sandbox)
                    if _has_come_to(sandbox, condition) or is_stuck or not _resumes_by_itself(sandbox):
                        return sandbox
                    if _has_expired(sandbox):
                        request = DeadlineRequest(wake=True, uid=about.uid)
                        await deadline.move(self._kube, about.namespace, about.name, request)
        except TimeoutError:
            message = f"Sandbox {about.name} has not woken within {self._timeout:g} s."
            raise RefusalError(HTTPStatus.GATEWAY_TIMEOUT, message) from None
        raise RefusalError(HTTPStatus.NOT_FOUND, f"Sandbox {about.name} was deleted.")

    async def _keep(self, kept: _Kept) -> None:
        about = kept.sandbox.metadata
        try:
            while kept.is_used and _resumes_by_itself(kept.sandbox):
                kept.is_used = bool(self._users[about.uid])
                renewal = DeadlineRequest(at_least_seconds=_span(kept.sandbox), uid=about.uid)
                with suppress(RefusalError, KubeError):
                    kept.sandbox = await deadline.move(self._kube, about.namespace, about.name, renewal)
                await kept.until_renewal()
        finally:
            del self._keepers[about.uid]
