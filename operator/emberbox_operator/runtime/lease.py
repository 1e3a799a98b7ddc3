"""One operator works at a time: the one that holds a Lease. The others stand by.

No two clocks are compared. A standby takes over when it has itself seen the Lease unchanged for its whole
duration, and a holder gives up when it has not renewed for two thirds of that.
"""

import asyncio
import logging
import secrets
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from http import HTTPStatus

from emberbox_api.kube import Json, Kube, KubeError
from emberbox_api.names import OPERATOR
from emberbox_api.tasks import supervised

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2


class LeaseLostError(Exception):
    pass


class Lease:
    def __init__(self, kube: Kube, namespace: str, seconds: int) -> None:
        self._kube, self._namespace = kube, namespace
        self._collection = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._seconds = seconds
        self._interval = seconds / 7
        self._identity = f"{socket.gethostname()}-{secrets.token_hex(4)}"

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Wait for the Lease. If it is lost within the block, the process exits."""
        try:
            acquired_at = await self._acquire()
            with supervised("the renewal of the Lease", self._keep(acquired_at)):
                yield
        finally:
            await self._release()

    async def _acquire(self) -> float:
        seen, seen_at, spec = None, 0.0, Json()
        while True:
            try:
                lease = await self._read()
                if (version := lease["metadata"].get("resourceVersion")) != seen:
                    seen, seen_at = version, time.monotonic()
                # The holder of a deleted Lease works on until it notices, so its last spec still counts.
                spec, now = lease.get("spec", spec), time.monotonic()
                is_free = spec.get("holderIdentity") in (None, "", self._identity)
                if is_free or now - seen_at > spec.get("leaseDurationSeconds", 0):
                    await self._write(lease, self._identity)
                    log.info("holding the Lease in %s as %s", self._namespace, self._identity)
                    return now
            except KubeError as error:
                if error.status != HTTPStatus.CONFLICT:
                    log.warning("cannot take the Lease: %s", error)
                    await asyncio.sleep(self._interval)
            await asyncio.sleep(min(_POLL_SECONDS, self._interval))

    async def _keep(self, renewed_at: float) -> None:
        while True:
            try:
                async with asyncio.timeout(renewed_at + self._seconds * 2 / 3 - time.monotonic()):
                    renewed_at = await self._renew()
            except TimeoutError:
                raise LeaseLostError("the Lease could not be renewed in time") from None

    async def _renew(self) -> float:
        while True:
            await asyncio.sleep(self._interval)
            began = time.monotonic()
            with suppress(KubeError):
                lease = await self._read()
                if (holder := lease.get("spec", {}).get("holderIdentity")) != self._identity:
                    raise LeaseLostError(f"the Lease is now held by {holder or 'nobody'}")
                await self._write(lease, self._identity)
                return began

    async def _release(self) -> None:
        with suppress(KubeError, TimeoutError):
            async with asyncio.timeout(self._interval):
                if (lease := await self._read()).get("spec", {}).get("holderIdentity") == self._identity:
                    await self._write(lease, "")

    async def _read(self) -> Json:
        return await self._kube.find(f"{self._collection}/{OPERATOR}") or {"metadata": {"name": OPERATOR}}

    async def _write(self, lease: Json, holder: str) -> None:
        """Write the version that was read, so that of two operators that try at once only one succeeds."""
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": holder, "leaseDurationSeconds": self._seconds, "renewTime": now}
        exists = "resourceVersion" in lease["metadata"]
        method, path = ("PUT", f"{self._collection}/{OPERATOR}") if exists else ("POST", self._collection)
        await self._kube.request(method, path, lease | {"spec": spec})
