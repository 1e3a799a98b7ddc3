"""What keeps an emulated node going in spite of its emulator."""

import pytest

from tests.support.nodes import PACEMAKER_INTERRUPTS

SECONDS = 4


def test_a_device_keeps_interrupting_it_so_that_a_lost_timer_cannot_stop_it(cluster, node):
    if cluster.config.native:
        pytest.skip("only an emulator loses interrupts")
    count = PACEMAKER_INTERRUPTS
    readings = node.run(f"cat /proc/uptime; {count}; sleep {SECONDS}; {count}; cat /proc/uptime")
    began, before, after, ended = (line.split() for line in readings.splitlines())
    interrupts, seconds = int(after[1]) - int(before[1]), float(ended[0]) - float(began[0])
    # A busy machine delays some. Many more would take the guests' only CPU.
    assert 2 * SECONDS <= interrupts <= 5 * seconds
    assert "SCHED_FIFO" in node.run("chrt -p $(grep -ls '/dev/[h]wrng' /proc/[0-9]*/cmdline | cut -d/ -f3)")
