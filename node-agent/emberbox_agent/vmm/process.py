"""A process that is not our child and may outlive us. A pidfd keeps us from signalling a stranger."""

import asyncio
import ctypes
import os
import select
import signal
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Self

from emberbox_agent import libc
from emberbox_api.schema import Model

_START_TIME_FIELD = 19
_SET_THP_DISABLE = 41


class ProcessId(Model):
    """A PID alone may have been given to another process since."""

    pid: int
    start_time: int
    boot_id: str

    @classmethod
    def of(cls, pid: int) -> Self:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return cls(pid=pid, start_time=int(fields[_START_TIME_FIELD]), boot_id=_boot_id())


@cache
def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _is_readable(fd: int) -> bool:
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return bool(poll.poll(0))


class Process:
    def __init__(self, id: ProcessId) -> None:
        """If the process has gone, `exited` is done from the start."""
        self.id = id
        self._loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[None] = self._loop.create_future()
        self._pidfd = -1
        with suppress(ProcessLookupError, FileNotFoundError):
            if id.boot_id == _boot_id() and ProcessId.of(id.pid) == id:
                self._pidfd = os.pidfd_open(id.pid)
                if ProcessId.of(id.pid) == id and not _is_readable(self._pidfd):
                    self._loop.add_reader(self._pidfd, self._on_exit)
                    return
        self._on_exit()

    async def wait(self, timeout: float) -> bool:
        return bool((await asyncio.wait([self.exited], timeout=timeout))[0])

    def signal_kill(self) -> None:
        if not self.exited.done():
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._pidfd, signal.SIGKILL)

    async def kill(self, timeout: float) -> None:
        self.signal_kill()
        if not await self.wait(timeout):
            raise TimeoutError(f"process {self.id.pid} is still there {timeout:g} s after SIGKILL")

    def _on_exit(self) -> None:
        if self._pidfd >= 0:
            self._loop.remove_reader(self._pidfd)
            os.close(self._pidfd)
        self.exited.set_result(None)


def started_with(*arguments: str) -> Iterator[ProcessId]:
    """Processes that have these arguments next to each other."""
    wanted = b"\0%s\0" % "\0".join(arguments).encode()
    for directory in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            id = ProcessId.of(int(directory.name))
            if wanted in (directory / "cmdline").read_bytes():
                yield id


def expose_to_oom_killer(pid: int) -> None:
    """A kubelet shields the agent, and a VMM would inherit that."""
    if int(Path("/proc/self/oom_score_adj").read_text()) < 0:
        Path(f"/proc/{pid}/oom_score_adj").write_text("0")


def has_block_device(pid: int) -> bool:
    return any(each.is_block_device() for each in Path(f"/proc/{pid}/fd").glob("*"))


def refuse_huge_pages() -> None:
    """For this process and all that it starts. Else each of a VMM's threads takes 2 MiB for its stack."""
    libc.call("prctl", _SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)), to="refuse huge pages")


def written(pid: int) -> int:
    """The bytes of files that it has dirtied, or 0 once it has gone."""
    with suppress(FileNotFoundError, ProcessLookupError):
        return int(Path(f"/proc/{pid}/io").read_text().partition("\nwrite_bytes:")[2].split()[0])
    return 0
