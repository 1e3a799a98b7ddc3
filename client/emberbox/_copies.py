"""Forks and Checkpoints of a sandbox."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TypedDict

from emberbox import _specs
from emberbox._deadlines import as_ttl
from emberbox._objects import Objects
from emberbox.config import DEFAULT_TTL
from emberbox.errors import ApiError, EmberboxError
from emberbox_api.kube import Json
from emberbox_api.names import INDEX_LABEL, Kind
from emberbox_api.sandbox import State

FORK_LIMIT = 100
_SHARED_FOR = "1h"
_DURATIONS = ("duration", "defaultDuration")


class ForkOptions(TypedDict, total=False):
    labels: Mapping[str, str] | None
    ttl: float | None
    """In seconds, in place of the duration that the source has. With 0 they have no `ttl`."""


def source(found: Json) -> Json:
    """A manifest may wait for its source. For someone who is waiting, such a source is a mistake."""
    name = found["metadata"]["name"]
    if found["spec"]["state"] == State.STOPPED:
        raise EmberboxError(f"Sandbox {name} is Stopped and has no memory to copy: resume it first")
    return found


def forks(parent: Json | None, name: str, names: Sequence[str | None], options: ForkOptions) -> list[Json]:
    """Their manifests. `parent` is the object of that `name`, if it has been read."""
    if unknown := options.keys() - ForkOptions.__annotations__.keys():
        raise EmberboxError(f"a fork has no option {', '.join(sorted(unknown))}")
    if not 1 <= len(names) <= FORK_LIMIT:
        raise EmberboxError(f"the count must be from 1 to {FORK_LIMIT}")
    # Otherwise a program that is killed would leave its forks running for ever.
    ttl = (parent["spec"].get("ttl") if parent else None) or as_ttl(DEFAULT_TTL)
    if (seconds := options.get("ttl")) is not None:
        rest = {field: value for field, value in (ttl or {}).items() if field not in _DURATIONS}
        ttl = rest | duration if (duration := as_ttl(seconds)) else None
    children = []
    for index, child_name in enumerate(names):
        place = {INDEX_LABEL: str(index)} if len(names) > 1 else {}
        child = _specs.copy(Kind.SANDBOX, child_name, name, {**(options.get("labels") or {}), **place})
        child["spec"] |= {"ttl": ttl} if ttl else {}
        children.append(child)
    return children


async def fork(
    objects: Objects,
    parent: Json,
    children: Sequence[Json],
    on_created: Callable[[Json], None] = lambda _: None,
    keeps_laggards: bool = False,
) -> list[Json | EmberboxError]:
    """Several children share a temporary Checkpoint, so they start alike. Each succeeds or fails alone.

    With `keeps_laggards`, the Checkpoint is left to its `deleteAfter` while a child may still need it."""
    laggards: set[str] = set()

    async def start(child: Json, origin: Json) -> Json | EmberboxError:
        try:
            on_created(created := await objects.create(_specs.copying(child, origin)))
            laggards.add(uid := created["metadata"]["uid"])
            started = await objects.wait_until_ready(created)
            laggards.remove(uid)
            return started
        except EmberboxError as error:
            return error

    name = parent["metadata"]["name"]
    if len(children) == 1:
        return [await start(children[0], parent)]
    if not objects.waits:
        raise EmberboxError(
            "several forks share a Checkpoint that is deleted when they run, so this must wait"
        )
    manifest = _specs.copy(Kind.CHECKPOINT, None, name)
    manifest["spec"]["deleteAfter"] = _SHARED_FOR
    shared = await objects.create(_specs.copying(manifest, parent))
    try:
        await objects.wait_until_ready(shared)
        return await asyncio.gather(*(start(each, shared) for each in children))
    finally:
        if not (laggards and keeps_laggards):
            with suppress(ApiError):
                await objects.delete(Kind.CHECKPOINT, shared["metadata"]["name"])
