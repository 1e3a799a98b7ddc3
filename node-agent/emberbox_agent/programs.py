"""Running other programs. Arguments never pass through a shell."""

import asyncio
import subprocess
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

_STDERR_KEPT = 1 << 16
_COMPLAINT_LIMIT = 1500
_WATCH_SECONDS = 0.05
_BRIEF_SECONDS = 120

Watcher = Callable[[asyncio.subprocess.Process], Awaitable[None]]
"""Called again and again while a program runs. If it raises, the program is killed."""


class ProgramError(Exception):
    def __init__(self, program: str | Path, complaint: str) -> None:
        super().__init__(f"{Path(program).name} failed: {complaint[-_COMPLAINT_LIMIT:]}")
        self.complaint = complaint


async def run(
    program: str | Path,
    *arguments: str | Path,
    env: Mapping[str, str] | None = None,
    pass_fds: Sequence[int] = (),
    umask: int = -1,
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
            umask=umask,
            # If we die while a watcher has it stopped, the kernel ends a group that we leave orphaned.
            process_group=0 if watcher else None,
        )
    except OSError as error:
        raise ProgramError(program, str(error)) from error
    assert process.stdout
    assert process.stderr
    ending = asyncio.gather(process.stdout.read(), _end_of(process.stderr), process.wait())
    try:
        while not (await asyncio.wait([ending], timeout=_WATCH_SECONDS if watcher else None))[0]:
            assert watcher
            await watcher(process)
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
    output, errors, status = await ending
    if status:
        raise ProgramError(program, errors.decode(errors="replace").strip() or f"exit status {status}")
    return output


def run_here(program: str, *arguments: str, input: str = "") -> str:
    """For a brief one that must start in this thread's network namespace. It blocks."""
    try:
        ended = subprocess.run(
            [program, *arguments], input=input.encode(), capture_output=True, timeout=_BRIEF_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ProgramError(program, str(error)) from error
    if ended.returncode:
        complaint = ended.stderr[:_COMPLAINT_LIMIT].decode(errors="replace").strip()
        raise ProgramError(program, complaint or f"exit status {ended.returncode}")
    return ended.stdout.decode(errors="replace")


async def _end_of(stream: asyncio.StreamReader) -> bytes:
    """An image can make umoci warn about each of its files."""
    end = b""
    while piece := await stream.read(_STDERR_KEPT):
        end = (end + piece)[-_STDERR_KEPT:]
    return end
