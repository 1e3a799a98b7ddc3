"""E2B's pause, which use undoes if the sandbox has `autoResume`."""

import asyncio
from datetime import UTC, datetime
from http import HTTPStatus

from emberbox.errors import ApiError, NotReadyError
from emberbox_api.deadline.requests import expire_paused
from emberbox_api.kube import Json
from emberbox_api.names import Kind
from emberbox_api.sandbox import Phase, Sandbox, State
from emberbox_api.status import ConditionType
from emberbox_gateway.e2b.tenants import Tenant
from emberbox_gateway.errors import HttpError, require_uid

_TRIES = 20


class Pauser:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    async def pause(self, tenant: Tenant, sandbox: Sandbox, keeps_memory: bool) -> None:
        """Pause the sandbox. That can take two writes, so it continues if the client hangs up."""
        self._tasks.add(task := asyncio.create_task(_pause(tenant, sandbox, keeps_memory)))
        task.add_done_callback(self._forget)
        await asyncio.shield(task)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled():
            task.exception()


async def _claim(tenant: Tenant, sandbox: Sandbox, state: State) -> Json:
    """Write by version, so that only one of two requests at once has paused it. The other waits too."""
    name, uid = sandbox.metadata.name, sandbox.metadata.uid
    for _ in range(_TRIES):
        if (
            sandbox.spec.state is not State.RUNNING
            or sandbox.status.hold
            or sandbox.status.phase is Phase.FAILED
        ):
            if sandbox.status.phase in (Phase.RUNNING, Phase.PAUSING, Phase.STOPPING):
                await tenant.watch(Kind.SANDBOX, name, _has_settled)
            raise HttpError(HTTPStatus.CONFLICT, "The sandbox is paused already.")
        try:
            return await tenant.patch(
                name,
                {
                    "metadata": {"resourceVersion": sandbox.metadata.resource_version},
                    "spec": {"state": state},
                },
            )
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
            sandbox = Sandbox.model_validate(await tenant.get(Kind.SANDBOX, name))
            require_uid(sandbox, uid)
    raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, "The sandbox keeps changing.")


def _has_settled(body: Json | None) -> bool:
    """Whether it has come to rest or been resumed. If it cannot pause, that is no "paused already"."""
    if not body:
        return True
    sandbox = Sandbox.model_validate(body)
    ready = sandbox.status.condition(ConditionType.READY)
    if (
        ready
        and ready.observed_generation == sandbox.metadata.generation
        and ready.reason in Tenant.fatal_reasons
    ):
        raise NotReadyError(ready.reason, f"Sandbox {sandbox.metadata.name}: {ready.reason}: {ready.message}")
    is_resumed = sandbox.spec.state is State.RUNNING and not sandbox.status.hold
    return is_resumed or sandbox.status.phase not in (Phase.RUNNING, Phase.PAUSING, Phase.STOPPING)


async def _pause(tenant: Tenant, sandbox: Sandbox, keeps_memory: bool) -> None:
    # Pause by the spec first: an expiry would ignore a failing hook, and a renewal could undo it.
    claimed = await _claim(tenant, sandbox, State.PAUSED if keeps_memory else State.STOPPED)
    body, name = await tenant.wait_until_ready(claimed), sandbox.metadata.name
    if not keeps_memory:
        return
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
