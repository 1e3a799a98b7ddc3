"""A cache of objects, filled by a watch, so that anonymous requests cost the API server nothing."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing, suppress

from emberbox_api.kube import Json, Kube, KubeError

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1
_LAG_SECONDS = 2


class Informer:
    def __init__(
        self, kube: Kube, collection: str, entry_of: Callable[[Json], tuple[str, str]], **query: str
    ) -> None:
        """`entry_of` returns an object's key, and the text to cache for it."""
        self.has_synced = asyncio.Event()
        self._kube, self._collection, self._entry_of, self._query = kube, collection, entry_of, query
        self._entries: dict[str, str] = {}
        self._changed = asyncio.Event()

    async def get(self, key: str, is_expected: bool = False) -> str | None:
        """Return the entry. If it `is_expected`, wait a moment for it, since the watch can lag."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAG_SECONDS):
                while is_expected and key not in self._entries:
                    await self._changed.wait()
        return self._entries.get(key)

    async def run(self) -> None:
        while True:
            try:
                await self._follow()
            except KubeError as error:
                log.warning("cannot watch %s: %s", self._collection, error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _follow(self) -> None:
        entries: dict[str, str] = {}
        async for page in self._kube.pages(self._collection, **self._query):
            entries |= dict(map(self._entry_of, page["items"]))
            version = page["metadata"]["resourceVersion"]
        self._entries = entries
        self.has_synced.set()
        self._notify()
        async with aclosing(self._kube.changes(self._collection, version, **self._query)) as changes:
            async for type, body in changes:
                key, entry = self._entry_of(body)
                self._entries[key] = entry
                if type == "DELETED":
                    del self._entries[key]
                self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
