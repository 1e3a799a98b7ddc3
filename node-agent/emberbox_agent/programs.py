"""Runs other programs. Arguments never pass through a shell."""

import asyncio
import subprocess
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

_STDERR_KEPT = 1 << 16
_MESSAGE_LIMIT = 1500
_WATCH_SECONDS = 0.05
_BLOCKING_SECONDS = 120

Watcher = Callable[[asyncio.subprocess.Process], Awaitable[None]]
"""Called repeatedly while a program runs. If it raises, the program is killed."""


class ProgramError(Exception):
    def __init__(self, program: str | Path, stderr: str) -> None:
        super().__init__(f"{Path(program).name} failed: {stderr[-_MESSAGE_LIMIT:]}")
        self.stderr = stderr


async def run(
    program: str | Path,
    *arguments: str | Path,
    env: Mapping[str, str] | None = None,
    pass_fds: Sequence[int] = (),
    watcher: Watcher | None = None,
) -> bytes:
    """Return the program's output. Cancelling the call kills it."""
    try:
        process = await asyncio.create_subprocess_exec(
            program,
            *arguments,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env=env,
            pass_fds=pass_fds,
            # If the agent dies while a watcher has stopped the program, the kernel ends its orphaned group.
            process_group=0 if watcher else None,
        )
    except OSError as error:
        raise ProgramError(program, str(error)) from error
    assert process.stdout
    assert process.stderr
    finished = asyncio.gather(process.stdout.read(), _tail(process.stderr), process.wait())
    try:
        while not (await asyncio.wait([finished], timeout=_WATCH_SECONDS if watcher else None))[0]:
            assert watcher
            await watcher(process)
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
    output, stderr, status = await finished
    if status:
        raise ProgramError(program, stderr.decode(errors="replace").strip() or f"exit status {status}")
    return output


def run_blocking(program: str, *arguments: str, input: str = "") -> str:
    """Run a short program in this thread's network namespace, blocking until it ends."""
    try:
        result = subprocess.run(
            [program, *arguments], input=input.encode(), capture_output=True, timeout=_BLOCKING_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ProgramError(program, str(error)) from error
    if result.returncode:
        stderr = result.stderr[:_MESSAGE_LIMIT].decode(errors="replace").strip()
        raise ProgramError(program, stderr or f"exit status {result.returncode}")
    return result.stdout.decode(errors="replace")


async def _tail(stream: asyncio.StreamReader) -> bytes:
    """Read to the end and keep only the last bytes, since a program can warn without end."""
    tail = b""
    while chunk := await stream.read(_STDERR_KEPT):
        tail = (tail + chunk)[-_STDERR_KEPT:]
    return tail
