"""Connections to API servers, shared within an event loop. This imports no models, so `list` starts fast."""

import asyncio
import os
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from emberbox.config import Config
from emberbox.errors import ApiError, EmberboxError
from emberbox_api.kube import Json, Kube, KubeError, resource_path
from emberbox_api.names import GROUP, VERSION, Kind


@dataclass
class _Pool:
    connections: dict[tuple[str | None, str | None], Kube] = field(default_factory=dict)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def __post_init__(self) -> None:
        self.closer = self._close_at_shutdown()

    async def _close_at_shutdown(self) -> AsyncGenerator[None]:
        """A loop closes its generators when it shuts down, so users have nothing to close."""
        loop = asyncio.get_running_loop()
        try:
            yield
        finally:
            del _pools[loop]
            for kube in self.connections.values():
                await kube.close()


_pools: dict[asyncio.AbstractEventLoop, _Pool] = {}


async def connect(config: Config) -> tuple[Kube, str]:
    """Return the connection, and the namespace to use."""
    loop = asyncio.get_running_loop()
    if loop not in _pools:
        _pools[loop] = _Pool()
        await anext(_pools[loop].closer)
    pool, key = _pools[loop], (config.kubeconfig or os.environ.get("KUBECONFIG"), config.context)
    async with pool.lock:
        if key not in pool.connections:
            with sdk_errors():
                pool.connections[key] = await Kube.open(config.kubeconfig, config.context)
    return pool.connections[key], config.namespace or pool.connections[key].namespace


async def get_object(kube: Kube, kind: Kind, namespace: str, name: str) -> Json:
    with sdk_errors():
        return await kube.request("GET", resource_path(kind, namespace, name))


async def list_objects(kube: Kube, kind: Kind, namespace: str | None, selector: str | None) -> list[Json]:
    with sdk_errors():
        path = (
            f"/apis/{GROUP}/{VERSION}/{kind.plural}" if namespace is None else resource_path(kind, namespace)
        )
        return [
            item async for page in kube.pages(path, labelSelector=selector or "") for item in page["items"]
        ]


@contextmanager
def sdk_errors() -> Iterator[None]:
    """Turn the errors of the API client and of pydantic into the SDK's."""
    try:
        yield
    except KubeError as error:
        raise ApiError(error.status, str(error)) from None
    except ValueError as error:
        from pydantic import ValidationError

        from emberbox_api.schema import describe

        if not isinstance(error, ValidationError):
            raise
        raise EmberboxError(describe(error)) from None
