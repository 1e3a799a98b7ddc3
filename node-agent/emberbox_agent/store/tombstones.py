"""Removals, remembered so that a late request cannot bring an object back.

Each is an empty file. `UID` is a deletion, and `UID@EPOCH` the end of a sandbox's stay on this node.
"""

import math
import os
import time
from pathlib import Path

from emberbox_agent.store import durable

_KEEP_SECONDS = 24 * 3600
_PRUNE_EVERY_SECONDS = 3600


class Tombstones:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._last_epochs: dict[str, float] = {}
        self._next_pruning = 0.0
        for path in directory.iterdir():
            uid, _, epoch = path.name.partition("@")
            self._remember(uid, int(epoch) if epoch.isdecimal() else None)

    def refuses(self, uid: str, epoch: int) -> bool:
        return epoch <= self._last_epochs.get(uid, -1)

    def has_moved_away(self, uid: str) -> bool:
        return self._last_epochs.get(uid, math.inf) < math.inf

    def uids(self) -> list[str]:
        return list(self._last_epochs)

    def add(self, uid: str, epoch: int | None = None) -> None:
        """If this fails, the removal is still remembered for as long as this agent runs."""
        self._remember(uid, epoch)
        name = uid if epoch is None else f"{uid}@{epoch}"
        with durable.opened(self._directory / name, os.O_WRONLY | os.O_CREAT):
            durable.sync(self._directory)

    def prune(self, still_here: set[str]) -> None:
        if time.time() < self._next_pruning:
            return
        self._next_pruning = time.time() + _PRUNE_EVERY_SECONDS
        expired, kept = set(), set()
        for path in self._directory.iterdir():
            uid = path.name.partition("@")[0]
            if uid not in still_here and path.stat().st_mtime < time.time() - _KEEP_SECONDS:
                path.unlink()
                expired.add(uid)
            else:
                kept.add(uid)
        for uid in expired - kept:
            self._last_epochs.pop(uid, None)

    def _remember(self, uid: str, epoch: int | None) -> None:
        self._last_epochs[uid] = max(self._last_epochs.get(uid, -1), math.inf if epoch is None else epoch)
