"""Resuming a sandbox and moving its deadline, by requests to `sandboxes/deadline`.

`emberbox_api.deadline` has the rules. Each function here takes the Sandbox as it was last read, and returns
it as it is afterwards.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from http import HTTPStatus

from emberbox.config import DEFAULT_TTL, DefaultSeconds
from emberbox.errors import ApiError, EmberboxError, NotReadyError
from emberbox.resources.client import ResourceClient, require_same_uid
from emberbox.resources.manifests import valid_seconds
from emberbox_api.deadline import LONGEST_CHECK_SECONDS, RENEWALS_PER_DURATION
from emberbox_api.durations import to_timedelta
from emberbox_api.kube import Json
from emberbox_api.names import Kind
from emberbox_api.sandbox import Phase, State
from emberbox_api.status import ConditionType, Reason
from emberbox_api.ttl import ExpiryAction


def has_expired(sandbox: Json) -> bool:
    return "expiredAt" in sandbox["status"].get("deadline", {})


def check_resume_ttl(ttl: float | None) -> None:
    if ttl is not None and valid_seconds(ttl) < 1:
        raise EmberboxError("a sandbox that exists needs a ttl of at least 1 second")


async def resume(client: ResourceClient, sandbox: Json, ttl: float | None) -> Json:
    """Wake the sandbox, and wait for its readiness probe too."""
    return await client.wait_until_ready(await wake(client, sandbox, ttl))


async def wake(client: ResourceClient, sandbox: Json, ttl: float | None, at_least: float = 0) -> Json:
    """Start a paused, stopped or expired sandbox, and wait until it can run commands.

    A `ttl` replaces the spec's duration this once. So does `at_least`, if the spec's is shorter.
    """
    check_resume_ttl(ttl)
    was_expired, is_at_rest = has_expired(sandbox), sandbox["spec"]["state"] != State.RUNNING
    if ttl is None and (was_expired or is_at_rest) and (_duration(sandbox) or math.inf) < at_least:
        ttl = at_least
    if is_at_rest:
        metadata = sandbox["metadata"]
        sandbox = await client.patch_spec(metadata["name"], metadata["uid"], state=State.RUNNING)
    if ttl:
        sandbox = await _move(client, sandbox, wakeForSeconds=ttl, isDefault=isinstance(ttl, DefaultSeconds))
    elif (was_expired and not is_at_rest) or sandbox["status"].get("hold", {}).get(
        "reason"
    ) == Reason.POWERED_OFF:
        sandbox = await _move(client, sandbox, wake=True)
    sandbox = await client.wait_until_ready(sandbox, ConditionType.RUNNING)
    # A sandbox that had expired must not run for ever now. Only the operator knows the namespace's default.
    if was_expired and not ttl and "ttl" not in sandbox["spec"] and "expiresAt" not in sandbox["status"]:
        return await wake(client, sandbox, DEFAULT_TTL)
    return sandbox


async def set_timeout(client: ResourceClient, sandbox: Json, seconds: float) -> Json:
    try:
        return await client.wait_until_ready(await _move(client, sandbox, seconds=valid_seconds(seconds)))
    except (ApiError, NotReadyError) as error:
        is_gone = error.status == HTTPStatus.NOT_FOUND if isinstance(error, ApiError) else not error.reason
        if is_gone and not seconds and sandbox["spec"].get("ttl", {}).get("action") == ExpiryAction.DELETE:
            return sandbox | {"status": {"phase": Phase.TERMINATING}}
        raise


async def refresh(client: ResourceClient, sandbox: Json, seconds: float) -> Json:
    sandbox = await _move(client, sandbox, atLeastSeconds=valid_seconds(seconds))
    return await client.wait_until_ready(sandbox, ConditionType.RUNNING)


@asynccontextmanager
async def keep_awake(
    client: ResourceClient, name: str, warn: Callable[[str], None], at_least: float = 0
) -> AsyncIterator[None]:
    """Keep refreshing even a chosen deadline, as a shell does: by its duration, but by 300 s at most.

    The first refresh is by `at_least`, if that is longer.
    """
    interval: float | None = None

    async def refresh_once(at_least: float) -> None:
        nonlocal interval
        try:
            sandbox = await client.get(Kind.SANDBOX, name)
            seconds = min(_duration(sandbox) or DEFAULT_TTL, DEFAULT_TTL)
            interval = min(seconds / RENEWALS_PER_DURATION, LONGEST_CHECK_SECONDS)
            if "expiresAt" in sandbox["status"]:
                await _move(client, sandbox, atLeastSeconds=max(seconds, at_least))
        except ApiError as error:
            # The shell's own stream reports any other failure.
            if error.status == HTTPStatus.FORBIDDEN:
                interval = None
                warn(f"This shell cannot keep {name} awake: {error}")

    async def keep_refreshing() -> None:
        while interval:
            await asyncio.sleep(interval)
            await refresh_once(0)

    await refresh_once(at_least)
    task = asyncio.create_task(keep_refreshing())
    try:
        yield
    finally:
        task.cancel()


async def _move(client: ResourceClient, sandbox: Json, **request: float) -> Json:
    name, uid = sandbox["metadata"]["name"], sandbox["metadata"]["uid"]
    moved = await client.move_deadline(name, uid=uid, **request)
    require_same_uid(name, uid, moved["metadata"]["uid"])
    return moved


def _duration(sandbox: Json) -> float | None:
    ttl = sandbox["spec"].get("ttl", {})
    duration = ttl.get("duration") or ttl.get("defaultDuration")
    return to_timedelta(duration).total_seconds() if duration else None
