"""Enforces the limits on an image's size and number of files while a program writes it.

A download is measured as it lands on the disk. A conversion counts for itself, before it writes.
"""

import asyncio
import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from emberbox_agent.images.errors import PullError
from emberbox_agent.settings import Settings
from emberbox_agent.store import usage
from emberbox_api.sizes import from_bytes

_BLOCK = 512


class _Usage(NamedTuple):
    bytes: int
    files: int


class Budget:
    """The limits of one directory, which starts empty."""

    def __init__(self, settings: Settings, directory: Path) -> None:
        self._limits = settings.images
        self._data = settings.data
        self._directory = directory
        self._measured, self._fs_baseline = _Usage(0, 0), self._fs_usage()

    def require_size(self, size: int) -> None:
        if size > self._limits.max_size:
            raise self.too_large()

    def too_large(self) -> PullError:
        limit = from_bytes(self._limits.max_size)
        return PullError(f"it is larger than {limit}, the node's limit (images.maxSize)")

    def too_many_files(self) -> PullError:
        limit = self._limits.max_files
        return PullError(f"it has more than {limit} files, the node's limit (images.maxFiles)")

    async def watch(self, writer: asyncio.subprocess.Process) -> None:
        """Check the limits, but skip the slow measuring until the filesystem has grown enough to matter."""
        self.require_free_space()
        size, files = (
            measured + now - then
            for measured, now, then in zip(self._measured, self._fs_usage(), self._fs_baseline, strict=True)
        )
        if size > self._limits.max_size or files > self._limits.max_files:
            _signal(writer, signal.SIGSTOP)
            await self._check()
            _signal(writer, signal.SIGCONT)

    async def watch_free_space(self, _: asyncio.subprocess.Process) -> None:
        self.require_free_space()

    async def _check(self) -> None:
        self.require_free_space()
        self._measured = await asyncio.to_thread(_measure, self._directory)
        self._fs_baseline = self._fs_usage()
        self.require_size(self._measured.bytes)
        if self._measured.files > self._limits.max_files:
            raise self.too_many_files()

    def require_free_space(self) -> None:
        if usage.free(self._directory.parent, self._data) < self._limits.keep_free:
            reserve = from_bytes(self._limits.keep_free)
            raise PullError(f"it would leave the node with less than {reserve} free (images.keepFree)")

    def _fs_usage(self) -> _Usage:
        stat = os.statvfs(self._directory.parent)
        return _Usage((stat.f_blocks - stat.f_bfree) * stat.f_frsize, stat.f_files - stat.f_ffree)


def _signal(process: asyncio.subprocess.Process, number: signal.Signals) -> None:
    """Avoids `send_signal`, which can reap the process behind asyncio's back."""
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.kill(process.pid, number)


def _measure(root: Path) -> _Usage:
    size, files, directories = 0, 0, [str(root)]
    while directories:
        # The writer is stopped, but a system call that it had begun can still remove something.
        with suppress(FileNotFoundError), os.scandir(directories.pop()) as entries:
            for entry in entries:
                stat, links = entry.stat(follow_symlinks=False), 1
                if entry.is_dir(follow_symlinks=False):
                    directories.append(entry.path)
                else:
                    links = stat.st_nlink or 1
                size += max(stat.st_size, stat.st_blocks * _BLOCK) // links
                files += 1
    return _Usage(size, files)
