"""The wait before a snapshot. A guest is frozen during it, so it has to end."""

import asyncio
import errno
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest

from emberbox_agent.vmm import interrupts
from emberbox_agent.vmm.api import VmmError


def test_a_cpu_that_runs_no_work_fails_the_snapshot_in_time(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(interrupts, "flush_work_queues", released.wait)
    try:
        with pytest.raises(VmmError, match=r"no work of its kernel for 0\.05 s"):
            asyncio.run(interrupts.wait_until_injected(0.05))
    finally:
        released.set()


def test_an_old_kernel_s_negative_counter_is_no_failure_and_a_refusal_is(monkeypatch):
    errors = [OSError(errno.EINVAL, "negative"), OSError(errno.EACCES, "refused")]
    monkeypatch.setattr(Path, "read_bytes", Mock(side_effect=errors))
    interrupts.flush_work_queues()
    with pytest.raises(PermissionError):
        interrupts.flush_work_queues()
