"""Who reads which process of one guest, and what becomes of a process when its reader has gone.

A process waits for its reader, and for a while for one that has lost its connection. After that it must not
block for ever: it is hung up on if the reader owned it, and otherwise runs on in the background.

After a pause or under a new agent, no connection is left to show whether a reader is gone or only busy. So a
command whose client was promised all of its output waits much longer then.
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
ONLOOKER_LIMIT = 64
ENDED_LIMIT = 64
"""How many background processes that have ended keep their output."""
OWNER_SECONDS = 600
"""That longer wait. A client that has stalled keeps its connection for less."""


@dataclass
class Reader:
    owns: bool
    expected_back: bool = True
    saw_end: bool = False
    replaced: asyncio.Event = field(default_factory=asyncio.Event)


class Readers:
    def __init__(self, channel: Channel, patience: float) -> None:
        self._channel = channel
        self._patience = patience
        self._present: dict[int, Reader] = {}
        self._awaited: dict[int, asyncio.TimerHandle] = {}
        self._partings: dict[int, asyncio.Task[None]] = {}
        self._writers: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()
        self._onlookers = 0
        self._takeover: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def reading(self, id: int, reader: Reader) -> AsyncIterator[Process]:
        if earlier := self._present.get(id):
            earlier.replaced.set()
        elif len(self._present) >= READER_LIMIT and Purpose.CHORE.number_of(id) is None:
            raise GuestError(f"{READER_LIMIT} streams are attached to this sandbox, which is the limit")
        if timer := self._awaited.pop(id, None):
            timer.cancel()
        self._present[id] = reader
        try:
            if parting := self._partings.get(id):
                await asyncio.wait([parting])
            yield Process(self._channel, id)
        finally:
            if self._present.get(id) is reader:
                del self._present[id]
                if reader.expected_back:
                    self._part_later(self._patience, id, reader)
                else:
                    self._part(id, reader)

    @contextmanager
    def looking_on(self) -> Iterator[None]:
        """Those who may only read logs have a limit of their own, so that they cannot crowd out the rest."""
        if self._onlookers >= ONLOOKER_LIMIT:
            raise GuestError(f"{ONLOOKER_LIMIT} clients are reading this sandbox's log, which is the limit")
        self._onlookers += 1
        try:
            yield
        finally:
            self._onlookers -= 1

    def turn_to_write(self, id: int) -> asyncio.Lock:
        """For those who write without reading. Of two writes at one offset, the guest would drop one."""
        return self._writers.setdefault(id, asyncio.Lock())

    def take_over(self, expected_back: bool) -> None:
        """Once: for the processes whose readers were connected to another VM, or to an earlier agent."""
        if not self._takeover:
            self._takeover = _quietly(self._part_with_absent(expected_back))

    async def _part_with_absent(self, expected_back: bool) -> None:
        await asyncio.sleep(delay := self._patience if expected_back else 0)
        for each in await process.list_all(self._channel):
            if not self._is_unread(each.id) or Purpose.COMMAND.number_of(each.id) is not None:
                continue
            reader = Reader(owns=Purpose.EXEC.number_of(each.id) is None)
            if expected_back and each.owned and not reader.owns:
                self._part_later(OWNER_SECONDS - delay, each.id, reader)
            else:
                await self._part(each.id, reader)

    def _part_later(self, delay: float, id: int, reader: Reader) -> None:
        self._awaited[id] = asyncio.get_running_loop().call_later(delay, self._part, id, reader)

    def _is_unread(self, id: int) -> bool:
        return not any(id in table for table in (self._present, self._awaited, self._partings))

    def _part(self, id: int, reader: Reader) -> asyncio.Task[None]:
        self._awaited.pop(id, None)
        parting = self._partings[id] = _quietly(self._let_go(Process(self._channel, id), reader))
        parting.add_done_callback(lambda _: self._partings.pop(id, None))
        return parting

    async def _let_go(self, left: Process, reader: Reader) -> None:
        if reader.owns and not reader.saw_end:
            await left.signal(signal.SIGHUP)
        if reader.owns or reader.saw_end:
            await left.release()
            return
        await left.hold(False)
        ended = [
            each.id
            for each in await process.list_all(self._channel)
            if each.ended and Purpose.EXEC.number_of(each.id) is not None
        ]
        for id in filter(self._is_unread, ended[:-ENDED_LIMIT]):
            await Process(self._channel, id).release()


def _quietly(work: Coroutine[None, None, None]) -> asyncio.Task[None]:
    """The process may be gone, or the whole VM, and then there is nothing to do."""

    async def run() -> None:
        with suppress(GuestError):
            await work

    return asyncio.create_task(run())
