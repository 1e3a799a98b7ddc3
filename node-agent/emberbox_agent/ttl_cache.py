"""A small in-memory cache whose entries expire."""

import time
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class TtlCache(Generic[K, V]):
    """When it is full, it evicts the oldest entry."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._entries: dict[K, tuple[float, V]] = {}

    def get(self, key: K) -> V | None:
        expiry, value = self._entries.get(key, (0, None))
        return value if time.monotonic() < expiry else None

    def put(self, key: K, value: V, seconds: float) -> None:
        now = time.monotonic()
        self._entries = {
            each: entry for each, entry in self._entries.items() if each != key and now < entry[0]
        }
        self._entries[key] = now + seconds, value
        if len(self._entries) > self._limit:
            del self._entries[next(iter(self._entries))]

    def drop(self, key: K) -> None:
        self._entries.pop(key, None)
