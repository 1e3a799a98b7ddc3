"""Forks and Checkpoints of a sandbox."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TypedDict

from emberbox.config import DEFAULT_TTL
from emberbox.credentials import Credential
from emberbox.errors import ApiError, EmberboxError
from emberbox.resources import manifests
from emberbox.resources.client import ResourceClient
from emberbox_api.kube import Json
from emberbox_api.names import INDEX_LABEL, SOURCE_UID_ANNOTATION, Kind
from emberbox_api.sandbox import Phase, State

FORK_LIMIT = 100
_SHARED_CHECKPOINT_LIFETIME = "1h"


class ForkOptions(TypedDict, total=False):
    labels: Mapping[str, str] | None
    ttl: float | None
    """Seconds, in place of the source's duration. With 0 the forks have no `ttl`."""
    credentials: Sequence[Credential] | None
    """In place of the source's. An empty list leaves them with none."""


def require_contents(source: Json, disk_only: bool) -> Json:
    """Refuse a source that lacks them. A manifest would wait, but a caller would rather be told."""
    name, state = source["metadata"]["name"], source["spec"]["state"]
    if state == State.STOPPED and not disk_only:
        raise EmberboxError(
            f"Sandbox {name} is Stopped and has no memory to copy: resume it, or keep only its disk"
        )
    if disk_only and (state == State.PAUSED or source["status"].get("phase") == Phase.PAUSED):
        raise EmberboxError(
            f"Sandbox {name} is Paused, so some of its writes are only in memory: resume or stop it"
        )
    return source


async def create(client: ResourceClient, manifest: Json, source: Json) -> Json:
    """Create a copy of this very object. The annotation keeps the operator from using a later namesake."""
    annotations = manifest["metadata"].get("annotations", {}) | {
        SOURCE_UID_ANNOTATION: source["metadata"]["uid"]
    }
    metadata = manifest["metadata"] | {"annotations": annotations}
    spec = manifest["spec"] | {"source": {source["kind"].lower(): source["metadata"]["name"]}}
    return await client.create(manifest | {"metadata": metadata, "spec": spec})


def fork_manifests(
    parent: Json | None, parent_name: str, names: Sequence[str | None], options: ForkOptions
) -> list[Json]:
    """Return a manifest for each name. `parent` is None in a client-side dry run, which reads nothing."""
    if unknown := options.keys() - ForkOptions.__annotations__.keys():
        raise EmberboxError(f"a fork has no option {', '.join(sorted(unknown))}")
    if not 1 <= len(names) <= FORK_LIMIT:
        raise EmberboxError(f"the count must be from 1 to {FORK_LIMIT}")
    # Without a default, a program that is killed would leave its forks running for ever.
    ttl = (parent["spec"].get("ttl") if parent else None) or manifests.ttl(DEFAULT_TTL)
    if (seconds := options.get("ttl")) is not None:
        kept = {
            key: value for key, value in (ttl or {}).items() if key not in ("duration", "defaultDuration")
        }
        ttl = kept | duration if (duration := manifests.ttl(seconds)) else None
    children = []
    for index, name in enumerate(names):
        labels = dict(options.get("labels") or {}) | ({INDEX_LABEL: str(index)} if len(names) > 1 else {})
        child = manifests.copy(Kind.SANDBOX, name, parent_name, labels)
        child["spec"] |= {"ttl": ttl} if ttl else {}
        child["spec"] |= manifests.credentials(options.get("credentials"))
        children.append(child)
    return children


async def fork(
    client: ResourceClient,
    parent: Json,
    children: Sequence[Json],
    on_created: Callable[[Json], None] = lambda _: None,
    keep_checkpoint_for_pending: bool = False,
) -> list[Json | EmberboxError]:
    """Create the children and wait for them. Each succeeds or fails alone.

    Several children share a temporary Checkpoint, so that they start from one moment. A caller that keeps the
    children that are not Ready can leave that Checkpoint to its `deleteAfter`, since they still need it.
    """
    pending: set[str] = set()

    async def start(child: Json, source: Json) -> Json | EmberboxError:
        try:
            on_created(created := await create(client, child, source))
            pending.add(uid := created["metadata"]["uid"])
            started = await client.wait_until_ready(created)
            pending.remove(uid)
            return started
        except EmberboxError as error:
            return error

    if len(children) == 1:
        return [await start(children[0], parent)]
    if not client.waits:
        raise EmberboxError(
            "several forks need a wait above 0, so that their shared Checkpoint can be deleted"
        )
    manifest = manifests.checkpoint(
        None, parent["metadata"]["name"], parent["spec"]["state"] == State.STOPPED
    )
    manifest["spec"]["deleteAfter"] = _SHARED_CHECKPOINT_LIFETIME
    shared = await create(client, manifest, parent)
    try:
        await client.wait_until_ready(shared)
        return await asyncio.gather(*(start(each, shared) for each in children))
    finally:
        if not (pending and keep_checkpoint_for_pending):
            with suppress(ApiError):
                await client.delete(Kind.CHECKPOINT, shared["metadata"]["name"])
