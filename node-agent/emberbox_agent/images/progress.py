"""Reports the progress of a pull."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_INTERVAL_SECONDS = 2.0


@contextmanager
def reporting(describe: Callable[[], str], on_progress: Callable[[str], None]) -> Iterator[None]:
    """Poll `describe` and report each change. A quick pull reports nothing."""

    async def report() -> None:
        last = None
        while True:
            await asyncio.sleep(_INTERVAL_SECONDS)
            if (message := describe()) != last:
                on_progress(last := message)

    reporter = asyncio.create_task(report())
    try:
        yield
    finally:
        reporter.cancel()
