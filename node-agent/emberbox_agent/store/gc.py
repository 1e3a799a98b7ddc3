"""Collecting the checkpoints, images and blobs that nothing needs.

An entry's modification time says when it was last known to be needed. Each pass renews it on everything that
is needed, and so does each use of an image. The caller holds the store's `gc_lock`.
"""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from emberbox_agent.errors import CorruptError
from emberbox_agent.store import durable, records, usage
from emberbox_agent.store.blobs import Blob
from emberbox_agent.store.checkpoint import MANIFEST
from emberbox_agent.store.manifest import Image, Manifest
from emberbox_agent.store.store import Store
from emberbox_api.maintenance import Garbage

_CLOCK_SLACK_SECONDS = 60
_IN_USE_SECONDS = 60
"""The time that a sandbox has to name an image that it has just been given."""


class ClockError(Exception):
    """Ages mean nothing while the clock is behind the files."""


@dataclass(frozen=True)
class Roots:
    held: set[str]
    """The ids of checkpoints that have holders."""
    blobs: set[Blob]
    removable: set[str]
    """The only checkpoints that may go. Any other keeps its blobs, whether or not it is held."""


class GcPlan:
    """What a pass would remove. Making the plan changes nothing, and fails if anything cannot be read."""

    def __init__(self, store: Store, roots: Roots, grace_seconds: float, cache_bytes: int) -> None:
        """Images that nothing needs stay for the grace period, but only the latest `cache_bytes` of them."""
        layout, self._checkpoints = store.layout, store.checkpoints
        self._now, self._grace = time.time(), grace_seconds
        self._needed: set[Path] = set()
        self._garbage: dict[Path, Garbage] = {}

        blobs = set(roots.blobs)
        for id in roots.held:
            self._verify_manifest(id)
        for path in layout.checkpoints.iterdir():
            if path.name not in roots.removable:
                self._needed.add(path)
                if manifest := records.load(Manifest, path / MANIFEST):
                    blobs.update(manifest.blobs)
            self._consider(path, "checkpoint", path.name)

        self._needed |= {layout.blobs / blob.sha256 for blob in blobs}
        of_kept_images: set[Path] = set()
        evicted: set[Path] = set()
        for path in sorted(layout.images.glob("*.json"), key=lambda each: -each.stat().st_mtime):
            if image := records.load(Image, path):
                rootfs = layout.blobs / image.rootfs.sha256
                if image.rootfs in blobs:
                    self._needed.add(path)
                else:
                    cache_bytes -= image.rootfs.length
                self._consider(path, "image", image.digest, is_excess=cache_bytes < 0)
                (evicted if path in self._garbage else of_kept_images).add(rootfs)
        self.wanted = {path.name for path in self._needed | of_kept_images if path.parent == layout.blobs}
        """The digests of the blobs that have a use, whether or not they are there yet."""
        for path in set(layout.blobs.iterdir()) - of_kept_images:
            name = " ".join([f"sha256:{path.name}", *(file.name for file in path.iterdir())])
            self._consider(path, "blob", name, is_excess=cache_bytes < 0 and path in evicted)

    @property
    def garbage(self) -> list[Garbage]:
        return list(self._garbage.values())

    def apply(self) -> None:
        for path in self._needed:
            with suppress(FileNotFoundError):
                os.utime(path, follow_symlinks=False)
        # In the order found, so that an image's record never outlasts its blob.
        for path, garbage in self._garbage.items():
            if garbage.kind == "checkpoint":
                self._checkpoints.remove(garbage.name)
            elif garbage.kind == "image":
                path.unlink()
            else:
                durable.remove(path)

    def _verify_manifest(self, id: str) -> None:
        try:
            self._checkpoints.open(id)
        except CorruptError as error:
            raise CorruptError(f"what checkpoint {id} needs is unknown: {error}") from error

    def _consider(self, path: Path, kind: str, name: str, is_excess: bool = False) -> None:
        # A checkpoint can be released at any moment.
        with suppress(FileNotFoundError):
            age = self._now - path.lstat().st_mtime
            if age < -_CLOCK_SLACK_SECONDS:
                raise ClockError(f"{path} is dated {-age:.0f} s in the future: check the node's clock")
            grace = min(self._grace, _IN_USE_SECONDS) if is_excess else self._grace
            if path not in self._needed and age >= grace:
                self._garbage[path] = Garbage(kind=kind, name=name, bytes=usage.allocated(path))
