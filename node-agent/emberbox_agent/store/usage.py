"""How much room things take, and how much is left."""

import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from emberbox_agent.store import durable, extents

POOL = "pool.xfs"

_BLOCK = 512


def allocated(path: Path) -> int:
    """Of a file, or of the files in a directory, whether or not they share their blocks."""
    total = 0
    # What has just been replaced or removed takes no room.
    with suppress(FileNotFoundError):
        for file in path.iterdir() if path.is_dir() else [path]:
            with suppress(FileNotFoundError):
                total += file.lstat().st_blocks * _BLOCK
    return total


def occupied(directories: Iterable[Path]) -> int:
    """Of the files in these directories, counting once each block that several of them share."""
    total, places = 0, []
    for directory in directories:
        # One that is being removed takes no room any more.
        with suppress(FileNotFoundError):
            for file in directory.iterdir():
                with durable.opened(file) as fd:
                    total += os.fstat(fd).st_blocks * _BLOCK
                    places += [
                        (start + shift, end + shift) for start, end, shift in extents.shared_extents(fd)
                    ]
    reached = 0
    for start, end in sorted(places):
        total -= max(0, min(end, reached) - start)
        reached = max(reached, end)
    return total


def free(store: Path, data: Path) -> int:
    """`store` is any directory in the store, and `data` the agent's directory, where a pool would be."""
    own = shutil.disk_usage(store).free
    if not (data / POOL).exists():
        return own
    # A pool is sparse, and the filesystem under it has yet to hear of what is in the page cache.
    return max(min(own, shutil.disk_usage(data).free - _unflushed()), 0)


def size(store: Path, data: Path, held: int) -> int:
    """What the store can hold in all. `held` is the most that its files take now."""
    return min(shutil.disk_usage(store).used, held) + free(store, data)


def _unflushed() -> int:
    found = re.findall(r"^(?:Dirty|Writeback): +(\d+) kB", Path("/proc/meminfo").read_text(), re.MULTILINE)
    return sum(map(int, found)) << 10
