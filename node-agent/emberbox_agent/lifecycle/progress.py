"""What a worker is doing or waiting for, as a sentence for the object's conditions."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from emberbox_api.sizes import from_bytes

CAPTURE = "its capture for a copy"

_SHARE_SECONDS = 2


class Progress:
    def __init__(self, quiet_seconds: float, on_change: Callable[[], None]) -> None:
        self._quiet_seconds = quiet_seconds
        self._on_change = on_change
        self._shown = ""
        self._long_waits: list[str] = []

    def __str__(self) -> str:
        return self._shown or (f"It is waiting for {self._long_waits[-1]}." if self._long_waits else "")

    def has_waited_long_for(self, what: str) -> bool:
        return what in self._long_waits

    def show(self, sentence: str) -> None:
        self._shown = sentence
        self._on_change()

    @contextmanager
    def showing(self, sentence: str) -> Iterator[None]:
        self.show(sentence)
        try:
            yield
        finally:
            self.show("")

    @contextmanager
    def waiting_for(self, what: str) -> Iterator[None]:
        """Report this wait if it lasts. A short one costs no write to the API server."""

        def report() -> None:
            self._long_waits.append(what)
            self._on_change()

        timer = asyncio.get_running_loop().call_later(self._quiet_seconds, report)
        try:
            yield
        finally:
            timer.cancel()
            if what in self._long_waits:
                self._long_waits.remove(what)
                self._on_change()


def share_of(size: int, show: Callable[[str], None]) -> Callable[[int], None]:
    """Return a function that any thread can tell of further bytes. Now and then, the loop calls `show`."""
    loop, done, shown_at = asyncio.get_running_loop(), 0, time.monotonic()

    def on_progress(count: int) -> None:
        nonlocal done, shown_at
        done += count
        if time.monotonic() - shown_at >= _SHARE_SECONDS:
            shown_at = time.monotonic()
            loop.call_soon_threadsafe(show, f"{min(done / size, 1):.0%} of {from_bytes(size)}")

    return on_progress
