"""Keeps a snapshot from losing a device's last interrupt, for which the restored guest would wait for ever.

KVM injects it from a work item of the host's kernel, and Firecracker saves the VM without waiting for that.
"""

import asyncio
import errno
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from emberbox_agent.vmm.api import VmmError

# The guest is frozen meanwhile, so this must not queue behind other threads' hashing.
_threads = ThreadPoolExecutor()


async def wait_until_injected(timeout: float) -> None:
    try:
        await asyncio.wait_for(asyncio.wrap_future(_threads.submit(flush_work_queues)), timeout)
    except TimeoutError:
        raise VmmError(f"a CPU of the node has run no work of its kernel for {timeout:g} s") from None


def flush_work_queues() -> None:
    """No call exists for this. But a read of this file queues work on each CPU, and waits for it."""
    try:
        Path("/proc/sys/vm/stat_refresh").read_bytes()
    except OSError as error:
        # Before Linux 5.13, it then reports a negative counter so.
        if error.errno != errno.EINVAL:
            raise
