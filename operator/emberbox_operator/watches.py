"""kopf logs in and watches. Its handler only files each object, and puts keys on the queue."""

import asyncio
import logging
import ssl
from dataclasses import replace
from typing import Any

import aiohttp
import kopf

from emberbox_api.kube import METADATA_ONLY, Json, Kube, KubeError
from emberbox_api.names import GROUP, VERSION, Kind
from emberbox_operator.controller import Controller
from emberbox_operator.index import Index, key_of_body
from emberbox_operator.limits import Limits
from emberbox_operator.view import namespace_key, node_key

log = logging.getLogger(__name__)

_WATCHED = [*((GROUP, VERSION, kind.plural) for kind in Kind), ("", "v1", "nodes"), ("", "v1", "namespaces")]
_LOOK_SECONDS, _LOOKS = 0.1, 50


class _NoDiffs(kopf.AnnotationsDiffBaseStorage):
    """kopf would copy each object, to find changes for a kind of handler that we do not have."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}


class _Login(kopf.ConnectionInfo):
    def as_ssl_context(self) -> ssl.SSLContext:
        """No stricter than our own client, which is as strict as kubectl."""
        context = super().as_ssl_context()
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        return context


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True
    settings.persistence.diffbase_storage = _NoDiffs()
    # Our handlers hold no work that is worth finishing.
    settings.queueing.exit_timeout = 0
    # kopf keeps a task for each object this long after its last event.
    settings.queueing.idle_timeout = 1
    settings.watching.chunk_size = 500
    # Short watches bound how long one that was dropped in silence goes unnoticed.
    settings.watching.server_timeout = 10
    settings.watching.client_timeout = 12
    return settings


async def _uids_now(kube: Kube) -> set[str]:
    while True:
        try:
            uids: set[str] = set()
            for group, version, plural in _WATCHED:
                prefix = f"/apis/{group}" if group else "/api"
                async for page in kube.pages(f"{prefix}/{version}/{plural}", accept=METADATA_ONLY):
                    uids |= {each["metadata"]["uid"] for each in page["items"] or ()}
            return uids
        except KubeError as error:
            log.warning("cannot list what there is: %s", error)
            await asyncio.sleep(1)


async def _until_filled(kube: Kube, index: Index) -> None:
    """So that no reconcile sees half a cluster. What does not come may have been deleted meanwhile."""
    awaited = await _uids_now(kube)
    while True:
        for _ in range(_LOOKS):
            if not (awaited := awaited - index.uids()):
                return
            await asyncio.sleep(_LOOK_SECONDS)
        log.info("still waiting for the watches to bring %d objects", len(awaited))
        awaited &= await _uids_now(kube)


async def run(kube: Kube, agents: aiohttp.ClientSession, limits: Limits) -> None:
    registry = kopf.OperatorRegistry()
    controller = Controller(kube, agents, limits)
    view, fleet = controller.view, controller.fleet

    @kopf.on.login(registry=registry)
    def log_in(**arguments: Any) -> kopf.ConnectionInfo | None:
        found = kopf.login_with_kubeconfig(**arguments) or kopf.login_with_service_account(**arguments)
        # In a pod kopf would use a name that only the cluster's DNS knows, and the node's network lacks that.
        return found and replace(_Login(**vars(found)), server=kube.host)

    async def on_event(event: kopf.RawEvent, **_: Any) -> None:
        body: Json = dict(event["object"])
        # It is half of an object, and nothing here reads it.
        body["metadata"].pop("managedFields", None)
        key, is_gone = key_of_body(body), event["type"] == "DELETED"
        (view.index.remove if is_gone else view.index.put)(body)
        if key == node_key(key.name):
            fleet.node_changed(key.name)
        elif key == namespace_key(key.name):
            view.changed(key)
        else:
            if is_gone:
                controller.forget(body)
            view.touched(body)

    for resource in _WATCHED:
        kopf.on.event(*resource, registry=registry)(on_event)

    async def work() -> None:
        await _until_filled(kube, view.index)
        await controller.run()

    async def stop_working(**_: Any) -> None:
        working.cancel()
        fleet.close()

    # Otherwise kopf waits five seconds for our tasks. It skips its clean-up if it fails to start.
    kopf.on.cleanup(registry=registry)(stop_working)

    async with asyncio.TaskGroup() as tasks:
        working = tasks.create_task(work())
        await kopf.operator(registry=registry, settings=_settings(), standalone=True, clusterwide=True)
        await stop_working()
