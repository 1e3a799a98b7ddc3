"""What to run in a guest."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from emberbox_agent.guest.accounts import ROOT, Account
from emberbox_api.streams import TerminalSize

_ARGUMENT_LIMIT = (128 << 10) - 1
"""The kernel's limit on one argument, in bytes."""
_PIECE_CHARACTERS = _ARGUMENT_LIMIT // 4
_SHELLS = ("sh", "ash", "bash", "dash", "ksh", "zsh")
_OPTIONS_BEFORE_A_SCRIPT = re.compile(r"([-+][a-zA-Z]*o \w+ |[-+][-\w]+ )*-[a-z]*c[a-z]*")


@dataclass(frozen=True)
class Program:
    argv: Sequence[str]
    account: Account = ROOT
    directory: str = "/"
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    make_directory: bool = False
    stdin: bool = False
    terminal: TerminalSize | None = None
    timeout_seconds: float | None = None


def split_long_script(argv: Sequence[str]) -> Sequence[str]:
    """Split a shell script that is too long for one argument into several, which the shell joins again.

    The script keeps its stdin, its arguments and its line numbers, and needs no file."""
    at = next((at for at, each in enumerate(argv) if len(each.encode()) > _ARGUMENT_LIMIT), 0)
    options = " ".join(argv[1:at])
    if posixpath.basename(argv[0]) not in _SHELLS or not _OPTIONS_BEFORE_A_SCRIPT.fullmatch(options):
        return argv
    script, (name, *arguments) = argv[at], argv[at + 1 :] or argv[:1]
    pieces = [script[start : start + _PIECE_CHARACTERS] for start in range(0, len(script), _PIECE_CHARACTERS)]
    joined = "".join(f"${{{number + 1}}}" for number in range(len(pieces)))
    return [*argv[:at], f'eval "shift {len(pieces)};{joined}"', name, *pieces, *arguments]
