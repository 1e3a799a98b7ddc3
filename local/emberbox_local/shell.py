"""Telling the user what is happening, running programs, and waiting for them."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console

_console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)

# Debian keeps these from the PATH of anyone but root.
SEARCH_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"


class LocalError(Exception):
    """An error whose message is shown to the user, with no traceback."""


def say(message: str, style: str | None = None) -> None:
    _console.print(message, style=style)


@contextmanager
def step(title: str) -> Iterator[None]:
    began = time.monotonic()
    if not _console.is_terminal:
        say(f"{title}...")
    with _console.status(title):
        yield
    say(f"{title}: done in {time.monotonic() - began:.0f} s")


def run(
    *command: str | Path, input: bytes = b"", cwd: Path | None = None, env: Mapping[str, str] | None = None
) -> bytes:
    """Run a program and return its output. An interrupt kills it and its children."""
    pipe, environment = subprocess.PIPE, os.environ | {"PATH": SEARCH_PATH, **(env or {})}
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=pipe, cwd=cwd, env=environment, start_new_session=True
    ) as process:
        try:
            output, errors = process.communicate(input)
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    if process.returncode:
        cause = _cause(process.returncode, errors or output)
        raise LocalError(f"{Path(command[0]).name} failed: {cause}")
    return output


def run_as_root(*command: str | Path) -> str:
    """Run a program as root, in the foreground, where sudo can ask for a password."""
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    result = subprocess.run([*sudo, *command], stdin=subprocess.DEVNULL, capture_output=True)
    if result.returncode:
        cause = _cause(result.returncode, result.stderr or result.stdout)
        raise LocalError(f"{Path(command[0]).name} failed as root: {cause}")
    return result.stdout.decode()


def _cause(code: int, printed: bytes) -> str:
    said = printed[-2000:].decode(errors="replace").strip()
    if code < 0:
        return f"it was ended by signal {-code} ({signal.strsignal(-code)})\n{said}".strip()
    return said or f"it exited with {code}"


def wait_until(what: str, condition: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise LocalError(f"gave up waiting for {what} after {seconds:g} s")
        time.sleep(0.2)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ignore signals during a clean-up, which a second Ctrl-C would leave half done."""
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = [signal.signal(number, lambda *_: say("Still cleaning up; one moment.")) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, handlers, strict=True):
            signal.signal(number, handler)
