"""Keeps trying the bucket, collects it at intervals, and tells `emberbox doctor` how both go."""

import asyncio
import itertools
import logging
import time
from contextlib import suppress
from functools import partial

from emberbox_api.kube import APPLY_PATCH, Json, Kube, KubeError
from emberbox_api.names import BUCKET_CONFIG_MAP
from emberbox_node.bucket.client import BucketError
from emberbox_operator import metrics
from emberbox_operator.bucket.catalog import Catalog
from emberbox_operator.runtime.writer import AS_OPERATOR

log = logging.getLogger(__name__)

_CHECK_SECONDS = 30
_RETRY_SECONDS = 2
_SILENCE_SECONDS = 3
_NAMED_LIMIT = 3


def _config_map(namespace: str) -> str:
    return f"/api/v1/namespaces/{namespace}/configmaps/{BUCKET_CONFIG_MAP}"


async def withdraw_report(kube: Kube, namespace: str) -> None:
    """For an operator that has no bucket."""
    with suppress(KubeError):
        if await kube.find(_config_map(namespace)):
            await kube.request("DELETE", _config_map(namespace))


class Upkeep:
    def __init__(self, catalog: Catalog, kube: Kube, namespace: str, cluster_id: str) -> None:
        self._catalog, self._kube, self._namespace = catalog, kube, namespace
        self._identity = f"{cluster_id} {catalog.bucket.url}"
        self._reported: Json | None = None
        self._roots: list[str] = []
        self._refusal: str | None = None
        self._loading = asyncio.Lock()

    async def run(self) -> None:
        with suppress(KubeError):
            self._reported = (await self._kube.find(_config_map(self._namespace)) or {}).get("data")
        self._catalog.was_loaded_before = (self._reported or {}).get("loadedFor") == self._identity
        await asyncio.gather(self._keep_checking(), self._keep_collecting())

    async def _keep_checking(self) -> None:
        catalog, due = self._catalog, 0.0
        interval = min(_CHECK_SECONDS, catalog.upload_limit.total_seconds())
        while True:
            if catalog.problem or time.monotonic() >= due:
                due = time.monotonic() + interval
                try:
                    await self._check()
                    catalog.note_problem(None)
                except BucketError as error:
                    catalog.note_problem(error)
            metrics.BUCKET_DOWN.set(not catalog.is_usable)
            metrics.BUCKET_DAMAGE.set(len(catalog.damaged))
            await self._report()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _check(self) -> None:
        catalog, keyring = self._catalog, self._catalog.keyring
        async with self._loading:
            # New objects wait for the first answer, and a bucket that is down may take long to give none.
            timer = asyncio.get_running_loop().call_later(_SILENCE_SECONDS, self._note_silence)
            try:
                await catalog.in_thread(keyring.read_roots)
            finally:
                timer.cancel()
            is_unreadable = any(not catalog.head(uid) for uid in catalog.damaged)
            if self._roots != sorted(keyring.roots) or is_unreadable:
                await catalog.load()
                self._roots = sorted(keyring.roots)
        await catalog.in_thread(catalog.bucket.probe)
        await catalog.in_thread(catalog.images.write_damage)

    def _note_silence(self) -> None:
        if not (self._catalog.is_loaded or self._catalog.problem):
            self._catalog.note_problem(
                BucketError(f"The bucket {self._catalog.bucket.url} has yet to answer.")
            )

    async def _keep_collecting(self) -> None:
        interval = self._catalog.upload_limit.total_seconds()
        # Nothing goes before a second pass, so that one comes soon, in case operators are often replaced.
        for passes in itertools.count():
            await asyncio.sleep(interval / 12 if passes < 2 else interval)
            while not self._catalog.is_usable:
                await asyncio.sleep(_RETRY_SECONDS)
            try:
                self._refusal = await self._collect()
            except BucketError as error:
                self._refusal = str(error)
            metrics.BUCKET_COLLECTIONS.labels("refused" if self._refusal else "done").inc()
            if self._refusal:
                log.warning("the bucket was not all collected: %s", self._refusal)

    async def _collect(self) -> str | None:
        catalog, refusal = self._catalog, None
        async with self._loading:
            await catalog.load()
        for namespace in await catalog.in_thread(catalog.namespaces):
            latest = {
                each.path: uid
                for uid, each in catalog.latest.items()
                if each.namespace == namespace and each.head
            }
            outcome = await catalog.in_thread(partial(catalog.collector.collect, namespace, list(latest)))
            for path, uid in latest.items():
                if catalog.latest[uid].path == path:
                    catalog.note_damage(uid, outcome.damage.get(path))
            metrics.BUCKET_COLLECTED.inc(outcome.freed)
            refusal = refusal or outcome.refusal
        return refusal

    async def _report(self) -> None:
        catalog = self._catalog
        damage = sorted(filter(None, map(catalog.damage, catalog.damaged)))
        if any(list(catalog.images.damaged.values())):
            damage += sorted(
                f"The image of {head.key} is damaged in the bucket. A node or its registry must give it."
                for each in catalog.latest.values()
                if (head := each.head) and catalog.has_damaged_image(head.namespace, head.stored)
            )
        fields = {
            "url": catalog.bucket.url,
            "loadedFor": self._identity if catalog.is_loaded or catalog.was_loaded_before else None,
            "rootKeys": " ".join(self._roots),
            "problem": catalog.problem and catalog.problem.message,
            "damage": damage and f"{len(damage)} in all. {' '.join(damage[:_NAMED_LIMIT])}",
            "notCollected": self._refusal,
        }
        if (data := {name: value for name, value in fields.items() if value}) == self._reported:
            return
        body = {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": BUCKET_CONFIG_MAP},
            "data": data,
        }
        try:
            path = f"{_config_map(self._namespace)}{AS_OPERATOR}&force=true"
            await self._kube.request("PATCH", path, body, APPLY_PATCH)
            self._reported = data
        except KubeError as error:
            log.warning("cannot report on the bucket: %s", error)
