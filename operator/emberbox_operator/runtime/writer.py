"""Writes to our own kinds. Each change names the version that it was worked out from."""

from http import HTTPStatus
from typing import TypeVar, cast

from emberbox_api.checkpoint import Checkpoint
from emberbox_api.kube import Json, Kube, KubeError, resource_path
from emberbox_api.names import API_VERSION, Kind
from emberbox_api.sandbox import Sandbox
from emberbox_api.sandbox_set import SandboxSet
from emberbox_api.status import Status
from emberbox_operator.objects import key_of
from emberbox_operator.runtime.cache import View
from emberbox_operator.runtime.errors import SupersededError
from emberbox_operator.runtime.events import Recorder
from emberbox_operator.runtime.index import Key

AS_OPERATOR = "?fieldManager=emberbox-operator"

T = TypeVar("T", bound=Sandbox | Checkpoint | SandboxSet)


class Writer:
    def __init__(self, kube: Kube, view: View, events: Recorder) -> None:
        self._kube = kube
        self._view = view
        self._events = events

    async def set_status(self, obj: T, status: Status) -> T:
        if status == obj.status:
            return obj
        written = await self._set(obj, "/status", {"/status": status.to_json()})
        self._events.record(obj, written)
        return written

    async def set_finalizers(self, obj: T, finalizers: list[str]) -> T:
        written = await self._set(obj, "", {"/metadata/finalizers": finalizers})
        if obj.metadata.deletion_timestamp and not finalizers:
            # Whoever waits for its name must not depend on the watch having seen it go.
            self._view.found_gone(key_of(obj), int(written.metadata.resource_version))
        return written

    async def patch(self, key: Key, version: str, fields: Json, subresource: str = "") -> Json:
        """`fields` has a JSON pointer for each value."""
        operations = [{"op": "replace", "path": "/metadata/resourceVersion", "value": version}]
        operations += [{"op": "add", "path": path, "value": value} for path, value in fields.items()]
        path = _path(key) + subresource + AS_OPERATOR
        try:
            written = await self._kube.request("PATCH", path, operations, "application/json-patch+json")
        except KubeError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                self._view.found_gone(key, int(version))
            if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise SupersededError from error
            raise
        self._view.wrote(key, written)
        return written

    async def create(self, key: Key, owner: Checkpoint | SandboxSet, spec: Json, **metadata: Json) -> None:
        """If the name is taken, the watch is about to show by what."""
        reference = {"apiVersion": API_VERSION, "kind": owner.kind, "controller": True}
        reference |= {"name": owner.metadata.name, "uid": owner.metadata.uid, "blockOwnerDeletion": True}
        manifest = {
            "apiVersion": API_VERSION,
            "kind": key.kind,
            "metadata": {"name": key.name, "ownerReferences": [reference], **metadata},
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
        """If it has gone or changed, the watch is about to say so."""
        try:
            await self._kube.request("DELETE", _path(key), {"preconditions": preconditions})
        except KubeError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise

    async def _set(self, obj: T, subresource: str, fields: Json) -> T:
        written = await self.patch(key_of(obj), obj.metadata.resource_version, fields, subresource)
        return cast(T, type(obj).model_validate(written))


def _path(key: Key) -> str:
    return resource_path(Kind(key.kind), key.namespace, key.name)
