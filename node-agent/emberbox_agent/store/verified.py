"""Which files this agent has hashed since it started, and has not seen change since.

A file's stamp includes its change time, which no program can set back. Our own hard links move that time
too, so they are made here, under a lock, and the stamp is taken again.
"""

import hashlib
import os
import stat
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from emberbox_agent.errors import CorruptError
from emberbox_agent.store import durable

_Stamp = tuple[int, int, int, int]


def _stamp(path: Path) -> _Stamp:
    about = path.lstat()
    return about.st_ino, about.st_size, about.st_mtime_ns, about.st_ctime_ns


def sha256_of(fd: int) -> str:
    with open(fd, "rb", closefd=False, buffering=0) as file:
        file.seek(0)
        return hashlib.file_digest(file, "sha256").hexdigest()


def _require_shape(path: Path, length: int | None) -> None:
    """This is never remembered, since the length may come from another node's manifest."""
    about = path.lstat()
    if not stat.S_ISREG(about.st_mode):
        raise CorruptError(f"{path} is not a regular file")
    if length not in (None, about.st_size):
        raise CorruptError(f"{path} has {about.st_size} bytes and should have {length}")


class VerifiedFiles:
    def __init__(self) -> None:
        self._results: dict[Path, tuple[_Stamp, str | None]] = {}
        """Each with its damage, if any, so that a stalled sandbox's retries hash nothing either."""
        self._hashed_at: dict[Path, float] = {}
        self._locks: dict[Path, threading.Lock] = {}

    def verify(self, path: Path, length: int | None, find_damage: Callable[[int], str | None]) -> None:
        """Raise if the file is damaged. `find_damage` reads it, and runs only if it is new or changed."""
        with self._lock(path):
            try:
                stamp = _stamp(path)
                _require_shape(path, length)
            except (FileNotFoundError, NotADirectoryError) as error:
                raise CorruptError(f"{path} is missing") from error
            result = self._results.get(path)
            if not result or result[0] != stamp:
                self._hashed_at[path] = time.monotonic()
                with durable.opened(path) as fd:
                    result = self._results[path] = stamp, find_damage(fd)
        if damage := result[1]:
            raise CorruptError(f"{path} {damage}")

    def verify_whole(self, path: Path, length: int | None, sha256: str) -> None:
        self.verify(path, length, lambda fd: None if sha256_of(fd) == sha256 else "does not match its digest")

    def was_hashed_since(self, path: Path, moment: float) -> bool:
        """If so, it may have been damaged or replaced."""
        return self._hashed_at.get(path, 0) > moment

    def mark_verified(self, path: Path) -> None:
        """For a file that the agent has just written and hashed."""
        self._results[path] = _stamp(path), None

    def forget(self, path: Path) -> None:
        self._results.pop(path, None)
        self._hashed_at.pop(path, None)
        self._locks.pop(path, None)

    def link(self, path: Path, link: Path) -> None:
        with self._restamping(path):
            os.link(path, link, follow_symlinks=False)

    def unlink(self, path: Path, link: Path) -> None:
        with suppress(FileNotFoundError), self._restamping(path):
            link.unlink()

    @contextmanager
    def _restamping(self, path: Path) -> Iterator[None]:
        with self._lock(path):
            was_intact = self._results.get(path) == (_stamp(path), None)
            yield
            if was_intact:
                self.mark_verified(path)

    def _lock(self, path: Path) -> threading.Lock:
        return self._locks.setdefault(path, threading.Lock())
