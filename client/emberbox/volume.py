"""A SandboxVolume, for async code. `emberbox.blocking` has the same for synchronous code."""

from collections.abc import Mapping
from dataclasses import replace
from http import HTTPStatus
from typing import Self

from emberbox.config import Config
from emberbox.errors import ApiError
from emberbox.resources import manifests
from emberbox.resources.client import ResourceClient
from emberbox_api.kube import Json
from emberbox_api.names import Kind
from emberbox_api.volume import SandboxVolumeStatus


class AsyncVolume:
    """A handle to a volume. `Sandbox.create(volumes={PATH: NAME})` mounts one."""

    def __init__(self, name: str, config: Config | None = None) -> None:
        self.name = name
        self.config = config or Config()

    def __repr__(self) -> str:
        return f"<Volume {self.name}>"

    @classmethod
    async def create(
        cls,
        name: str | None = None,
        *,
        size: str,
        source: str | None = None,
        labels: Mapping[str, str] | None = None,
        config: Config | None = None,
    ) -> Self:
        """Create an empty volume or a clone of `source`, and wait until it is Ready."""
        client = await ResourceClient.connect(config := config or Config())
        spec = manifests.without_empty(size=size, source=source and {"volume": source})
        created = await client.create(manifests.manifest(Kind.VOLUME, name, "volume", spec, labels))
        return cls._from_object(await client.wait_until_ready(created), config)

    @classmethod
    async def find(cls, selector: str | None = None, *, config: Config | None = None) -> list[Self]:
        """Return the namespace's volumes whose labels match, as `kubectl get -l` does."""
        client = await ResourceClient.connect(config := config or Config())
        return [cls._from_object(body, config) for body in await client.list(Kind.VOLUME, selector)]

    async def status(self) -> SandboxVolumeStatus:
        client = await ResourceClient.connect(self.config)
        return SandboxVolumeStatus.model_validate((await client.get(Kind.VOLUME, self.name))["status"])

    async def grow(self, size: str) -> None:
        """Its next holder sees the new size."""
        client = await ResourceClient.connect(self.config)
        await client.wait_until_ready(
            await client.patch(self.name, {"spec": {"size": size}}, kind=Kind.VOLUME)
        )

    async def delete(self) -> None:
        """Delete it and wait until it is gone. One that is in use is refused."""
        client = await ResourceClient.connect(self.config)
        try:
            if holders := (await self.status()).holders:
                raise ApiError(
                    HTTPStatus.CONFLICT, f"SandboxVolume {self.name} is held by Sandbox {holders[0].name}"
                )
            await client.wait_until_gone(Kind.VOLUME, self.name, await client.delete(Kind.VOLUME, self.name))
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise

    @classmethod
    def _from_object(cls, body: Json, config: Config) -> Self:
        return cls(body["metadata"]["name"], replace(config, namespace=body["metadata"]["namespace"]))
