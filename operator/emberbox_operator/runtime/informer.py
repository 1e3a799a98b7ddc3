"""Keeps the index in step with the API server, through kopf's watches, and reports each change."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, suppress
from functools import partial
from http import HTTPStatus
from typing import Any

import aiohttp
import kopf
from yarl import URL

from emberbox_api.kube import METADATA_ONLY, Json, Kube, KubeError
from emberbox_api.names import GROUP, ORPHAN_KIND, ORPHANS, VERSION, Kind
from emberbox_api.tasks import supervised
from emberbox_operator.runtime.index import Index
from emberbox_operator.runtime.keys import NAMESPACE, NODE, key_of_body

log = logging.getLogger(__name__)

_WATCHED: dict[str, tuple[str, str, str]] = {
    **{kind: (GROUP, VERSION, kind.plural) for kind in Kind},
    ORPHAN_KIND: (GROUP, VERSION, ORPHANS),
    NODE: ("", "v1", "nodes"),
    NAMESPACE: ("", "v1", "namespaces"),
}
_POLL_SECONDS, _POLLS_PER_LIST = 0.1, 50
# Short watches bound how long one that was dropped in silence goes unnoticed.
_WATCH_SECONDS = 10
_WATCH_TIMEOUT = aiohttp.ClientTimeout(total=_WATCH_SECONDS + 2)
_LIST_TIMEOUT = aiohttp.ClientTimeout(total=120)
_RESYNC_SECONDS = 600


class _NoDiffs(kopf.AnnotationsDiffBaseStorage):
    """kopf would copy each object, to find changes for a kind of handler that we do not have."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}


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
    settings.watching.server_timeout = _WATCH_SECONDS
    return settings


def _collection(kind: str) -> str:
    group, version, plural = _WATCHED[kind]
    return f"/apis/{group}/{version}/{plural}" if group else f"/api/{version}/{plural}"


def _login_through(kube: Kube, on_list: Callable[[str], None]) -> kopf.AiohttpSession:
    """Have `kube` send kopf's requests, all of them reads, so that both share one login, proxy and back-off.

    `on_list` is called with the path of each answer that is not a watch.
    """

    async def forward(request: aiohttp.ClientRequest, _: object) -> aiohttp.ClientResponse:
        is_watch = "watch" in request.url.query
        timeout = _WATCH_TIMEOUT if is_watch else _LIST_TIMEOUT
        try:
            response = await kube.send(request.method, request.url.raw_path_qs, {}, timeout=timeout)
        except KubeError as error:
            raise aiohttp.ClientConnectionError(str(error)) from error
        if response.status == HTTPStatus.UNAUTHORIZED:
            # `kube` logs in anew for the next try. Shown the 401, kopf would try again with no delay.
            response.release()
            raise aiohttp.ClientConnectionError("the API server has refused our credentials")
        if response.ok and not is_watch:
            on_list(request.url.path)
        return response

    session = aiohttp.ClientSession(middlewares=[forward])
    return kopf.AiohttpSession(server=str(URL(kube.host).origin()), aiohttp_session=session)


async def _uids_of(kube: Kube, kind: str) -> set[str]:
    while True:
        try:
            pages = kube.pages(_collection(kind), accept=METADATA_ONLY)
            return {each["metadata"]["uid"] async for page in pages for each in page["items"] or ()}
        except KubeError as error:
            log.warning("cannot list the %s objects: %s", kind, error)
            await asyncio.sleep(1)


async def _uids_now(kube: Kube) -> set[str]:
    return {uid for kind in _WATCHED for uid in await _uids_of(kube, kind)}


async def _find_deletions(
    kube: Kube, index: Index, kind: str, relisted: asyncio.Event, on_deleted: Callable[[Json], None]
) -> None:
    """Report what was deleted during a gap in a watch. kopf lists again, but reports no deletions."""
    while True:
        # Also from time to time, for an event that kopf handed over only after its new list.
        with suppress(TimeoutError):
            async with asyncio.timeout(_RESYNC_SECONDS):
                await relisted.wait()
        relisted.clear()
        # Taken before our list, which may be too old for an object that comes later.
        if known := set(index.of_kind(kind)):
            gone = known - await _uids_of(kube, kind)
            for uid, body in index.of_kind(kind).items():
                if uid in gone:
                    log.info("%s was deleted while it was not watched", key_of_body(body))
                    on_deleted(body)


async def wait_for_sync(kube: Kube, index: Index) -> None:
    """Wait until the index has all that the API server lists, so that no reconcile sees half a cluster."""
    awaited = await _uids_now(kube)
    while True:
        for _ in range(_POLLS_PER_LIST):
            if not (awaited := awaited - index.uids()):
                return
            await asyncio.sleep(_POLL_SECONDS)
        log.info("still waiting for the watches to bring %d objects", len(awaited))
        # Some of them may have been deleted before the watch saw them.
        awaited &= await _uids_now(kube)


async def run(
    kube: Kube, index: Index, on_change: Callable[[Json, bool], None], work: Coroutine[Any, Any, None]
) -> None:
    """Watch, and run `work`, until the process is told to stop.

    `on_change` is called with each object that has changed in the index, and whether it was deleted.
    """
    registry = kopf.OperatorRegistry()
    relisted = {_collection(kind): asyncio.Event() for kind in _WATCHED}

    def on_list(path: str) -> None:
        if path in relisted:
            relisted[path].set()

    @kopf.on.login(registry=registry)
    async def log_in(**_: Any) -> kopf.AiohttpSession:
        return _login_through(kube, on_list)

    def store(body: Json, is_deleted: bool) -> None:
        (index.remove if is_deleted else index.put)(body)
        on_change(body, is_deleted)

    async def on_event(event: kopf.RawEvent, **_: Any) -> None:
        body: Json = dict(event["object"])
        # It is half of an object, and nothing here reads it.
        body["metadata"].pop("managedFields", None)
        store(body, is_deleted=event["type"] == "DELETED")

    for resource in _WATCHED.values():
        kopf.on.event(*resource, registry=registry)(on_event)

    with ExitStack() as working:
        working.enter_context(supervised("the reconciling", work))
        for kind in _WATCHED:
            on_deleted = partial(store, is_deleted=True)
            finding = _find_deletions(kube, index, kind, relisted[_collection(kind)], on_deleted)
            working.enter_context(supervised(f"the search for deleted {kind} objects", finding))

        # Otherwise kopf waits five seconds for our tasks. It skips its clean-up if it fails to start.
        @kopf.on.cleanup(registry=registry)
        async def stop_working(**_: Any) -> None:
            working.close()

        await kopf.operator(registry=registry, settings=_settings(), standalone=True, clusterwide=True)
