"""E2B's default templates, built ahead for the namespace `default`. Its SDKs would not wait that long."""

import asyncio
from pathlib import Path

from emberbox import Config, EmberboxError, NotReadyError, e2b_templates
from emberbox.resources.client import ResourceClient
from emberbox_api.checkpoint import CheckpointPhase
from emberbox_api.kube import Json
from emberbox_api.names import DEFAULT_TEMPLATE_LABEL, Kind
from emberbox_api.status import Reason
from emberbox_local.shell import LocalError, say, step

_BUILD_SECONDS = 3600


def build(kubeconfig: Path, image: str) -> None:
    def show(message: str) -> None:
        if progress := message.partition(". ")[2]:
            say(f"  {progress}")

    config = Config(kubeconfig=str(kubeconfig), namespace="default", wait=_BUILD_SECONDS, on_progress=show)
    try:
        asyncio.run(_build(config, image))
    except EmberboxError as error:
        raise LocalError(f"the cluster is up, but lacks E2B's default templates: {error}") from error


async def _build(config: Config, image: str) -> None:
    client = await ResourceClient.connect(config)
    present = {each["metadata"]["name"]: each for each in await client.list(Kind.CHECKPOINT)}
    for name in (e2b_templates.BASE, e2b_templates.INTERPRETER):
        body = present.get(name)
        if body and (
            "digests" in body["status"] or DEFAULT_TEMPLATE_LABEL not in body["metadata"].get("labels", {})
        ):
            continue
        try:
            with step(f"Building the template {name}"):
                await _replace_or_wait(client, name, body, image)
        except NotReadyError as error:
            if error.reason != Reason.PREDECESSOR_FOUND:
                raise
            # The cluster has lost etcd. As with any object, its owner chooses whether to recover it.
            say(str(error))


async def _replace_or_wait(client: ResourceClient, name: str, body: Json | None, image: str) -> None:
    if body and body["status"].get("phase") == CheckpointPhase.FAILED:
        await client.wait_until_gone(Kind.CHECKPOINT, name, await client.delete(Kind.CHECKPOINT, name))
        body = None
    await client.wait_until_ready(
        body or await client.create(e2b_templates.manifest(name, e2b_templates.default(name, image)))
    )
