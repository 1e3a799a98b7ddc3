"""From an API key to the objects of its namespace."""

import asyncio
import json
from contextlib import suppress
from http import HTTPStatus

from aiohttp import web
from pydantic import ValidationError

from emberbox import Config
from emberbox._objects import Objects
from emberbox.errors import ApiError
from emberbox_api import api_keys
from emberbox_api.deadline.requests import DeadlineRequest
from emberbox_api.kube import Json, Kube, KubeError, segment
from emberbox_api.names import API_KEY_LABEL, E2B_ROLE, GATEWAY, Kind
from emberbox_api.sandbox import Sandbox
from emberbox_api.status import Reason
from emberbox_gateway import deadline
from emberbox_gateway.directory import Directory
from emberbox_gateway.mirror import Mirror
from emberbox_gateway.refusals import RefusalError
from emberbox_node.wire import sandbox_id

_WAITING_LIMIT = 128
"""Requests that wait for the watch to bring their key. Anyone can send such a request."""


class Tenant(Objects):
    field_manager = GATEWAY
    # An SDK would time out, and never learn the cause.
    not_worth_waiting = (*Objects.not_worth_waiting, Reason.UNSCHEDULABLE, Reason.QUOTA_EXCEEDED)

    async def move_deadline(self, name: str, **request: float) -> Json:
        await deadline.move(self.kube, self.namespace, name, DeadlineRequest.model_validate(request))
        return await self.get(Kind.SANDBOX, name)

    async def change(self, sandbox: Sandbox, **spec: object) -> Json:
        about = sandbox.metadata
        return await self.wait_until_ready(
            await self.patch(about.name, {"metadata": {"uid": about.uid}, "spec": spec})
        )

    async def find(self, kind: Kind, name: str) -> Json | None:
        try:
            found = await self.get(kind, name)
        except ApiError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.BAD_REQUEST):
                raise
            return None
        return None if "deletionTimestamp" in found["metadata"] else found

    async def present(self, kind: Kind, selector: str | None = None) -> list[Json]:
        return [
            each for each in await self.list(kind, selector) if "deletionTimestamp" not in each["metadata"]
        ]

    async def sandbox(self, directory: Directory, id: str) -> Json:
        """One of another namespace takes the same way as one that does not exist."""
        if (known := await directory.find(id)) and known.metadata.namespace == self.namespace:
            candidates = [await self.find(Kind.SANDBOX, known.metadata.name)]
        else:
            candidates = [*await self.present(Kind.SANDBOX)]
        for each in candidates:
            if each and sandbox_id(each["metadata"]["uid"]) == id:
                return each
        raise RefusalError(HTTPStatus.NOT_FOUND, "There is no sandbox with this id.")


class Keys(Mirror):
    def __init__(self, kube: Kube, own_namespace: str, timeout: float) -> None:
        collection = f"/api/v1/namespaces/{own_namespace}/configmaps"
        super().__init__(kube, collection, _entry, labelSelector=API_KEY_LABEL)
        self._config = Config(wait=timeout)
        self._waiting = asyncio.Semaphore(_WAITING_LIMIT)

    async def key_of(self, request: web.Request) -> api_keys.ApiKey | None:
        """None unless the request has a valid one."""
        if not (given := request.headers.get("X-API-Key")):
            return None
        digest = api_keys.digest(given)
        entry = await self.get(name := api_keys.NAME_PREFIX + api_keys.id_of(digest))
        if not entry and not self._waiting.locked():
            async with self._waiting:
                entry = await self.get(name, is_expected=True)
        with suppress(ValidationError):
            if entry and (key := api_keys.ApiKey.model_validate_json(entry)).sha256 == digest:
                return key
        return None

    async def tenant(self, request: web.Request) -> Tenant:
        if (key := await self.key_of(request)) and await self._uid_of(key.namespace) == key.namespace_uid:
            return Tenant(self._kube, key.namespace, self._config)
        message = "X-API-Key has no valid key. `kubectl sandbox api-key create` makes one."
        raise RefusalError(HTTPStatus.UNAUTHORIZED, message)

    async def _uid_of(self, namespace: str) -> str:
        """Only a namespace that has opted in lets the gateway read it."""
        try:
            found = await self._kube.request("GET", f"/api/v1/namespaces/{segment(namespace)}")
        except KubeError as error:
            if error.status not in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
                raise
            message = f"The key's namespace is gone, or has no RoleBinding {E2B_ROLE}."
            raise RefusalError(HTTPStatus.FORBIDDEN, message) from error
        return str(found["metadata"]["uid"])


def _entry(body: Json) -> tuple[str, str]:
    return body["metadata"]["name"], json.dumps(body.get("data"))
