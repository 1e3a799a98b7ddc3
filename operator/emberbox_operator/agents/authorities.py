"""The authorities that guests trust for the broker: one for each namespace, all derived from one secret.

A paused process keeps the certificate that it has loaded, so an authority must outlast every checkpoint."""

import asyncio
import base64
import secrets
from collections.abc import Callable
from functools import lru_cache
from http import HTTPStatus
from typing import NamedTuple

from emberbox_api import roles
from emberbox_api.kube import Kube, KubeError, segment
from emberbox_api.status import Reason
from emberbox_node import certificates
from emberbox_node.bucket.sealing import KEY_BYTES, derive
from emberbox_operator.runtime.errors import RetryError


class Authority(NamedTuple):
    issuer: certificates.Credential
    certificate: str
    stamp_key: bytes
    """So that a stamp tells nothing about the values that it stands for."""


class Authorities:
    def __init__(self, kube: Kube, own_namespace: str, root_key: Callable[[], bytes | None]) -> None:
        """With the bucket's `root_key`, a cluster that is rebuilt from that bucket gets the same secret."""
        self._kube = kube
        self._path = f"/api/v1/namespaces/{segment(own_namespace)}/secrets"
        self._root_key = root_key
        self._secret: bytes | None = None
        self._loading = asyncio.Lock()

    async def of(self, namespace: str) -> Authority:
        try:
            async with self._loading:
                self._secret = self._secret or await self._load()
        except KubeError as error:
            raise RetryError(Reason.CREDENTIAL_UNUSABLE, f"Cannot get the broker's key: {error}") from error
        return _derived(self._secret, namespace)

    async def _load(self) -> bytes:
        if not (found := await self._kube.find(f"{self._path}/{roles.BROKER_SECRET}")):
            secret = derive(self._root_key() or secrets.token_bytes(KEY_BYTES), "broker")
            metadata = {"name": roles.BROKER_SECRET, "labels": {"app.kubernetes.io/name": "emberbox"}}
            body = {"metadata": metadata, "data": {"key": base64.b64encode(secret).decode()}}
            found = await self._kube.request("POST", self._path, body)
        if len(secret := base64.b64decode(found.get("data", {}).get("key") or "")) < KEY_BYTES:
            message = f"Secret {roles.BROKER_SECRET} is damaged: restore it, or delete it to get a new one"
            raise KubeError(HTTPStatus.UNPROCESSABLE_ENTITY, message)
        return secret


@lru_cache(4096)
def _derived(secret: bytes, namespace: str) -> Authority:
    key = derive(secret, f"authority of {namespace}")
    # OpenSSL finds an issuer by name, so no two authorities may share one.
    issuer = certificates.derived_authority(f"Emberbox broker {derive(key, 'name').hex()[:16]}", key)
    return Authority(issuer, issuer.text.decode(), derive(key, "stamps"))
