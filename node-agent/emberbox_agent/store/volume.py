"""Claiming the data directory, and finding the store a filesystem with reflinks."""

import fcntl
import logging
import os
from pathlib import Path

from emberbox_agent import programs
from emberbox_agent.errors import SetupError
from emberbox_agent.store import durable, extents, usage

log = logging.getLogger(__name__)

# mkfs.xfs can be years newer than the node's kernel. Linux 5.10, the oldest that Firecracker supports, cannot
# mount a filesystem with any of these.
_LATER_FEATURES = {"nrext64": "-i", "exchange": "-i", "parent": "-n", "metadir": "-m"}
_BARS_JAILS = {"nodev": os.ST_NODEV, "noexec": os.ST_NOEXEC}


def lock(data: Path) -> None:
    """Held until this process ends."""
    data.parent.mkdir(parents=True, exist_ok=True)
    durable.make_directory(data)
    fd = os.open(data / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_CLOEXEC, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SetupError(
            f"another agent is using {data}: stop it, or give this one its own directory"
        ) from None


async def mount_store(data: Path, pool_gib: int) -> Path:
    store, pool = data / "store", data / usage.POOL
    durable.make_directory(store)
    if pool.exists():
        # Failing here is right: an empty store in its place would look like a node that lost everything.
        if not store.is_mount():
            await _mount(pool, store)
    elif pool_gib and not any(store.iterdir()) and not extents.has_reflinks(store):
        await _try_new_pool(pool, pool_gib, store)
    if barring := [name for name, flag in _BARS_JAILS.items() if os.statvfs(store).f_flag & flag]:
        raise SetupError(
            f"{store} is mounted {' and '.join(barring)}, so it cannot hold a VM's jail: remount it without"
            " that, or give the agent another data directory"
        )
    if not extents.has_reflinks(store):
        log.warning("%s has no reflinks: pause and fork copy whole files, which is slower", store)
    return store


async def _try_new_pool(pool: Path, gib: int, store: Path) -> None:
    try:
        with durable.replacement(pool) as staged:
            durable.write_new(staged, b"")
            os.truncate(staged, gib << 30)
            # It refuses an option that it does not know, so it is first asked what it would turn on.
            planned = (await programs.run("mkfs.xfs", "-N", staged)).decode()
            off = [f"{flag}{name}=0" for name, flag in _LATER_FEATURES.items() if f"{name}=1" in planned]
            await programs.run("mkfs.xfs", "-q", "-m", "reflink=1", *off, staged)
        await _mount(pool, store)
    except (programs.ProgramError, OSError) as error:
        pool.unlink(missing_ok=True)
        log.warning("cannot make an XFS pool at %s: %s", pool, error)


async def _mount(pool: Path, store: Path) -> None:
    await programs.run("mount", "-t", "xfs", "-o", "loop,discard,noatime", pool, store)
