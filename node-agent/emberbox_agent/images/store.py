"""The images on this node: one record for each digest, which also says who may use the image."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

from pydantic import Field

from emberbox_agent.errors import AgentError
from emberbox_agent.images import oci
from emberbox_agent.store import records
from emberbox_agent.store.blobs import Blobs
from emberbox_agent.store.layout import Layout
from emberbox_agent.store.manifest import Image

_REPOSITORY_LIMIT = 64


class ImageRecord(Image):
    repositories: dict[str, bool] = Field(default_factory=dict)
    """The repositories that the whole image was downloaded from, and whether each allowed anonymous access.

    Serving the manifest is not enough: anyone who has seen it can serve it from their own registry."""

    @property
    def image(self) -> Image:
        return Image(**{name: getattr(self, name) for name in Image.model_fields})


class ImageStore:
    def __init__(self, layout: Layout, blobs: Blobs, gc_lock: asyncio.Lock) -> None:
        self._layout = layout
        self._blobs = blobs
        self._gc_lock = gc_lock

    async def get_public(self, repository: str, digest: str) -> Image | None:
        """Return a stored image without asking the registry, if it was pulled anonymously."""
        record = await self._load_and_touch(digest)
        return await self._verified(record) if record and record.repositories.get(repository) else None

    async def get_authorized(self, repository: str, digest: str, is_public: bool) -> Image | None:
        """Return a stored image, if it was ever downloaded from this repository.

        The caller must have just read its manifest there."""
        record = await self._load_and_touch(digest)
        if record and repository in record.repositories:
            return await self.add_repository(repository, digest, is_public)
        return None

    async def add_repository(self, repository: str, digest: str, is_public: bool) -> Image | None:
        """Record that this repository has served the whole image, and return the image if it is stored."""
        if not (record := await self._load_and_touch(digest)) or not (image := await self._verified(record)):
            return None
        async with self._gc_lock:
            if record := await asyncio.to_thread(records.load, ImageRecord, self._path(digest)):
                known = record.repositories
                updated = known | {repository: is_public or known.get(repository, False)}
                if updated != known:
                    latest = dict(list(updated.items())[-_REPOSITORY_LIMIT:])
                    await self._save(record.model_copy(update={"repositories": latest}))
        return image

    async def add(
        self,
        repository: str,
        digest: str,
        is_public: bool,
        rootfs: Path,
        configuration: oci.Configuration,
        table: str | None = None,
    ) -> Image:
        process = configuration.config
        async with self._gc_lock:
            record = ImageRecord(
                digest=digest,
                rootfs=await asyncio.to_thread(self._blobs.add, rootfs, "rootfs"),
                table=table,
                repositories={repository: is_public},
                **(process.model_dump(by_alias=False, exclude_none=True) if process else {}),
            )
            await self._save(record)
        return record.image

    async def adopt(self, image: Image, repository: str, is_public: bool) -> None:
        """For one that another node has converted, before its root filesystem is here."""
        async with self._gc_lock:
            await self._save(ImageRecord(**dict(image), repositories={repository: is_public}))

    def peek(self, digest: str) -> ImageRecord | None:
        """Its root filesystem is not verified, and the look does not count as a use."""
        return records.load(ImageRecord, self._path(digest))

    async def _load_and_touch(self, digest: str) -> ImageRecord | None:
        async with self._gc_lock:
            if record := await asyncio.to_thread(records.load, ImageRecord, self._path(digest)):
                # The GC's grace period now protects the image, until the sandbox's record refers to it.
                os.utime(self._path(digest))
            return record

    async def _verified(self, record: ImageRecord) -> Image | None:
        # A part of an image will do only while the rest is coming.
        table = None if record.table in self._blobs.starved else record.table
        with suppress(AgentError):
            await asyncio.to_thread(self._blobs.readable_path, record.rootfs, table)
            return record.image
        return None

    async def _save(self, record: ImageRecord) -> None:
        await asyncio.to_thread(records.save, record, self._path(record.digest))

    def _path(self, digest: str) -> Path:
        return self._layout.images / f"{digest.removeprefix('sha256:')}.json"
