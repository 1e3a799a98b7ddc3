"""The Secrets that running sandboxes have bound. They are polled, since the operator may not watch."""

import asyncio
import base64
import logging
from contextlib import suppress
from weakref import WeakValueDictionary

from emberbox_api.kube import Kube, KubeError, segment
from emberbox_operator.runtime.cache import Cache
from emberbox_operator.runtime.keys import Key

log = logging.getLogger(__name__)

POLL_SECONDS = 15
_READS_AT_ONCE = 16

_Secret = tuple[str, str]
"""Its namespace and name."""


class BoundSecrets:
    def __init__(self, kube: Kube, cache: Cache) -> None:
        self._kube = kube
        self._cache = cache
        self._values: dict[_Secret, dict[str, bytes | None]] = {}
        """Only the keys that have been asked for."""
        self._reads: WeakValueDictionary[_Secret, asyncio.Lock] = WeakValueDictionary()

    async def get(self, subscriber: Key, name: str, key: str, is_fresh: bool) -> bytes | None:
        """Return a value, or None if it is missing. `subscriber` is reconciled again when that changes."""
        secret = subscriber.namespace, name
        self._cache.subscribe(subscriber, to=_key(secret, key))
        if key not in self._values.get(secret, {}):
            await self._read(secret, key)
        elif is_fresh:
            # The last value that was read stands, as it does when a poll fails.
            with suppress(KubeError):
                await self._read(secret, key)
        return self._values[secret][key]

    async def run(self) -> None:
        turns = asyncio.Semaphore(_READS_AT_ONCE)

        async def poll(secret: _Secret) -> None:
            async with turns:
                try:
                    await self._read(secret)
                except KubeError as error:
                    log.warning("cannot read Secret %s: %s", "/".join(secret), error)

        while True:
            await asyncio.sleep(POLL_SECONDS)
            self._forget_unused()
            await asyncio.gather(*map(poll, list(self._values)))

    def _forget_unused(self) -> None:
        for secret, values in list(self._values.items()):
            for key in [each for each in values if not self._cache.has_subscribers(_key(secret, each))]:
                del values[key]
            if not values:
                del self._values[secret]

    async def _read(self, secret: _Secret, *also: str) -> dict[str, bytes | None]:
        namespace, name = map(segment, secret)
        # One at a time, so that an older answer never replaces a newer one.
        async with self._reads.setdefault(secret, asyncio.Lock()):
            body = await self._kube.find(f"/api/v1/namespaces/{namespace}/secrets/{name}")
        data, values = (body or {}).get("data", {}), self._values.setdefault(secret, {})
        for key in (*values, *also):
            value = base64.b64decode(data[key] or "") if key in data else None
            if values.get(key, value) != value:
                self._cache.notify(_key(secret, key))
            values[key] = value
        return values


def _key(secret: _Secret, key: str) -> Key:
    return Key("Secret", secret[0], f"{secret[1]}/{key}")
