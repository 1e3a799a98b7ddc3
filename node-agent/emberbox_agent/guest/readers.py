"""Tracks which client reads which process of a guest, and detaches a process whose reader has gone.

A process blocks until its reader takes its output, and for a while after that reader loses its connection.
It is then detached: it gets SIGHUP if the reader owned it, and otherwise runs on in the background.

After a pause or an agent's restart, no connection is left to show whether a reader is gone or only busy. So a
command whose client was promised all of its output waits much longer, for `OWNER_SECONDS`.
"""

import asyncio
import signal
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from emberbox_agent.guest import process
from emberbox_agent.guest.channel import Channel, GuestError
from emberbox_agent.guest.process import Process, Purpose

READER_LIMIT = 128
LOG_READER_LIMIT = 64
ENDED_LIMIT = 64
"""How many finished background processes keep their output."""
OWNER_SECONDS = 600
"""Longer than a stalled client can keep its connection."""


@dataclass
class Reader:
    owns: bool
    """The process should end when this reader leaves."""
    expected_back: bool = True
    saw_end: bool = False
    replaced: asyncio.Event = field(default_factory=asyncio.Event)


class Readers:
    def __init__(self, channel: Channel, reattach_seconds: float) -> None:
        self._channel = channel
        self._reattach_seconds = reattach_seconds
        self._attached: dict[int, Reader] = {}
        self._detach_timers: dict[int, asyncio.TimerHandle] = {}
        self._detaching: dict[int, asyncio.Task[None]] = {}
        self._write_locks: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()
        self._log_readers = 0
        self._takeover: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def reading(self, id: int, reader: Reader) -> AsyncIterator[Process]:
        if earlier := self._attached.get(id):
            earlier.replaced.set()
        elif len(self._attached) >= READER_LIMIT and Purpose.AGENT.number_of(id) is None:
            raise GuestError(f"{READER_LIMIT} streams are attached to this sandbox, which is the limit")
        if timer := self._detach_timers.pop(id, None):
            timer.cancel()
        self._attached[id] = reader
        try:
            if detaching := self._detaching.get(id):
                await asyncio.wait([detaching])
            yield Process(self._channel, id)
        finally:
            if self._attached.get(id) is reader:
                del self._attached[id]
                if reader.expected_back:
                    self._detach_later(self._reattach_seconds, id, reader)
                else:
                    self._start_detach(id, reader)

    @contextmanager
    def reading_log(self) -> Iterator[None]:
        """Count a log reader. They have their own limit, so that they cannot crowd out other streams."""
        if self._log_readers >= LOG_READER_LIMIT:
            raise GuestError(f"{LOG_READER_LIMIT} clients are reading this sandbox's log, which is the limit")
        self._log_readers += 1
        try:
            yield
        finally:
            self._log_readers -= 1

    def write_lock(self, id: int) -> asyncio.Lock:
        """The lock for unattached writers. Of two writes at one offset, the guest would drop one."""
        return self._write_locks.setdefault(id, asyncio.Lock())

    def take_over(self, expected_back: bool) -> None:
        """Adopt the processes whose readers were connected to another VM or an earlier agent. Runs once."""
        if not self._takeover:
            self._takeover = _in_background(self._detach_absent(expected_back))

    async def _detach_absent(self, expected_back: bool) -> None:
        await asyncio.sleep(delay := self._reattach_seconds if expected_back else 0)
        for each in await process.list_all(self._channel):
            if not self._is_unattended(each.id) or Purpose.COMMAND.number_of(each.id) is not None:
                continue
            reader = Reader(owns=Purpose.EXEC.number_of(each.id) is None)
            if expected_back and each.owned and not reader.owns:
                self._detach_later(OWNER_SECONDS - delay, each.id, reader)
            else:
                await self._start_detach(each.id, reader)

    def _detach_later(self, delay: float, id: int, reader: Reader) -> None:
        self._detach_timers[id] = asyncio.get_running_loop().call_later(delay, self._start_detach, id, reader)

    def _is_unattended(self, id: int) -> bool:
        return not any(id in table for table in (self._attached, self._detach_timers, self._detaching))

    def _start_detach(self, id: int, reader: Reader) -> asyncio.Task[None]:
        self._detach_timers.pop(id, None)
        detaching = self._detaching[id] = _in_background(self._detach(Process(self._channel, id), reader))
        detaching.add_done_callback(lambda _: self._detaching.pop(id, None))
        return detaching

    async def _detach(self, target: Process, reader: Reader) -> None:
        if reader.owns and not reader.saw_end:
            await target.signal(signal.SIGHUP)
        if reader.owns or reader.saw_end:
            await target.release()
            return
        await target.set_backpressure(False)
        ended = [
            each.id
            for each in await process.list_all(self._channel)
            if each.ended and Purpose.EXEC.number_of(each.id) is not None
        ]
        for id in filter(self._is_unattended, ended[:-ENDED_LIMIT]):
            await Process(self._channel, id).release()


def _in_background(work: Coroutine[None, None, None]) -> asyncio.Task[None]:
    """Run in the background, and ignore a process or a VM that has already gone."""

    async def run() -> None:
        with suppress(GuestError):
            await work

    return asyncio.create_task(run())
