"""Immutable files that many checkpoints share, kept by digest: root filesystems, kernels, Firecrackers."""

import filecmp
import os
import shutil
from pathlib import Path
from typing import Annotated

from pydantic import Field

from emberbox_agent.errors import AgentError, CorruptError
from emberbox_agent.store import durable
from emberbox_agent.store.layout import Layout
from emberbox_agent.store.verified import VerifiedFiles, sha256_of
from emberbox_api.schema import Model
from emberbox_api.status import Reason

NO_DEVICE = "this node has no nbd devices to read an image on demand"

_READ_AND_RUN = 0o555


class Artifact(Model):
    length: int
    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Blob(Artifact):
    name: Annotated[str, Field(pattern=r"^[a-z][a-z.]*$")]


class Blobs:
    def __init__(self, layout: Layout, verified: VerifiedFiles) -> None:
        self._layout = layout
        self._verified = verified
        self.partial: dict[str, Path | None] = {}
        """The device of each image that is still arriving, by its table. None if the node cannot make one."""
        self.starved: set[str] = set()
        """The tables of those for which no fetch has worked in a while."""

    def path(self, blob: Blob) -> Path:
        return self._layout.blobs / blob.sha256 / blob.name

    def verified_path(self, blob: Blob) -> Path:
        self._verified.verify_whole(self.path(blob), blob.length, blob.sha256)
        return self.path(blob)

    def readable_path(self, blob: Blob, table: str | None) -> Path:
        """Of an image's root filesystem, which need not be whole."""
        try:
            return self.verified_path(blob)
        except CorruptError:
            if table not in self.partial:
                raise
        if not (device := self.partial.get(table)):
            raise AgentError(Reason.IMAGE_UNAVAILABLE, f"It waits for its whole image, since {NO_DEVICE}.")
        return device

    def image_bytes(self) -> int:
        return sum(each.stat().st_size for each in self._layout.blobs.glob("*/rootfs"))

    def add(self, source: Path, name: str) -> Blob:
        """Copy a file in, or move it from scratch, unless the same bytes are there already."""
        # Comparing is much quicker than hashing, and each start brings the same kernel again.
        for stored in self._layout.blobs.glob(f"*/{name}"):
            if not stored.is_symlink() and filecmp.cmp(source, stored, shallow=False):
                return Blob(name=name, length=stored.stat().st_size, sha256=stored.parent.name)
        with source.open("rb") as file:
            blob = Blob(name=name, length=os.fstat(file.fileno()).st_size, sha256=sha256_of(file.fileno()))
        if not source.is_relative_to(self._layout.scratch):
            source = shutil.copyfile(source, self._layout.scratch / name)
        self.publish(source, blob)
        return blob

    def publish(self, staged: Path, blob: Blob) -> None:
        """Move in a file of the store that has just been hashed."""
        path = self.path(blob)
        staged.chmod(_READ_AND_RUN)
        durable.sync(staged)
        durable.make_directory(path.parent)
        durable.publish(staged, path)
        self._verified.mark_verified(path)
