"""Where a VMM's log and its guest's serial output go.

The guest decides how much there is, and a pipe would block or kill the VMM while the agent is away. So it
goes to a file in memory that cannot grow: writes past its end fail, and Firecracker carries on.
"""

import fcntl
import os
import re
from contextlib import ExitStack, suppress
from typing import BinaryIO

from emberbox_agent.vmm.process import ProcessId

_LIMIT = 256 << 10
_SEALS = fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL
_TAIL_LINES = 6
_TAIL_CHARACTERS = 800
_KERNEL_FAULT = rb"\[ *[\d.]+\] (?:BUG: |PANIC: |RIP: |Out of memory|Kernel panic)"
_VMM_MESSAGE = rb"\d{4}-\d\d-\d\dT[\d:.]+ \[[\w-]+:"
_CRASH_LINE = re.compile(rb"^(?:%s|%s).*" % (_KERNEL_FAULT, _VMM_MESSAGE), re.MULTILINE)


def create() -> BinaryIO:
    fd = os.memfd_create("console", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(fd, _LIMIT)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, _SEALS)
    return os.fdopen(fd, "r+b", buffering=0)


def of(vmm: ProcessId) -> BinaryIO | None:
    """Open the VMM's own stdout, which outlasts agents. The seals show that it has not swapped the file."""
    with suppress(OSError), ExitStack() as held:
        fd = os.open(f"/proc/{vmm.pid}/fd/1", os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | os.O_CLOEXEC)
        held.callback(os.close, fd)
        # The PID may have passed to a stranger.
        if fcntl.fcntl(fd, fcntl.F_GET_SEALS) & _SEALS == _SEALS and ProcessId.of(vmm.pid) == vmm:
            held.pop_all()
            return os.fdopen(fd, "rb", buffering=0)
    return None


def read(console: BinaryIO) -> bytes:
    """What has not been written is a hole, and that is usually nearly all."""
    fd = console.fileno()
    return os.pread(fd, min(os.lseek(fd, 0, os.SEEK_HOLE), _LIMIT), 0).rstrip(b"\0")


def tail(printed: bytes) -> str:
    """The last lines, made safe to show on a terminal. After a panic, those that led up to it."""
    text = printed.decode("ascii", errors="replace")
    text = re.sub(r"(Kernel panic[^\n]*).*", r"\1", text, flags=re.DOTALL)
    lines = [re.sub(r"[^ -~]", "", line) for line in text.splitlines()]
    return " | ".join([line for line in lines if line][-_TAIL_LINES:])[-_TAIL_CHARACTERS:]


def crash(printed: bytes) -> str:
    """What the kernel and the VMM said of a crash. Other lines can hold a sandbox's secrets."""
    return tail(b"\n".join(_CRASH_LINE.findall(printed)))
