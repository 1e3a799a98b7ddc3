"""E2B's pause, which use undoes if the sandbox has `autoResume`."""

import asyncio
from datetime import UTC, datetime
from http import HTTPStatus

from emberbox.errors import ApiError
from emberbox_api.deadline.requests import expire_paused
from emberbox_api.names import Kind
from emberbox_api.sandbox import Sandbox, State
from emberbox_gateway.e2b.tenants import Tenant
from emberbox_gateway.errors import HttpError

_TRIES = 20


class Pauser:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    async def pause(self, tenant: Tenant, sandbox: Sandbox) -> None:
        """Pause the sandbox. That can take two writes, so it continues if the client hangs up."""
        self._tasks.add(task := asyncio.create_task(_pause(tenant, sandbox)))
        task.add_done_callback(self._forget)
        await asyncio.shield(task)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled():
            task.exception()


async def _pause(tenant: Tenant, sandbox: Sandbox) -> None:
    # Pause by the spec first: an expiry would ignore a failing hook, and a renewal could undo it.
    body, name = await tenant.change(sandbox, state=State.PAUSED), sandbox.metadata.name
    for _ in range(_TRIES):
        paused = Sandbox.model_validate(body)
        annotations = expire_paused(paused, datetime.now(UTC))
        if not annotations or paused.metadata.uid != sandbox.metadata.uid:
            return
        # One write, so that the operator never finds a reason to resume. It names the version, because a
        # later one may have a `ttl` that deletes.
        metadata = {"resourceVersion": paused.metadata.resource_version, "annotations": annotations}
        try:
            expired = await tenant.patch(name, {"metadata": metadata, "spec": {"state": State.RUNNING}})
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
            body = await tenant.get(Kind.SANDBOX, name)
        else:
            await tenant.wait_until_ready(expired)
            return
    raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, "The sandbox is paused, but keeps changing.")
