"""The end of the command's output and the console, which outlast their VM and a power cut."""

import asyncio
from contextlib import suppress
from pathlib import Path

from emberbox_agent.guest.channel import GuestError, GuestTimeoutError
from emberbox_agent.guest.process import Process
from emberbox_agent.guest.protocol import CHUNK_LIMIT, KEPT_OUTPUT, Until
from emberbox_agent.store import durable

_SHORTEST_REST, _LONGEST_REST = 0.02, 1.0
_SAVE_SECONDS = 10
"""The longest that a running command's output is only in memory."""


class LastWords:
    def __init__(self, directory: Path) -> None:
        self._paths = {True: directory / "console.log", False: directory / "command.log"}
        self._output, self._offset = bytearray(), 0
        self.previous: bytes | None = None
        """Of the run before the last restart."""
        self._following: asyncio.Task[None] | None = None
        self._is_unsaved = False
        self._save_later: asyncio.Task[None] | None = None
        self._writing = asyncio.Lock()

    def follow(self, command: Process) -> None:
        """A guest that crashes cannot be asked afterwards."""
        self._following = self._following or asyncio.create_task(self._follow(command))

    def begin_again(self) -> None:
        """For the next run of the command, after `catch_up` with the last."""
        self.previous = bytes(self._output)
        self._reset()
        self._note_change()

    async def catch_up(self, command: Process) -> None:
        with suppress(GuestError):
            for _ in range(KEPT_OUTPUT // CHUNK_LIMIT):
                await self._read(command, Until.NOW)

    async def end(self, console: bytes, is_wanted: bool) -> None:
        """For when the VM ends. Nothing is being written once this has returned."""
        async with self._writing:
            if self._save_later:
                self._save_later.cancel()
            contents = {True: console} if console else {}
            contents |= {False: bytes(self._output)} if self._is_unsaved else {}
            self._reset()
            self._is_unsaved, self._save_later = False, None
            if is_wanted:
                await asyncio.gather(*(self._write(*each) for each in contents.items()))

    def saved(self, is_console: bool) -> bytes:
        with suppress(FileNotFoundError):
            return durable.read(self._paths[is_console])
        return b""

    def forget(self) -> None:
        for path in filter(Path.exists, self._paths.values()):
            path.unlink()

    def _reset(self) -> None:
        if self._following:
            self._following.cancel()
        self._output, self._offset, self._following = bytearray(), 0, None

    def _note_change(self) -> None:
        self._is_unsaved = True
        self._save_later = self._save_later or asyncio.create_task(self._save_while_changing())

    async def _save_while_changing(self) -> None:
        while self._is_unsaved:
            await asyncio.sleep(_SAVE_SECONDS)
            async with self._writing:
                self._is_unsaved = False
                if not await self._write(False, bytes(self._output)):
                    self._is_unsaved = True
        self._save_later = None

    async def _write(self, is_console: bool, content: bytes) -> bool:
        """Return whether that worked. A full disk only costs the logs."""
        with suppress(OSError):
            await asyncio.to_thread(durable.write, self._paths[is_console], content)
            return True
        return False

    async def _follow(self, command: Process) -> None:
        """A command that prints all the time is read once a second, and a quiet one at once."""
        loop, rest = asyncio.get_running_loop(), _SHORTEST_REST
        with suppress(GuestError):
            while True:
                asked_at = loop.time()
                with suppress(GuestTimeoutError):
                    if await self._read(command, Until.OUTPUT_OR_END):
                        return
                is_busy = loop.time() - asked_at < _LONGEST_REST
                await asyncio.sleep(rest := min(2 * rest, _LONGEST_REST) if is_busy else _SHORTEST_REST)

    async def _read(self, command: Process, until: Until) -> bool:
        """Return whether that was all."""
        output = await command.read(until, (self._offset, 0))
        # Another read may have overtaken this one.
        self._output += output.data[0][max(self._offset - output.offsets[0], 0) :]
        self._offset = max(self._offset, output.offsets[0] + len(output.data[0]))
        del self._output[:-KEPT_OUTPUT]
        if output.data[0]:
            self._note_change()
        return bool(output.ended)
