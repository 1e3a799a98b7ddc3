"""The images that this node has: one record for each digest, which also says who may use it."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

from pydantic import Field

from emberbox_agent.errors import CorruptError
from emberbox_agent.images import oci
from emberbox_agent.store import records
from emberbox_agent.store.blobs import Blobs
from emberbox_agent.store.layout import Layout
from emberbox_agent.store.manifest import Image

_REPOSITORY_LIMIT = 64


class ImageRecord(Image):
    repositories: dict[str, bool] = Field(default_factory=dict)
    """Those that have served all of it, each with whether it has shown it without a login.

    A manifest is not proof enough: anyone who has seen one can serve it from a registry of their own."""

    @property
    def image(self) -> Image:
        return Image(**{name: getattr(self, name) for name in Image.model_fields})


class ImageStore:
    def __init__(self, layout: Layout, blobs: Blobs, gc_lock: asyncio.Lock) -> None:
        self._layout = layout
        self._blobs = blobs
        self._gc_lock = gc_lock

    async def public(self, repository: str, digest: str) -> Image | None:
        """For someone who has proved nothing."""
        record = await self._take_up(digest)
        return await self._sound(record) if record and record.repositories.get(repository) else None

    async def served_by(self, repository: str, digest: str, is_public: bool) -> Image | None:
        """For someone to whom the repository has just shown the manifest."""
        record = await self._take_up(digest)
        return (
            await self.admit(repository, digest, is_public)
            if record and repository in record.repositories
            else None
        )

    async def admit(self, repository: str, digest: str, is_public: bool) -> Image | None:
        """For someone to whom the repository has served all of it."""
        if not (record := await self._take_up(digest)) or not (image := await self._sound(record)):
            return None
        async with self._gc_lock:
            if record := await asyncio.to_thread(records.load, ImageRecord, self._path(digest)):
                known = record.repositories
                noted = known | {repository: is_public or known.get(repository, False)}
                if noted != known:
                    latest = dict(list(noted.items())[-_REPOSITORY_LIMIT:])
                    await self._save(record.model_copy(update={"repositories": latest}))
        return image

    async def add(
        self, repository: str, digest: str, is_public: bool, rootfs: Path, configuration: oci.Configuration
    ) -> Image:
        process = configuration.config
        async with self._gc_lock:
            record = ImageRecord(
                digest=digest,
                rootfs=await asyncio.to_thread(self._blobs.add, rootfs, "rootfs"),
                repositories={repository: is_public},
                **(process.model_dump(by_alias=False, exclude_none=True) if process else {}),
            )
            await self._save(record)
        return record.image

    async def _take_up(self, digest: str) -> ImageRecord | None:
        async with self._gc_lock:
            if record := await asyncio.to_thread(records.load, ImageRecord, self._path(digest)):
                # The collector's grace now covers it, until the sandbox's record does.
                os.utime(self._path(digest))
            return record

    async def _sound(self, record: ImageRecord) -> Image | None:
        with suppress(CorruptError):
            await asyncio.to_thread(self._blobs.verified_path, record.rootfs)
            return record.image
        return None

    async def _save(self, record: ImageRecord) -> None:
        await asyncio.to_thread(records.save, record, self._path(record.digest))

    def _path(self, digest: str) -> Path:
        return self._layout.images / f"{digest.removeprefix('sha256:')}.json"
