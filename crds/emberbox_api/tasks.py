"""Background tasks that a server cannot do without."""

import asyncio
import logging
import os
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

log = logging.getLogger(__name__)


@contextmanager
def supervised(name: str, work: Coroutine[Any, Any, None]) -> Iterator[None]:
    """Run `work` until the block ends. If it ends first, in any way, the process exits with 1.

    There is no clean-up, which could hang, or let an operator act beside the new holder of its Lease.
    """

    def exit_process(task: "asyncio.Task[None]") -> None:
        error = None if task.cancelled() else task.exception()
        log.critical("exiting, since %s has ended: %s", name, error or "it was stopped", exc_info=error)
        os._exit(1)

    task = asyncio.create_task(work, name=name)
    task.add_done_callback(exit_process)
    try:
        yield
    finally:
        task.remove_done_callback(exit_process)
        task.cancel()
