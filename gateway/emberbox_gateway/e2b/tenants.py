"""API keys, and the client that each gives for its namespace."""

import asyncio
import json
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from aiohttp import web
from pydantic import ValidationError

from emberbox.config import Config
from emberbox.errors import ApiError
from emberbox.resources.client import ResourceClient
from emberbox_api import api_keys
from emberbox_api.deadline.requests import DeadlineRequest
from emberbox_api.kube import Json, Kube, KubeError, segment
from emberbox_api.names import API_KEY_LABEL, E2B_ROLE, GATEWAY, Kind
from emberbox_api.sandbox import Sandbox
from emberbox_api.status import Reason
from emberbox_gateway import deadline
from emberbox_gateway.e2b.vault import Vault
from emberbox_gateway.errors import HttpError
from emberbox_gateway.informer import Informer
from emberbox_gateway.sandbox_cache import SandboxCache
from emberbox_node.wire import sandbox_id

_WAITING_LIMIT = 128
"""The most requests that may wait for the watch to bring their key. Anyone can send such a request."""


class Tenant(ResourceClient):
    """The SDK's client for one namespace, with the gateway's own login."""

    field_manager = GATEWAY
    # E2B's SDKs would time out on these, and never learn the cause.
    fatal_reasons = (
        *ResourceClient.fatal_reasons,
        Reason.UNSCHEDULABLE,
        Reason.QUOTA_EXCEEDED,
        Reason.VOLUME_IN_USE,
    )

    def __init__(self, kube: Kube, key: api_keys.ApiKey, config: Config) -> None:
        super().__init__(kube, key.namespace, config)
        self.namespace_uid = key.namespace_uid

    @property
    def vault(self) -> Vault:
        return Vault(self.kube, self.namespace)

    async def move_deadline(self, name: str, **request: float) -> Json:
        await deadline.move(self.kube, self.namespace, name, DeadlineRequest.model_validate(request))
        return await self.get(Kind.SANDBOX, name)

    async def change(self, sandbox: Sandbox, **spec: Any) -> Json:
        """Patch the spec, and wait until the change has taken effect."""
        return await self.wait_until_ready(
            await self.patch_spec(sandbox.metadata.name, sandbox.metadata.uid, **spec)
        )

    async def find(self, kind: Kind, name: str) -> Json | None:
        try:
            found = await self.get(kind, name)
        except ApiError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.BAD_REQUEST):
                raise
            return None
        return None if "deletionTimestamp" in found["metadata"] else found

    async def discard(self, body: Json) -> None:
        with suppress(ApiError):
            await self.delete(Kind(body["kind"]), body["metadata"]["name"], body["metadata"]["uid"])

    async def present(self, kind: Kind, selector: str | None = None) -> list[Json]:
        return [
            each for each in await self.list(kind, selector) if "deletionTimestamp" not in each["metadata"]
        ]

    async def sandbox(self, sandboxes: SandboxCache, id: str) -> Json:
        """Find a Sandbox by id. One in another namespace is treated like one that does not exist."""
        if (known := await sandboxes.find(id)) and known.metadata.namespace == self.namespace:
            candidates = [await self.find(Kind.SANDBOX, known.metadata.name)]
        else:
            candidates = [*await self.present(Kind.SANDBOX)]
        for each in candidates:
            if each and sandbox_id(each["metadata"]["uid"]) == id:
                return each
        raise HttpError(HTTPStatus.NOT_FOUND, "There is no sandbox with this id.")


class Keys(Informer):
    def __init__(self, kube: Kube, own_namespace: str, timeout: float) -> None:
        collection = f"/api/v1/namespaces/{own_namespace}/configmaps"
        super().__init__(kube, collection, _entry, labelSelector=API_KEY_LABEL)
        self._config = Config(wait=timeout)
        self._waiting = asyncio.Semaphore(_WAITING_LIMIT)

    async def key_of(self, request: web.Request) -> api_keys.ApiKey | None:
        """Return the request's API key, if it has a valid one."""
        if not (given := given_key(request)):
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
            return Tenant(self._kube, key, self._config)
        message = "X-API-Key has no valid key. `kubectl sandbox api-key create` makes one."
        raise HttpError(HTTPStatus.UNAUTHORIZED, message)

    async def _uid_of(self, namespace: str) -> str:
        """Return the namespace's UID. The gateway can read only a namespace that has opted in."""
        try:
            found = await self._kube.request("GET", f"/api/v1/namespaces/{segment(namespace)}")
        except KubeError as error:
            if error.status not in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
                raise
            message = f"The key's namespace is gone, or has no RoleBinding {E2B_ROLE}."
            raise HttpError(HTTPStatus.FORBIDDEN, message) from error
        return str(found["metadata"]["uid"])


def given_key(request: web.Request) -> str:
    """A volume's token is the key itself, since it reaches into the sandbox that holds the volume."""
    token = request.headers.get("Authorization", "") if request.path.startswith("/volumecontent/") else ""
    return request.headers.get("X-API-Key") or token.removeprefix("Bearer ")


def _entry(body: Json) -> tuple[str, str]:
    return body["metadata"]["name"], json.dumps(body.get("data"))
