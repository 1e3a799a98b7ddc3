"""A build's log. It is a file of JSON lines in the cache, so that it outlasts the builder."""

import asyncio
import itertools
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime

from pydantic import ValidationError

from emberbox_agent.builds.cache import CONTENT, BuildCache
from emberbox_api.sizes import MIB
from emberbox_api.steps import LogEntry, LogPage

_OUTPUT_LIMIT = 4 * MIB
_CUT = "The log is full, so further output is left out."
_PAGE_LIMIT = 1000
_WAIT_SECONDS = 1


def name_of(uid: str) -> str:
    return f"log-{uid}"


class BuildLogs:
    def __init__(self, cache: BuildCache) -> None:
        self._cache = cache
        self._grown: dict[str, asyncio.Event] = {}

    async def add(self, namespace: str, uid: str, lines: Iterable[str], is_output: bool = False) -> None:
        """Nothing is flushed, and a full disk only costs the log."""
        now = datetime.now(UTC)
        if entries := [LogEntry(time=now, text=each, is_output=is_output) for each in lines]:
            with suppress(OSError):
                await asyncio.to_thread(self._append, namespace, uid, entries)
            if grown := self._grown.pop(uid, None):
                grown.set()

    async def read(self, namespace: str, uid: str, offset: int, wait: bool) -> LogPage:
        grown = self._grown.setdefault(uid, asyncio.Event())
        try:
            if (page := await asyncio.to_thread(self._page, namespace, uid, offset)).entries or not wait:
                return page
            await asyncio.wait_for(grown.wait(), _WAIT_SECONDS)
            return await asyncio.to_thread(self._page, namespace, uid, offset)
        except TimeoutError:
            return LogPage()
        finally:
            self._grown.pop(uid, None)

    def _append(self, namespace: str, uid: str, entries: list[LogEntry]) -> None:
        directory = self._cache.directory(namespace, name_of(uid))
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (directory / CONTENT).open("ab") as file:
            for entry in entries:
                if entry.is_output and file.tell() >= _OUTPUT_LIMIT:
                    return
                was_below = file.tell() < _OUTPUT_LIMIT
                file.write(_line(entry))
                if was_below and file.tell() >= _OUTPUT_LIMIT:
                    file.write(_line(LogEntry(time=entry.time, text=_CUT)))

    def _page(self, namespace: str, uid: str, offset: int) -> LogPage:
        entries = []
        # The last line may be half written.
        with suppress(FileNotFoundError, ValidationError):
            path = self._cache.directory(namespace, name_of(uid)) / CONTENT
            with path.open("rb") as file:
                for line in itertools.islice(file, offset, offset + _PAGE_LIMIT):
                    entries.append(LogEntry.model_validate_json(line))
        return LogPage(entries=entries)


def _line(entry: LogEntry) -> bytes:
    return entry.model_dump_json(exclude_defaults=True).encode() + b"\n"
