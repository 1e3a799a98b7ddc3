"""What builds leave on a node: layers, exports of stages, contexts and logs.

Each is a directory `builds/NAMESPACE/NAME`, whose modification time is its last use. Any that no object needs
can be removed at any moment, the least recently used first.
"""

import os
import secrets
import time
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from pathlib import Path

from emberbox_agent.errors import NoRoomError
from emberbox_agent.settings import Settings
from emberbox_agent.store import durable, extents, usage
from emberbox_agent.store.store import Store
from emberbox_api.maintenance import Garbage
from emberbox_api.sizes import from_bytes
from emberbox_api.status import Reason
from emberbox_node.wire import Room

CONTENT = "content"

_ID = "id"
_ENTRY_LIMIT = 10_000
_RECENT_SECONDS = 600
"""For so long a new context stays whatever happens, so that its build finds it."""


class BuildCache:
    def __init__(self, settings: Settings, store: Store) -> None:
        self._store, self._root = store, store.layout.builds
        self._quotas, self._lifetime = settings.quotas, settings.upkeep.keep_builds

    def directory(self, namespace: str, name: str) -> Path:
        return self._root / namespace / name

    def use(self, namespace: str, name: str) -> Path | None:
        """Return an entry's file, if it is there."""
        with suppress(FileNotFoundError):
            os.utime(directory := self.directory(namespace, name))
            return directory / CONTENT
        return None

    def layer_id(self, namespace: str, key: str) -> str | None:
        with suppress(FileNotFoundError):
            if content := self.use(namespace, key):
                return durable.read(content.with_name(_ID)).decode()
        return None

    def add_layer(self, namespace: str, key: str, id: str, disk: Path) -> None:
        with self.adding(namespace, key) as content:
            with durable.created(content) as target, durable.opened(disk) as source:
                extents.clone(source, target)
            durable.write_new(content.with_name(_ID), id.encode())

    @contextmanager
    def adding(self, namespace: str, name: str) -> Iterator[Path]:
        """Yield a path to make a flushed file at. It becomes the entry if the block succeeds."""
        (staged := self._scratch()).mkdir(mode=0o700)
        try:
            yield staged / CONTENT
            durable.make_directory(self._root / namespace)
            self._remove(directory := self.directory(namespace, name))
            os.utime(staged)
            durable.publish(staged, directory)
        finally:
            durable.discard(staged)

    def make_room(self, namespace: str, size: int, needed: Set[Path]) -> None:
        """Remove what it takes to store so many more bytes for this namespace."""
        limit, own = self._quotas.namespace_builds, self._entries(f"{namespace}/*")
        removable = _removable(own, needed)
        while len(own) >= _ENTRY_LIMIT or _exceed(own, limit - size):
            if not (oldest := next(removable, None)):
                message = (
                    f"Contexts and builds in use leave too little of the namespace's {from_bytes(limit)}."
                )
                raise NoRoomError(Reason.QUOTA_EXCEEDED, f"{message} Delete some templates.", Room.NAMESPACE)
            self._remove(oldest)
            own.remove(oldest)
        if not self.free(size, needed):
            raise NoRoomError(Reason.STORE_FULL, "The node's store has no room for the build.", Room.STORE)

    def free(self, size: int, needed: Set[Path]) -> bool:
        """Remove entries until the store can spare so many bytes, and return whether it can."""

        def has_room() -> bool:
            return self._store.free_bytes() - size >= self._quotas.keep_free

        for oldest in () if has_room() else _removable(self._entries("*/*"), needed):
            self._remove(oldest)
            if has_room():
                break
        return has_room()

    def collect(self, needed: Set[Path], dry_run: bool) -> list[Garbage]:
        """Remove what has not been used for a long time."""
        garbage = []
        for entry in self._entries("*/*"):
            if entry in needed and not dry_run:
                self.use(entry.parent.name, entry.name)
            elif entry not in needed and _age(entry) > self._lifetime:
                name = f"{entry.parent.name}/{entry.name}"
                garbage.append(Garbage(kind="build", name=name, bytes=usage.allocated(entry)))
                if not dry_run:
                    self._remove(entry)
        return garbage

    def _entries(self, pattern: str) -> list[Path]:
        return sorted(self._root.glob(pattern), key=_age, reverse=True)

    def _remove(self, entry: Path) -> None:
        """Moved first, so that an entry is either whole or gone."""
        with suppress(FileNotFoundError):
            durable.discard(entry.rename(self._scratch()))

    def _scratch(self) -> Path:
        return self._store.layout.scratch / f"build-{secrets.token_hex(8)}"


def _removable(entries: list[Path], needed: Set[Path]) -> Iterator[Path]:
    is_kept = {
        each for each in entries if each in needed or (":" in each.name and _age(each) < _RECENT_SECONDS)
    }
    return iter([each for each in entries if each not in is_kept])


def _exceed(entries: list[Path], limit: int) -> bool:
    """Layers share most of their blocks, which takes time to find out."""
    return sum(map(usage.allocated, entries)) > limit and usage.occupied(entries) > limit


def _age(entry: Path) -> float:
    with suppress(FileNotFoundError):
        return time.time() - entry.stat().st_mtime
    return 0
