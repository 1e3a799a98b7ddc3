"""A sandbox's writable disk: a sparse ext4 file that the guest lays over its image."""

import asyncio
import os
import secrets
from pathlib import Path

from emberbox_agent import programs
from emberbox_agent.store import durable, extents
from emberbox_api.sizes import MIB

# The file starts as a hole, so nothing needs zeroing. Fixed sizes keep a small disk able to grow large.
_MKFS_OPTIONS = (
    *("-q", "-F", "-b", "4096", "-i", "16384", "-I", "256", "-m", "0"),
    *("-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard,root_owner=0:0"),
)


async def create(disk: Path, mib: int, scratch: Path) -> None:
    """Made in `scratch`, so that a mkfs that outlives its agent writes to a file that nobody will use."""
    staged = scratch / f"disk-{secrets.token_hex(8)}"
    try:
        await asyncio.to_thread(durable.write_new, staged, b"")
        os.truncate(staged, mib * MIB)
        await programs.run("mkfs.ext4", *_MKFS_OPTIONS, staged)
        await asyncio.to_thread(durable.publish, staged, disk)
    except BaseException:
        staged.unlink(missing_ok=True)
        raise


def replace_with_clone(disk: Path, source: Path) -> None:
    with durable.replacement(disk) as staged, durable.created(staged) as new, durable.opened(source) as old:
        extents.clone(old, new)


def move(staged: Path, disk: Path) -> None:
    """From a directory of its own, which goes too."""
    durable.sync(staged)
    durable.publish(staged, disk)
    durable.discard(staged.parent)


def grow(disk: Path, mib: int) -> int:
    """Return the size in MiB. The guest grows the filesystem when it boots."""
    with durable.opened(disk, os.O_RDWR) as fd:
        present = os.fstat(fd).st_size // MIB
        if mib > present:
            os.ftruncate(fd, mib * MIB)
            os.fsync(fd)
        return max(mib, present)
