"""Writes to our own kinds. Each change names the resourceVersion that it was derived from."""

from http import HTTPStatus
from typing import TypeVar, cast

from emberbox_api.kube import Json, Kube, KubeError, resource_path
from emberbox_api.names import API_VERSION, OPERATOR, Kind
from emberbox_api.status import Status
from emberbox_operator.runtime.cache import Cache
from emberbox_operator.runtime.errors import ConflictError
from emberbox_operator.runtime.keys import Key, Resource, key_of

AS_OPERATOR = f"?fieldManager={OPERATOR}"

T = TypeVar("T", bound=Resource)


class Writer:
    def __init__(self, kube: Kube, cache: Cache) -> None:
        self._kube = kube
        self._cache = cache

    async def set_status(self, obj: T, status: Status) -> T:
        return await self._set(obj, "/status", {"/status": status.to_json()})

    async def set_finalizers(self, obj: T, finalizers: list[str]) -> T:
        written = await self._set(obj, "", {"/metadata/finalizers": finalizers})
        if obj.metadata.deletion_timestamp and not finalizers:
            # It is gone now. A set that waits for its name is told at once, in case the watch misses that.
            self._cache.record_deletion(key_of(obj), int(written.metadata.resource_version))
        return written

    async def patch(self, key: Key, version: str, fields: Json, subresource: str = "") -> Json:
        """Set `fields`, which maps JSON pointers to values, if the object is still at that version."""
        operations = [{"op": "replace", "path": "/metadata/resourceVersion", "value": version}]
        operations += [{"op": "add", "path": path, "value": value} for path, value in fields.items()]
        path = _path(key) + subresource + AS_OPERATOR
        try:
            written = await self._kube.request("PATCH", path, operations, "application/json-patch+json")
        except KubeError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                self._cache.record_deletion(key, int(version))
            if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise ConflictError from error
            raise
        self._cache.record_write(key, written)
        return written

    async def create(self, key: Key, owner: Resource, spec: Json, **metadata: Json) -> None:
        """Create an object that `owner` controls. If the name is taken, the watch will show by what."""
        manifest = {
            "apiVersion": API_VERSION,
            "kind": key.kind,
            "metadata": {"name": key.name, "ownerReferences": [reference_to(owner)], **metadata},
            "spec": spec,
        }
        try:
            await self._kube.request(
                "POST", resource_path(Kind(key.kind), key.namespace) + AS_OPERATOR, manifest
            )
        except KubeError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise

    async def delete(self, key: Key, **preconditions: str) -> None:
        """Delete an object. If it has gone or fails a precondition, the watch will show that."""
        try:
            await self._kube.request("DELETE", _path(key), {"preconditions": preconditions})
        except KubeError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise

    async def _set(self, obj: T, subresource: str, fields: Json) -> T:
        written = await self.patch(key_of(obj), obj.metadata.resource_version, fields, subresource)
        return cast(T, type(obj).model_validate(written))


def reference_to(owner: Resource) -> Json:
    reference = {"apiVersion": API_VERSION, "kind": owner.kind, "controller": True}
    return reference | {"name": owner.metadata.name, "uid": owner.metadata.uid, "blockOwnerDeletion": True}


def _path(key: Key) -> str:
    return resource_path(Kind(key.kind), key.namespace, key.name)
