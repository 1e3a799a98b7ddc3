"""The checkpoints of a store, and who holds each.

A holder is any name, such as an object's UID. A checkpoint is removed when its last holder releases it. Holds
are kept in memory, and changed only in the event loop: after a restart each holder takes its own again.
"""

import asyncio
import os
from collections.abc import Container, Iterable
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from emberbox_agent.store import durable, records
from emberbox_agent.store.blobs import Blobs
from emberbox_agent.store.checkpoint import DATA_FILES, IMPORTER, MANIFEST, Checkpoint
from emberbox_agent.store.layout import Layout
from emberbox_agent.store.manifest import CheckpointRef, Manifest
from emberbox_agent.store.records import UnreadableError
from emberbox_agent.store.verified import VerifiedFiles


class Checkpoints:
    def __init__(self, layout: Layout, verified: VerifiedFiles, blobs: Blobs) -> None:
        self._directory = layout.checkpoints
        self._verified = verified
        self._blobs = blobs
        self._holds: dict[str, dict[str, CheckpointRef]] = {}
        """By holder, and then by id."""
        self._protected: set[str] = set()
        """Those that must stay although they may have no holder."""
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def ids(self) -> set[str]:
        return {entry.name for entry in self._directory.iterdir()}

    def directory(self, id: str) -> Path:
        return self._directory / id

    def open(self, id: str) -> Checkpoint:
        return Checkpoint(self.directory(id), self._verified, self._blobs)

    def lock(self, id: str) -> asyncio.Lock:
        """Held to remove a checkpoint and to import it, since an import can bring the same id back."""
        return self._locks.setdefault(id, asyncio.Lock())

    async def publish(self, staged: Path, ref: CheckpointRef, holder: str) -> None:
        """Move a flushed directory into the store. It is held even if that fails, so `release` cleans up."""

        def move() -> None:
            durable.publish(staged, self.directory(ref.id))
            for path in self.directory(ref.id).iterdir():
                if path.name != IMPORTER:
                    self._verified.mark_verified(path)

        self._protected.add(ref.id)
        try:
            await asyncio.to_thread(move)
        finally:
            self.hold(ref, holder)
            self._protected.discard(ref.id)

    def hold(self, ref: CheckpointRef, holder: str) -> None:
        self._holds.setdefault(holder, {})[ref.id] = ref

    def hand_over(self, holder: str, to: str) -> None:
        for ref in self._holds.pop(holder, {}).values():
            self.hold(ref, to)

    def protect_all(self) -> None:
        """Keep every checkpoint that exists now, for a holder whose record cannot be read."""
        self._protected |= self.ids()

    def held(self, holders: Iterable[str] | None = None) -> dict[str, CheckpointRef]:
        """By id, what these holders have, or what anyone has."""
        holders = self._holds if holders is None else holders
        return {id: ref for holder in holders for id, ref in self._holds.get(holder, {}).items()}

    def held_bytes(self, holders: Iterable[str] | None = None) -> int:
        """Each checkpoint counts once, but blocks that two of them share count twice."""
        return sum(ref.summary.bytes for ref in self.held(holders).values())

    def unheld(self) -> set[str]:
        return self.ids() - self.held().keys() - self._protected

    async def release(self, holder: str, keep: CheckpointRef | None = None) -> bool:
        """Drop the holder's holds, except on `keep`. Return whether that removed a checkpoint."""
        holds, removed = self._holds.get(holder, {}), False
        for ref in [each for each in holds.values() if not keep or each.id != keep.id]:
            # Dropped first, so that one of two holders that release at once sees that it is the last.
            del holds[ref.id]
            try:
                removed |= await self._remove_if_unheld(ref.id)
            except OSError:
                holds[ref.id] = ref
                raise
        if not holds:
            self._holds.pop(holder, None)
        return removed

    async def _remove_if_unheld(self, id: str) -> bool:
        def is_needed() -> bool:
            return id in self._protected or any(id in each for each in self._holds.values())

        if is_needed():
            return False
        async with self.lock(id):
            if is_unneeded := not is_needed():
                await asyncio.to_thread(self.remove, id)
        return is_unneeded

    def is_garbage(self, id: str, known_uids: Container[str]) -> bool:
        """Whether an unheld checkpoint is surely nobody's, since its maker is known and does not hold it.

        Any other may be all that is left of a sandbox whose records were lost."""
        with suppress(OSError):
            return durable.read(self.directory(id) / IMPORTER).decode() in known_uids
        try:
            manifest = records.load(Manifest, self.directory(id) / MANIFEST)
        except UnreadableError:
            return False
        return manifest.sandbox_uid in known_uids if manifest else not any(self.directory(id).glob("*"))

    def remove(self, id: str) -> None:
        """The manifest goes last, for `is_garbage`. A VM keeps the memory that it maps until it exits."""
        directory = self.directory(id)
        for path in (directory / name for name in (*DATA_FILES, MANIFEST)):
            self._verified.forget(path)
            if os.path.lexists(path) and not directory.is_symlink():
                with suppress(FileNotFoundError, IsADirectoryError):
                    path.unlink()
        durable.remove(directory)

    def migrate(self, ref: CheckpointRef) -> CheckpointRef:
        """Give its id to a checkpoint that release 0.1.0 named after its sandbox. Safe to repeat."""
        old, new = self.directory(ref.summary.id), self.directory(ref.id)
        try:
            if old != new and old.exists() and not new.exists():
                durable.publish(old, new)
        except OSError as error:
            raise UnreadableError(
                old, f"cannot be renamed ({error.strerror}): fix that, and restart the node agent"
            ) from error
        return ref.model_copy(update={"summary": ref.summary.model_copy(update={"id": ref.id})})
