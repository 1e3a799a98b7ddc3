"""One checkpoint: an immutable directory that is complete without any other.

Its id is the SHA-256 of its manifest, and the manifest has the digest of every other file. So the id alone is
enough to verify all of it, wherever it came from.
"""

from pathlib import Path

from emberbox_agent.store import chunks, durable, records
from emberbox_agent.store.blobs import Artifact, Blobs
from emberbox_agent.store.manifest import VOLUMES, ChunkedArtifact, Manifest
from emberbox_agent.store.verified import VerifiedFiles

MANIFEST = "manifest.json"
STATE = "state"
MEMORY = "memory"
DISK = "disk"
IMPORTER = "importer"
"""In a checkpoint from another node: the UID of the object that it was imported for."""


def table_name(name: str) -> str:
    return f"{name}.sums"


CHUNKED_FILES = (MEMORY, DISK, *VOLUMES)
DATA_FILES = (STATE, *CHUNKED_FILES, *map(table_name, CHUNKED_FILES))


def chunked_files(manifest: Manifest) -> dict[str, ChunkedArtifact]:
    drives = {DISK: manifest.disk, **manifest.volumes}
    return {MEMORY: manifest.memory, **drives} if manifest.memory else drives


def chunked_bytes(manifest: Manifest) -> int:
    """Of the chunks that are not all zero."""
    entries = sum(each.table.length for each in chunked_files(manifest).values()) // chunks.ENTRY.size
    return entries * chunks.CHUNK


def whole_files(manifest: Manifest) -> dict[str, Artifact]:
    """Apart from the manifest itself."""
    tables = {table_name(name): each.table for name, each in chunked_files(manifest).items()}
    return {STATE: manifest.state, **tables} if manifest.state else tables


class Checkpoint:
    """An open checkpoint. It gives out a file's path only after it has verified that file."""

    def __init__(self, directory: Path, verified: VerifiedFiles, blobs: Blobs) -> None:
        self.directory = directory
        self._verified = verified
        self._blobs = blobs
        path, id = directory / MANIFEST, directory.name
        verified.verify_whole(path, None, id)
        self.manifest = records.decode(Manifest, content := durable.read(path), path)
        self.chunked_files = chunked_files(self.manifest)
        self.whole_files = {MANIFEST: Artifact(length=len(content), sha256=id), **whole_files(self.manifest)}

    def verify(self) -> None:
        """Verify every file, and the image and programs that a restore needs."""
        for name in (*self.whole_files, *self.chunked_files):
            self.verified_path(name)
        for blob in self.manifest.runtime.blobs if self.manifest.runtime else ():
            self._blobs.verified_path(blob)
        self.image_path()

    def image_path(self) -> Path:
        image = self.manifest.machine.image
        return self._blobs.readable_path(image.rootfs, image.table)

    def verified_path(self, name: str) -> Path:
        def find_damage(fd: int) -> str | None:
            table = self.table(name)
            offset = chunks.first_wrong(table, chunks.LocalFile(fd), table.keys() | chunks.allocated(fd))
            return None if offset is None else f"does not match its digest in the chunk at byte {offset}"

        path = self.directory / name
        if artifact := self.whole_files.get(name):
            self._verified.verify_whole(path, artifact.length, artifact.sha256)
        else:
            self.verified_path(table_name(name))
            self._verified.verify(path, self.chunked_files[name].length, find_damage)
        return path

    def table(self, name: str) -> chunks.Table:
        return chunks.decode(durable.read(self.verified_path(table_name(name))))
