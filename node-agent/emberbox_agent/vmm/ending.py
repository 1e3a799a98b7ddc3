"""Why a guest has ended by itself. Its init writes that to a sector of the disk that ext4 leaves unused."""

import os
from contextlib import suppress
from enum import Enum
from pathlib import Path

from emberbox_agent.store import durable

_LENGTH = 32


class Ending(Enum):
    REBOOT = b"emberbox reboot"
    POWER_OFF = b"emberbox poweroff"


def read(disk: Path) -> Ending | None:
    """None after a crash, and from an init of release 0.1.0."""
    with suppress(OSError, ValueError), durable.opened(disk) as fd:
        return Ending(os.pread(fd, _LENGTH, 0).rstrip(b"\0"))
    return None


def clear(disk: Path) -> None:
    if read(disk):
        with durable.opened(disk, os.O_WRONLY | os.O_DSYNC) as fd:
            os.pwrite(fd, bytes(_LENGTH), 0)
