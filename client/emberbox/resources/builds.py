"""Building a template: uploading its contexts, following its log, and putting it in an older one's place."""

import asyncio
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from http import HTTPStatus

from aiohttp import ClientWebSocketResponse, WSMsgType

from emberbox._api import sdk_errors
from emberbox.errors import ApiError, EmberboxError
from emberbox.resources import manifests
from emberbox.resources.client import ResourceClient
from emberbox_api.checkpoint import Checkpoint, CheckpointPhase, Template
from emberbox_api.kube import Json, resource_path, segment
from emberbox_api.names import CONNECT_GROUP, DEFAULT_TEMPLATE_LABEL, GROUP, TWIN_ANNOTATION, VERSION, Kind
from emberbox_api.steps import LogEntry, LogPage
from emberbox_api.streams import MESSAGE_LIMIT

OnLog = Callable[[LogEntry], None]

_TWIN_LIFETIME = "1h"


async def upload(client: ResourceClient, name: str, pieces: Iterator[bytes]) -> None:
    """Send a context, unless its node has it."""
    path = f"/apis/{CONNECT_GROUP}/{VERSION}/namespaces/{segment(client.namespace)}/contexts/{name}"
    with sdk_errors():
        socket = await client.kube.websocket(path, MESSAGE_LIMIT)
    async with socket:
        if (await _answer(socket))["present"]:
            return
        # Read all the while, since the gateway can refuse it at any point.
        outcome = asyncio.create_task(_answer(socket))
        try:
            with suppress(ConnectionError):
                while not outcome.done() and (piece := await asyncio.to_thread(next, pieces, None)):
                    await socket.send_bytes(piece)
                await socket.send_str("{}")
            await outcome
        finally:
            outcome.cancel()


async def replaceable(client: ResourceClient, name: str) -> Checkpoint | None:
    """Return the template that has this name now. Any other Checkpoint could not be made again."""
    try:
        present = Checkpoint.model_validate(await client.get(Kind.CHECKPOINT, name))
    except ApiError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return None
        raise
    if not present.spec.source.template:
        raise EmberboxError(
            f"Checkpoint {name} exists, and is no template: delete it, or choose another name"
        )
    return present


def is_built_from(present: Checkpoint, template: Json) -> bool:
    """Only the node can tell for a step that skips the cache, or whose secrets may have changed."""
    with sdk_errors():
        wanted = Template.model_validate(template)
    is_ready = present.status.phase is CheckpointPhase.READY and not present.metadata.deletion_timestamp
    has_secrets = any(step.secrets for step in wanted.all_steps)
    return is_ready and present.spec.source.template == wanted and not (wanted.skips_cache or has_secrets)


async def build(
    client: ResourceClient, name: str, template: Json, present: Checkpoint | None, on_log: OnLog
) -> Json:
    """Build under another name if this one is taken, so that a failure leaves the old template as it is."""
    if not present:
        return await _build(
            client,
            manifests.manifest(Kind.CHECKPOINT, name, name, {"source": {"template": template}}),
            on_log,
        )
    spec = {"source": {"template": template}, "deleteAfter": _TWIN_LIFETIME}
    twin = (await _build(client, manifests.manifest(Kind.CHECKPOINT, None, name, spec), on_log))["metadata"]
    # The rest of the old one's spec, such as `prefetch`, is its owner's choice.
    spec = present.spec.to_json() | {"source": {"template": template}}
    labels = {key: each for key, each in present.metadata.labels.items() if key != DEFAULT_TEMPLATE_LABEL}
    annotations = {key: each for key, each in present.metadata.annotations.items() if not _describes_old(key)}
    successor = manifests.manifest(Kind.CHECKPOINT, name, name, spec, labels)
    successor["metadata"]["annotations"] = annotations | {TWIN_ANNOTATION: twin["name"]}
    replacing = asyncio.create_task(_replace(client, present, successor))
    try:
        created = await asyncio.shield(replacing)
    except asyncio.CancelledError:
        # Between the two, the name has no template.
        await replacing
        raise
    except EmberboxError as error:
        error.args = (f"{error}. For an hour, the new build is the Checkpoint {twin['name']}",)
        raise
    ready = await client.wait_until_ready(created)
    await _discard(client, twin)
    return ready


async def read_log(client: ResourceClient, name: str, offset: int, wait: bool) -> list[LogEntry]:
    path = resource_path(Kind.CHECKPOINT, client.namespace, name, CONNECT_GROUP)
    with sdk_errors():
        answer = await client.kube.request("GET", f"{path}/log?offset={offset}" + "&wait=true" * wait)
        return LogPage.model_validate(answer).entries


async def _build(client: ResourceClient, manifest: Json, on_log: OnLog) -> Json:
    """One that fails or is interrupted is deleted, which ends its VM."""
    metadata, offset = (created := await client.create(manifest))["metadata"], 0
    waiting = asyncio.create_task(client.wait_until_ready(created))
    try:
        while True:
            is_over, entries = waiting.done(), []
            try:
                entries = await read_log(client, metadata["name"], offset, wait=not is_over)
            except ApiError:
                # The build goes on while its node agent or the gateway is away.
                await asyncio.wait([waiting], timeout=1)
            for each in entries:
                on_log(each)
            offset += len(entries)
            if is_over and not entries:
                return waiting.result()
    except BaseException:
        waiting.cancel()
        await _discard(client, metadata)
        raise


async def _replace(client: ResourceClient, present: Checkpoint, successor: Json) -> Json:
    await _discard(client, present.metadata.to_json())
    await client.wait_until_gone(Kind.CHECKPOINT, present.metadata.name, present.metadata.uid)
    return await client.create(successor)


def _describes_old(annotation: str) -> bool:
    return annotation.startswith((f"{GROUP}/", "kubectl.kubernetes.io/"))


async def _discard(client: ResourceClient, metadata: Json) -> None:
    try:
        await client.delete(Kind.CHECKPOINT, metadata["name"], metadata["uid"])
    except ApiError as error:
        if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
            raise


async def _answer(socket: ClientWebSocketResponse) -> Json:
    if (message := await socket.receive()).type is not WSMsgType.TEXT:
        raise EmberboxError("the connection was lost during the upload of a context")
    answer: Json = json.loads(message.data)
    if "error" in answer:
        raise EmberboxError(answer["error"])
    return answer
