"""Where the local cluster keeps its files."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from emberbox_local.shell import say


def home() -> Path:
    return Path(os.environ.get("EMBERBOX_HOME") or "~/.emberbox").expanduser().resolve()


@contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Lock a directory. The lock file is beside it, so the holder can remove and create the directory."""
    directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with directory.with_name(f".{directory.name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Waiting for another emberbox command to finish with {directory}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
