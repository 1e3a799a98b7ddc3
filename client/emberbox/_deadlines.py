"""Resuming a sandbox, and moving its deadline."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from http import HTTPStatus

from emberbox._objects import Objects, require_same
from emberbox.config import DEFAULT_TTL, DefaultSeconds
from emberbox.errors import ApiError, EmberboxError, NotReadyError
from emberbox_api.durations import LONGEST, to_timedelta
from emberbox_api.kube import Json
from emberbox_api.names import Kind
from emberbox_api.sandbox import Phase, State
from emberbox_api.status import ConditionType
from emberbox_api.ttl import ExpiryAction

_RENEWALS_IN_A_SPAN = 3
_LONGEST_REST = 20
"""An administrator's maximum may keep the deadline nearer than was asked."""


def checked(seconds: float) -> float:
    if not 0 <= seconds <= LONGEST.total_seconds():
        raise EmberboxError(f"give a number of seconds from 0 to {LONGEST.total_seconds():.0f}")
    return seconds


def as_ttl(seconds: float | None) -> Json | None:
    field = "defaultDuration" if isinstance(seconds, DefaultSeconds) else "duration"
    return {field: f"{math.ceil(checked(seconds))}s"} if seconds else None


def require_time(ttl: float | None) -> None:
    if ttl is not None and checked(ttl) < 1:
        raise EmberboxError("a sandbox that exists needs a ttl of at least 1 second")


async def resume(objects: Objects, body: Json, ttl: float | None) -> Json:
    """Return the object once it runs and has passed its probe."""
    return await objects.wait_until_ready(await wake(objects, body, ttl))


async def wake(objects: Objects, body: Json, ttl: float | None, at_least: float = 0) -> Json:
    """Return the object once commands can run. A `ttl` takes the place of the spec's, this once."""
    require_time(ttl)
    name, is_expired = body["metadata"]["name"], "expiredAt" in body["status"].get("deadline", {})
    is_at_rest = body["spec"]["state"] != State.RUNNING
    if ttl is None and (is_expired or is_at_rest) and (_duration(body) or math.inf) < at_least:
        ttl = at_least
    if is_at_rest:
        same = {"uid": body["metadata"]["uid"]}
        body = await objects.patch(name, {"metadata": same, "spec": {"state": State.RUNNING}})
    if ttl:
        body = await _move(objects, body, wakeForSeconds=ttl, isDefault=isinstance(ttl, DefaultSeconds))
    elif is_expired and not is_at_rest:
        body = await _move(objects, body, wake=True)
    body = await objects.wait_until_ready(body, ConditionType.RUNNING)
    if is_expired and not ttl and "ttl" not in body["spec"] and "expiresAt" not in body["status"]:
        return await wake(objects, body, DEFAULT_TTL)
    return body


async def replace(objects: Objects, before: Json, seconds: float) -> Json:
    try:
        return await objects.wait_until_ready(await _move(objects, before, seconds=checked(seconds)))
    except (ApiError, NotReadyError) as error:
        is_gone = error.status == HTTPStatus.NOT_FOUND if isinstance(error, ApiError) else not error.reason
        if is_gone and not seconds and before["spec"].get("ttl", {}).get("action") == ExpiryAction.DELETE:
            return before | {"status": {"phase": Phase.TERMINATING}}
        raise


async def extend(objects: Objects, body: Json, seconds: float) -> Json:
    body = await _move(objects, body, atLeastSeconds=checked(seconds))
    return await objects.wait_until_ready(body, ConditionType.RUNNING)


@asynccontextmanager
async def kept_awake(
    objects: Objects, name: str, warn: Callable[[str], None], first: float = 0
) -> AsyncIterator[None]:
    """Keep even a chosen deadline ahead, by its duration up to the default. At the start, by `first` too."""
    rest: float | None = None

    async def renew(at_least: float) -> None:
        nonlocal rest
        try:
            body = await objects.get(Kind.SANDBOX, name)
            span = min(_duration(body) or DEFAULT_TTL, DEFAULT_TTL)
            rest = min(span / _RENEWALS_IN_A_SPAN, _LONGEST_REST)
            if "expiresAt" in body["status"]:
                await _move(objects, body, atLeastSeconds=max(span, at_least))
        except ApiError as error:
            # Whatever else is wrong, the shell itself finds out.
            if error.status == HTTPStatus.FORBIDDEN:
                rest = None
                warn(f"This shell cannot keep {name} awake: {error}")

    async def keep() -> None:
        while rest:
            await asyncio.sleep(rest)
            await renew(0)

    await renew(first)
    keeping = asyncio.create_task(keep())
    try:
        yield
    finally:
        keeping.cancel()


async def _move(objects: Objects, body: Json, **request: float) -> Json:
    name, uid = body["metadata"]["name"], body["metadata"]["uid"]
    moved = await objects.move_deadline(name, uid=uid, **request)
    require_same(name, uid, moved["metadata"]["uid"])
    return moved


def _duration(body: Json) -> float | None:
    ttl = body["spec"].get("ttl", {})
    duration = ttl.get("duration") or ttl.get("defaultDuration")
    return to_timedelta(duration).total_seconds() if duration else None
