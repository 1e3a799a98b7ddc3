"""Taking in a context: a tar archive that steps copy from."""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterable, Awaitable, Callable
from pathlib import Path

from emberbox_agent.builds import copying, entries
from emberbox_agent.builds.cache import BuildCache
from emberbox_agent.builds.entries import ArchiveError
from emberbox_agent.store import durable
from emberbox_api.sizes import MIB, from_bytes
from emberbox_api.steps import CONTEXT_LIMIT

MakeRoom = Callable[[int], Awaitable[None]]

_STRIDE = 32 * MIB


async def receive(
    cache: BuildCache, namespace: str, name: str, pieces: AsyncIterable[bytes], make_room: MakeRoom
) -> None:
    """Store it only if it is whole, is what its name says, and leads nowhere outside itself."""
    with cache.adding(namespace, name) as path:
        sha256 = await write(path, pieces, CONTEXT_LIMIT, make_room)
        if name.startswith("sha256:") and name != f"sha256:{sha256}":
            raise ArchiveError("does not match its digest. Did a file change during the upload?")
        await asyncio.to_thread(_require_contained, path)


async def write(path: Path, pieces: AsyncIterable[bytes], limit: int, make_room: MakeRoom) -> str:
    """Write and flush a file whose size is not known beforehand. Return its SHA-256."""
    digest, size, room = hashlib.sha256(), 0, 0
    with path.open("xb") as file:
        async for piece in pieces:
            if (size := size + len(piece)) > limit:
                raise ArchiveError(f"has more than {from_bytes(limit)}, which is the limit")
            if size > room:
                await make_room(room := size + min(size, _STRIDE))
            digest.update(piece)
            await asyncio.to_thread(file.write, piece)
    await asyncio.to_thread(durable.sync, path)
    return digest.hexdigest()


def _require_contained(path: Path) -> None:
    with durable.opened(path) as fd:
        copying.require_contained(entries.of_tar(fd, 0, os.fstat(fd).st_size))
