"""Keeps the index in step with the API server, through kopf's watches, and reports each change."""

import asyncio
import logging
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from http import HTTPStatus
from typing import Any

import aiohttp
import kopf
from yarl import URL

from emberbox_api.kube import METADATA_ONLY, Json, Kube, KubeError
from emberbox_api.names import GROUP, ORPHAN_KIND, ORPHANS, VERSION, Kind
from emberbox_api.tasks import supervised
from emberbox_operator.runtime.index import Index, version_of
from emberbox_operator.runtime.keys import NAMESPACE, NODE, key_of_body

log = logging.getLogger(__name__)

_WATCHED: dict[str, tuple[str, str, str]] = {
    **{kind: (GROUP, VERSION, kind.plural) for kind in Kind},
    ORPHAN_KIND: (GROUP, VERSION, ORPHANS),
    NODE: ("", "v1", "nodes"),
    NAMESPACE: ("", "v1", "namespaces"),
}
_POLL_SECONDS, _POLLS_PER_LIST = 0.02, 250
_CHECKS_A_SECOND = 200_000
# Short watches bound how long one that was dropped in silence goes unnoticed.
_WATCH_SECONDS = 10
_WATCH_TIMEOUT = aiohttp.ClientTimeout(total=_WATCH_SECONDS + 2)
_LIST_TIMEOUT = aiohttp.ClientTimeout(total=120)
_RESYNC_SECONDS = 600
_SHARED_DEPTH = 8
"""A user can nest unknown fields deeper than Python recurses."""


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


def _with_shared_keys(value: Any, depth: int = _SHARED_DEPTH) -> Any:
    """Each parsed event has its own copy of every key, and those are a third of its size."""
    if depth and isinstance(value, dict):
        return {sys.intern(key): _with_shared_keys(each, depth - 1) for key, each in value.items()}
    if depth and isinstance(value, list):
        return [_with_shared_keys(each, depth - 1) for each in value]
    return value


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


class Informer:
    def __init__(self, kube: Kube) -> None:
        self.index = Index()
        self.on_change: Callable[[Json, bool], None] = lambda _body, _is_deleted: None
        """Called with each object that has changed in the index, and whether it was deleted."""
        self._kube = kube
        self._relisted = {_collection(kind): asyncio.Event() for kind in _WATCHED}

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """kopf sets its own handlers for signals before the block begins."""
        registry, is_ready = kopf.OperatorRegistry(), asyncio.Event()

        @kopf.on.login(registry=registry)
        async def log_in(**_: Any) -> kopf.AiohttpSession:
            return _login_through(self._kube, self._on_list)

        async def on_event(event: kopf.RawEvent, **_: Any) -> None:
            body: Json = dict(event["object"])
            # It is half of an object, and nothing here reads it.
            body["metadata"].pop("managedFields", None)
            self._store(_with_shared_keys(body), is_deleted=event["type"] == "DELETED")

        for resource in _WATCHED.values():
            kopf.on.event(*resource, registry=registry)(on_event)

        watches = kopf.operator(
            registry=registry, settings=_settings(), standalone=True, clusterwide=True, ready_flag=is_ready
        )
        with ExitStack() as working:
            working.enter_context(supervised("the watching", watches))
            for kind in _WATCHED:
                name = f"the search for deleted {kind} objects"
                working.enter_context(supervised(name, self._find_deletions(kind)))
            await is_ready.wait()
            yield

    async def catch_up(self) -> None:
        """Wait until the index is no older than the API server is now."""
        await asyncio.gather(*map(self._catch_up, _WATCHED))

    async def _catch_up(self, kind: str) -> None:
        before = {uid: self.index.version(uid) for uid in self.index.uids(kind)}
        awaited = await self._list(kind)
        if any(each < before.get(uid, 0) for uid, each in awaited.items()):
            raise KubeError(
                HTTPStatus.CONFLICT, "its cache is ahead of the API server, as after a restore of etcd"
            )

        def lags(uid: str, wanted: int) -> bool:
            was_deleted = uid in before and not self.index.get(uid)
            return self.index.version(uid) < wanted and not was_deleted

        while True:
            for _ in range(_POLLS_PER_LIST):
                if not (awaited := {uid: each for uid, each in awaited.items() if lags(uid, each)}):
                    return
                await asyncio.sleep(_POLL_SECONDS + len(awaited) / _CHECKS_A_SECOND)
            log.info("still waiting for the watch to bring %d %s objects", len(awaited), kind)
            # Some of them may have been deleted before the watch saw them.
            listed = await self._list(kind)
            awaited = {uid: min(each, listed[uid]) for uid, each in awaited.items() if uid in listed}

    async def _find_deletions(self, kind: str) -> None:
        """After a gap in a watch, kopf lists again, but reports no deletions."""
        relisted = self._relisted[_collection(kind)]
        while True:
            # Also from time to time, for an event that kopf handed over only after its new list.
            with suppress(TimeoutError):
                async with asyncio.timeout(_RESYNC_SECONDS):
                    await relisted.wait()
            relisted.clear()
            if self.index.uids(kind):
                await self._list(kind)

    async def _list(self, kind: str) -> dict[str, int]:
        """Return each object's version by its UID, and take those that are gone out of the index."""
        # Taken before the list, which may be too old for an object that comes later.
        known = self.index.uids(kind)
        while True:
            try:
                pages = self._kube.pages(_collection(kind), accept=METADATA_ONLY)
                listed = {
                    each["metadata"]["uid"]: version_of(each)
                    async for page in pages
                    for each in page["items"] or ()
                }
                break
            except KubeError as error:
                log.warning("cannot list the %s objects: %s", kind, error)
                await asyncio.sleep(1)
        for body in filter(None, map(self.index.get, known - listed.keys())):
            log.info("%s was deleted while it was not watched", key_of_body(body))
            self._store(body, is_deleted=True)
        return listed

    def _on_list(self, path: str) -> None:
        if path in self._relisted:
            self._relisted[path].set()

    def _store(self, body: Json, is_deleted: bool) -> None:
        (self.index.remove if is_deleted else self.index.put)(body)
        self.on_change(body, is_deleted)
