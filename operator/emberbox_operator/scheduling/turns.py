"""Limits how many sandboxes leave one node at once. The others wait in order."""

from collections import defaultdict
from collections.abc import Callable
from itertools import islice

from emberbox_operator.runtime.keys import Key


class Turns:
    def __init__(self, limit: int, wake: Callable[[Key], None]) -> None:
        self._limit = limit
        self._wake = wake
        self._nodes: dict[Key, str] = {}
        self._moving: defaultdict[str, set[Key]] = defaultdict(set)
        self._waiting: defaultdict[str, dict[Key, None]] = defaultdict(dict)

    def ask(self, key: Key, node: str) -> bool:
        """Take a turn if one is free. If not, the key is woken when one is."""
        if is_free := key in self._moving[node] or len(self._moving[node]) < self._limit:
            self.take(key, node)
        else:
            self._nodes[key], self._waiting[node][key] = node, None
        return is_free

    def take(self, key: Key, node: str) -> None:
        """For a move that is under way, as a new operator finds it."""
        self._nodes[key] = node
        self._moving[node].add(key)
        self._waiting[node].pop(key, None)

    def release(self, key: Key) -> bool:
        """Return whether the key had a turn, or was waiting for one."""
        if node := self._nodes.pop(key, None):
            self._moving[node].discard(key)
            self._waiting[node].pop(key, None)
            for waiter in islice(self._waiting[node], max(self._limit - len(self._moving[node]), 0)):
                self._wake(waiter)
        return bool(node)
