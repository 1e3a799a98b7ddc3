"""Published checkpoints: immutable directories, each complete without any other."""

from pathlib import Path

from emberbox_agent.store import chunks, durable, records
from emberbox_agent.store.blobs import Artifact
from emberbox_agent.store.layout import Layout
from emberbox_agent.store.manifest import CheckpointRef, Manifest
from emberbox_agent.store.verified import VerifiedFiles

MANIFEST = "manifest.json"
STATE = "state"
MEMORY = "memory"
DISK = "disk"


def table_name(name: str) -> str:
    return f"{name}.sums"


_FILES = (MANIFEST, STATE, MEMORY, DISK, table_name(MEMORY), table_name(DISK))


class Checkpoint:
    """An opened checkpoint. A file's path is given out only after the file has been verified."""

    def __init__(self, directory: Path, ref: CheckpointRef, verified: VerifiedFiles) -> None:
        self.directory = directory
        self._verified = verified
        self.whole_files: dict[str, Artifact] = {MANIFEST: ref.manifest}
        path = self.verified(MANIFEST)
        self.manifest = records.decode(Manifest, durable.read(path), path)
        self.chunked_files = {MEMORY: self.manifest.memory, DISK: self.manifest.disk}
        self.whole_files[STATE] = self.manifest.state
        self.whole_files |= {table_name(name): each.table for name, each in self.chunked_files.items()}

    def verified(self, name: str) -> Path:
        def fault_in(fd: int) -> str | None:
            table = self.table(name)
            offset = chunks.first_wrong(table, fd, table.keys() | chunks.allocated(fd))
            return None if offset is None else f"does not match its digest in the chunk at byte {offset}"

        path = self.directory / name
        if artifact := self.whole_files.get(name):
            self._verified.verify_whole(path, artifact.length, artifact.sha256)
        else:
            self.verified(table_name(name))
            self._verified.verify(path, self.chunked_files[name].length, fault_in)
        return path

    def table(self, name: str) -> chunks.Table:
        return chunks.decode(durable.read(self.verified(table_name(name))))


class Checkpoints:
    def __init__(self, layout: Layout, verified: VerifiedFiles) -> None:
        self._directory = layout.checkpoints
        self._verified = verified

    def ids(self) -> set[str]:
        return {entry.name for entry in self._directory.iterdir()}

    def directory(self, id: str) -> Path:
        return self._directory / id

    def open(self, ref: CheckpointRef) -> Checkpoint:
        return Checkpoint(self.directory(ref.id), ref, self._verified)

    def publish(self, staged: Path, id: str) -> None:
        durable.publish(staged, self.directory(id))
        for name in _FILES:
            self._verified.mark_verified(self.directory(id) / name)

    def remove(self, id: str) -> None:
        """A VM that still maps the memory file keeps it until it exits."""
        for name in _FILES:
            self._verified.forget(self.directory(id) / name)
        durable.remove(self.directory(id))
