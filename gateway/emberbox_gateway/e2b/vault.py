"""The values that E2B's API is given. All of a namespace's are in one Secret, the only one that the gateway
can read or bind.

Each value has a key there, and beside it a key that ends in `.json` and describes it.
"""

import base64
import hmac
import json
import secrets
from collections.abc import Callable, Collection
from datetime import UTC, datetime, timedelta
from http import HTTPStatus
from typing import TypeVar

from emberbox_api.kube import APPLY_PATCH, Json, Kube, KubeError, segment
from emberbox_api.names import E2B_SECRET, GATEWAY
from emberbox_gateway.errors import HttpError

T = TypeVar("T")

NAMED, LITERAL = "named-", "literal-"
_ABOUT = ".json"
_SALT = "salt"
_SIZE_LIMIT = 1_000_000
_ATTEMPTS = 20
_LITERAL_GRACE = timedelta(minutes=10)
"""The time that a request has to create the sandbox that will use one."""


class Contents:
    def __init__(self, data: dict[str, str]) -> None:
        self.data = data

    def about(self, key: str) -> Json | None:
        found: Json | None = json.loads(self.data.get(key + _ABOUT, "null"))
        return found

    def keys(self, prefix: str) -> list[str]:
        return [
            key.removesuffix(_ABOUT) for key in self.data if key.startswith(prefix) and key.endswith(_ABOUT)
        ]

    def put(self, key: str, value: str, about: Json) -> None:
        self.data |= {key: value, key + _ABOUT: json.dumps(about)}

    def remove(self, key: str) -> None:
        for each in (key, key + _ABOUT):
            self.data.pop(each, None)

    def put_literal(self, value: str) -> str:
        """Keep a value that came in a rule. Return its key, which is the same each time and tells nothing."""
        salt = self.data.setdefault(_SALT, secrets.token_hex(16))
        key = LITERAL + hmac.digest(salt.encode(), value.encode(), "sha256").hex()[:32]
        # Most requests repeat a value, and then need no write.
        if self._age(key) > _LITERAL_GRACE / 2:
            self.put(key, value, {"usedAt": datetime.now(UTC).isoformat()})
        return key

    def old_literals(self) -> list[str]:
        return [key for key in self.keys(LITERAL) if self._age(key) > _LITERAL_GRACE]

    def remove_literals(self, keeping: Collection[str]) -> None:
        for key in set(self.old_literals()).difference(keeping):
            self.remove(key)

    def _age(self, key: str) -> timedelta:
        about = self.about(key)
        return datetime.now(UTC) - datetime.fromisoformat(about["usedAt"]) if about else timedelta.max


class Vault:
    def __init__(self, kube: Kube, namespace: str) -> None:
        self._kube = kube
        self._path = f"/api/v1/namespaces/{segment(namespace)}/secrets/{E2B_SECRET}"

    async def read(self) -> Contents:
        return _contents(await self._kube.find(self._path) or {})

    async def change(self, edit: Callable[[Contents], T]) -> T:
        """`edit` runs again if another request got there first."""
        for _ in range(_ATTEMPTS):
            body = await self._kube.find(self._path) or await self._create()
            result = edit(contents := _contents(body))
            if contents.data == _contents(body).data:
                return result
            if sum(len(key) + len(text) for key, text in contents.data.items()) > _SIZE_LIMIT:
                message = f"The namespace's secrets would take more than {_SIZE_LIMIT} bytes. Destroy some."
                raise HttpError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
            data = {key: base64.b64encode(text.encode()).decode() for key, text in contents.data.items()}
            try:
                await self._kube.request("PUT", self._path, body | {"data": data})
                return result
            except KubeError as error:
                if error.status != HTTPStatus.CONFLICT:
                    raise
        raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, "Too many requests are changing secrets at once.")

    async def _create(self) -> Json:
        """By an apply, since RBAC cannot limit a POST to one name."""
        body = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": E2B_SECRET}}
        created: Json = await self._kube.request(
            "PATCH", f"{self._path}?fieldManager={GATEWAY}", body, APPLY_PATCH
        )
        return created


def _contents(body: Json) -> Contents:
    data = body.get("data", {})
    return Contents(
        {key: base64.b64decode(text or "").decode(errors="replace") for key, text in data.items()}
    )
