"""Joining this process's stdin, stdout, stderr and terminal to a process in a sandbox."""

import asyncio
import os
import select
import signal
import termios
import threading
import tty
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress

from emberbox.errors import EmberboxError
from emberbox.output import Result
from emberbox.process import AsyncProcess
from emberbox_api.streams import DATA_LIMIT, Stream

_END_OF_TRANSMISSION = b"\x04"
_INTERRUPT = b"\x03"
_DETACH = b"\x1d"
_INTERRUPTED = 130
_DEFAULT_SIZE = (24, 80)


def size() -> tuple[int, int]:
    for fd in Stream:
        with suppress(OSError):
            if (found := os.get_terminal_size(fd)).lines:
                return found.lines, found.columns
    return _DEFAULT_SIZE


async def join(process: AsyncProcess, stdin: bool, may_detach: bool = False) -> Result:
    loop, has_terminal = asyncio.get_running_loop(), await process.has_terminal()
    is_raw = has_terminal and stdin and os.isatty(Stream.STDIN)
    output_task = asyncio.create_task(_show_output(process))

    async def forward_input(data: bytes) -> None:
        # In raw mode no key sends a signal, so there would be no way to give up on a paused sandbox.
        gives_up = data in (_INTERRUPT, _DETACH) and not await process.is_connected()
        if is_raw and (gives_up or (may_detach and data == _DETACH)):
            output_task.cancel()
        elif data or has_terminal:
            # A terminal's input cannot be closed, so send Ctrl-D.
            await process.write(data or _END_OF_TRANSMISSION)
        else:
            await process.close_stdin()

    with ExitStack() as stack:
        stack.callback(output_task.cancel)
        if has_terminal:
            await process.resize(*size())
            loop.add_signal_handler(signal.SIGWINCH, lambda: loop.create_task(process.resize(*size())))
            stack.callback(loop.remove_signal_handler, signal.SIGWINCH)
        if is_raw:
            stack.enter_context(_raw_mode())
        if stdin:
            # A daemon thread, because a read of stdin cannot be cancelled when the command ends first.
            threading.Thread(target=_read_input, args=(forward_input, loop), daemon=True).start()
        await asyncio.wait([output_task])
    return (
        Result(0 if may_detach else _INTERRUPTED, b"", b"")
        if output_task.cancelled()
        else output_task.result()
    )


async def _show_output(process: AsyncProcess) -> Result:
    async for stream, data in process:
        await asyncio.to_thread(write_all, stream, data)
    return await process.wait()


def _read_input(
    forward_input: Callable[[bytes], Coroutine[None, None, None]], loop: asyncio.AbstractEventLoop
) -> None:
    with suppress(CancelledError, RuntimeError, EmberboxError):
        with suppress(OSError):
            while select.select([Stream.STDIN], [], []) and (data := os.read(Stream.STDIN, DATA_LIMIT)):
                asyncio.run_coroutine_threadsafe(forward_input(data), loop).result()
        asyncio.run_coroutine_threadsafe(forward_input(b""), loop).result()


def write_all(fd: int, data: bytes) -> None:
    while data:
        select.select([], [fd], [])
        data = data[os.write(fd, data) :]


@contextmanager
def _raw_mode() -> Iterator[None]:
    saved = termios.tcgetattr(Stream.STDIN)
    tty.setraw(Stream.STDIN, termios.TCSANOW)
    try:
        yield
    finally:
        termios.tcsetattr(Stream.STDIN, termios.TCSADRAIN, saved)
