"""Asking node agents, through the gateway."""

from emberbox.cli.printing import Json
from emberbox.config import Config
from emberbox_api.names import CONNECT_GROUP, NODE_LABEL, VERSION

ROOT = f"/apis/{CONNECT_GROUP}/{VERSION}"
_AT_ONCE = 16


async def call_nodes(
    config: Config, nodes: list[str] | None, method: str, subresource: str, body: Json | None = None
) -> tuple[dict[str, Json], list[str]]:
    """Return the answers by node, and the errors. With no nodes given, it asks all."""
    from emberbox import _api
    from emberbox_api.kube import segment

    kube, _ = await _api.connect(config)
    if not nodes:
        with _api.sdk_errors():
            labelled = await kube.request("GET", f"/api/v1/nodes?labelSelector={NODE_LABEL}=true")
        if not (nodes := [node["metadata"]["name"] for node in labelled["items"]]):
            return {}, [f"no node is labelled {NODE_LABEL}=true"]
    return await call(config, {node: f"nodes/{segment(node)}/{subresource}" for node in nodes}, method, body)


async def call(
    config: Config, paths: dict[str, str], method: str = "GET", body: Json | None = None
) -> tuple[dict[str, Json], list[str]]:
    """Return the answers by the keys of `paths`, and the errors. One failure does not stop the others."""
    import asyncio

    from emberbox import _api
    from emberbox_api.kube import KubeError

    (kube, _), turns = await _api.connect(config), asyncio.Semaphore(_AT_ONCE)

    async def ask(path: str) -> Json | KubeError:
        async with turns:
            try:
                return await kube.request(method, f"{ROOT}/{path}", body)
            except KubeError as error:
                return error

    outcomes = dict(zip(paths, await asyncio.gather(*map(ask, paths.values())), strict=True))
    errors = [f"{key}: {each}" for key, each in outcomes.items() if isinstance(each, KubeError)]
    return {key: each for key, each in outcomes.items() if not isinstance(each, KubeError)}, errors
