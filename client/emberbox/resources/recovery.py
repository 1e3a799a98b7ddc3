"""Listing what can be recovered, and asking for it to be recovered or discarded."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from emberbox._api import sdk_errors
from emberbox.errors import EmberboxError, NotReadyError
from emberbox.resources import manifests
from emberbox.resources.client import ResourceClient
from emberbox_api.kube import MERGE_PATCH, Json, orphan_path, resource_path
from emberbox_api.names import DISCARD_ANNOTATION, GROUP, ORPHANS, RECOVER_ANNOTATION, VERSION, Kind
from emberbox_api.orphan import Original, Orphan
from emberbox_api.sandbox import Sandbox
from emberbox_api.status import ConditionType, PlacedStatus, Reason

_OWNER_SECONDS = 30
"""How long an owner that exists is given to create its object again."""


@dataclass(frozen=True)
class Recoverable:
    """An orphan, or a sandbox whose node was lost while it ran."""

    kind: Kind
    namespace: str
    name: str
    uid: str
    phase: str
    saved_at: datetime | None
    node: str | None = None
    original: Original | None = None
    lost_at_epoch: int | None = None

    def __str__(self) -> str:
        return f"{self.kind.lower()}/{self.name}"


async def find(client: ResourceClient, all_namespaces: bool) -> list[Recoverable]:
    path = f"/apis/{GROUP}/{VERSION}/{ORPHANS}" if all_namespaces else orphan_path(client.namespace)
    with sdk_errors():
        orphans = [
            Orphan.model_validate(each) async for page in client.kube.pages(path) for each in page["items"]
        ]
        sandboxes = await client.list(Kind.SANDBOX, None, all_namespaces)
        lost = [Sandbox.model_validate(each) for each in sandboxes if _stall_of(each) == Reason.NODE_LOST]
    return [*map(_of_orphan, orphans), *map(_of_lost, lost)]


async def recover(client: ResourceClient, found: Recoverable, creates_owned: bool) -> Json:
    """Give the data to the object of its name, which is created if need be. Wait until that is Ready."""
    token = found.uid if found.lost_at_epoch is None else f"{found.uid}@{found.lost_at_epoch}"
    if not (body := await _object_for(client, found)):
        written = await client.create(_manifest(found, token, creates_owned))
    else:
        status = PlacedStatus.model_validate(body["status"])
        has_data = status.parked or body["status"].keys() & {"nodeName", "nodes"}
        if has_data and found.uid not in (body["metadata"]["uid"], status.recovered_from):
            raise EmberboxError(f"{found} has data of its own now. Delete it first, or use --discard")
        patch = {"metadata": {"uid": body["metadata"]["uid"], "annotations": {RECOVER_ANNOTATION: token}}}
        with sdk_errors():
            path = resource_path(found.kind, found.namespace, found.name)
            written = await client.kube.request("PATCH", path, patch, MERGE_PATCH)
    if not client.waits:
        return written
    stalls = (Reason.PREDECESSOR_FOUND, Reason.NODE_LOST)
    begun = await client.watch(found.kind, found.name, lambda body: not body or _stall_of(body) not in stalls)
    return await client.wait_until_ready(begun or written)


async def discard(client: ResourceClient, found: Recoverable) -> None:
    if found.lost_at_epoch is not None:
        raise EmberboxError(f"{found} still has its object. To give it up, delete that")
    patch = {"metadata": {"annotations": {DISCARD_ANNOTATION: "true"}}}
    with sdk_errors():
        await client.kube.request("PATCH", orphan_path(found.namespace, found.uid), patch, MERGE_PATCH)
    if client.waits:
        await client.wait_until_discarded(found.uid)


async def _object_for(client: ResourceClient, found: Recoverable) -> Json | None:
    body = await _find(client, found.kind, found.name)
    owner = found.original.owner if found.original else None
    if not body and owner and found.kind is Kind.SANDBOX and owner.startswith(f"{Kind.SANDBOX_SET}/"):
        is_awaited = client.waits and await _find(client, Kind.SANDBOX_SET, owner.partition("/")[2])
        with suppress(NotReadyError):
            return await client.watch(found.kind, found.name, bool, _OWNER_SECONDS) if is_awaited else None
    return body


async def _find(client: ResourceClient, kind: Kind, name: str) -> Json | None:
    with sdk_errors():
        return await client.kube.find(resource_path(kind, client.namespace, name))


def _manifest(found: Recoverable, token: str, creates_owned: bool) -> Json:
    if not (original := found.original):
        raise EmberboxError(f"the spec of {found} was not kept. Apply its manifest, and then recover it")
    # A point of history becomes an ordinary Checkpoint, and a volume takes its own over.
    is_made_again = original.owner and not original.owner.startswith((f"{Kind.SANDBOX}/", f"{Kind.VOLUME}/"))
    if is_made_again and not creates_owned:
        raise EmberboxError(f"{found} belonged to {original.owner}. Apply that, or recover this one by name")
    manifest = manifests.manifest(found.kind, found.name, found.name, original.spec, original.labels)
    manifest["metadata"]["annotations"] = (original.annotations or {}) | {RECOVER_ANNOTATION: token}
    return manifest


def _stall_of(body: Json) -> str | None:
    conditions = body["status"].get("conditions", ())
    return next((each["reason"] for each in conditions if each["type"] == ConditionType.STALLED), None)


def _of_orphan(orphan: Orphan) -> Recoverable:
    spec, metadata = orphan.spec, orphan.metadata
    return Recoverable(
        Kind(spec.kind),
        metadata.namespace,
        spec.name,
        metadata.name,
        spec.phase,
        spec.saved_at,
        spec.node,
        spec.original,
    )


def _of_lost(sandbox: Sandbox) -> Recoverable:
    metadata, status = sandbox.metadata, sandbox.status
    return Recoverable(
        Kind.SANDBOX,
        metadata.namespace,
        metadata.name,
        metadata.uid,
        Reason.NODE_LOST,
        status.durable_at,
        lost_at_epoch=status.epoch or 0,
    )
