"""E2B's pause, which use undoes if the sandbox has `autoResume`."""

import asyncio
from datetime import UTC, datetime, timedelta
from http import HTTPStatus

from emberbox.errors import ApiError
from emberbox_api.kube import Json
from emberbox_api.names import EXPIRES_AT_ANNOTATION, Kind
from emberbox_api.sandbox import Sandbox, State
from emberbox_gateway import deadline
from emberbox_gateway.e2b.tenancy import Tenant
from emberbox_gateway.refusals import RefusalError
from emberbox_gateway.waking import ingress_of

_CLOCK_SKEW = timedelta(minutes=1)
"""How far the operator's clock may be behind ours."""
_TRIES = 20


class Pausing:
    def __init__(self) -> None:
        self._under_way: set[asyncio.Task[None]] = set()

    async def pause(self, tenant: Tenant, sandbox: Sandbox) -> None:
        """It takes two writes, so it goes on if the client hangs up."""
        self._under_way.add(task := asyncio.create_task(_pause(tenant, sandbox)))
        task.add_done_callback(self._forget)
        await asyncio.shield(task)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._under_way.remove(task)
        if not task.cancelled():
            task.exception()


async def _pause(tenant: Tenant, sandbox: Sandbox) -> None:
    # By its spec first: an expiry would go past a hook that fails, and a renewal could undo it.
    body = await tenant.change(sandbox, state=State.PAUSED)
    for _ in range(_TRIES):
        paused = Sandbox.model_validate(body)
        is_ours = (paused.metadata.uid, paused.spec.state) == (sandbox.metadata.uid, State.PAUSED)
        if not (is_ours and _would_wake_after_expiry(paused)):
            return
        if expired := await _turn_into_expiry(tenant, paused):
            await tenant.wait_until_ready(expired)
            return
        body = await tenant.get(Kind.SANDBOX, sandbox.metadata.name)
    raise RefusalError(HTTPStatus.SERVICE_UNAVAILABLE, "The sandbox is paused, but keeps changing.")


def _would_wake_after_expiry(sandbox: Sandbox) -> bool:
    ttl = sandbox.spec.ttl
    return (not ttl or ttl.loses_nothing) and ingress_of(sandbox).auto_resume


async def _turn_into_expiry(tenant: Tenant, paused: Sandbox) -> Json | None:
    """Use wakes only what has expired. It is one write, so the operator never finds a reason to resume.

    Return None if the object has changed, since its `ttl` may now delete it.
    """
    past = {EXPIRES_AT_ANNOTATION: deadline.written(datetime.now(UTC) - _CLOCK_SKEW)}
    about = {"resourceVersion": paused.metadata.resource_version, "annotations": past}
    try:
        return await tenant.patch(paused.metadata.name, {"metadata": about, "spec": {"state": State.RUNNING}})
    except ApiError as error:
        if error.status != HTTPStatus.CONFLICT:
            raise
        return None
