"""What a process in a sandbox has printed."""

from dataclasses import dataclass
from typing import NamedTuple

from emberbox_api.streams import Stream


class Output(NamedTuple):
    stream: Stream
    data: bytes


@dataclass(frozen=True)
class Result:
    exit_code: int
    """As a shell would report it."""
    stdout_bytes: bytes
    stderr_bytes: bytes
    timed_out: bool = False

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


def printable(text: str) -> str:
    """Escape control characters, so that a guest cannot send commands to the user's terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
