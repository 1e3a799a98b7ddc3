"""Which files this agent has hashed since it started, and has not seen change since.

A file's stamp includes its change time, which no program can set back. Our own hard links move that time
too, so they are made here, under a lock, and the stamp is taken again.
"""

import hashlib
import os
import stat
import threading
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


def _examine(path: Path, length: int, fault_in: Callable[[int], str | None]) -> str | None:
    about = path.lstat()
    if not stat.S_ISREG(about.st_mode):
        return "is not a regular file"
    if about.st_size != length:
        return f"has {about.st_size} bytes and should have {length}"
    with durable.opened(path) as fd:
        return fault_in(fd)


class VerifiedFiles:
    def __init__(self) -> None:
        self._verdicts: dict[Path, tuple[_Stamp, str | None]] = {}
        """With what was wrong, if anything, so that a stalled sandbox's retries hash nothing either."""
        self._locks: dict[Path, threading.Lock] = {}

    def verify(self, path: Path, length: int, fault_in: Callable[[int], str | None]) -> None:
        """Raise if the file is wrong. `fault_in` reads it, and is called only if it is new to us."""
        with self._lock(path):
            try:
                stamp = _stamp(path)
            except (FileNotFoundError, NotADirectoryError) as error:
                raise CorruptError(f"{path} is missing") from error
            verdict = self._verdicts.get(path)
            if not verdict or verdict[0] != stamp:
                verdict = self._verdicts[path] = stamp, _examine(path, length, fault_in)
        if fault := verdict[1]:
            raise CorruptError(f"{path} {fault}")

    def verify_whole(self, path: Path, length: int, sha256: str) -> None:
        self.verify(path, length, lambda fd: None if sha256_of(fd) == sha256 else "does not match its digest")

    def mark_verified(self, path: Path) -> None:
        """For a file that the agent has just written and hashed."""
        self._verdicts[path] = _stamp(path), None

    def forget(self, path: Path) -> None:
        self._verdicts.pop(path, None)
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
            trusted = self._verdicts.get(path) == (_stamp(path), None)
            yield
            if trusted:
                self.mark_verified(path)

    def _lock(self, path: Path) -> threading.Lock:
        return self._locks.setdefault(path, threading.Lock())
