"""What keeps an emulated node going in spite of its emulator."""

import pytest

SECONDS = 4


def test_a_device_keeps_interrupting_it_so_that_a_lost_timer_cannot_stop_it(cluster, node):
    if cluster.shape.native:
        pytest.skip("only an emulator loses interrupts")
    count = "grep -- $(basename /sys/bus/virtio/drivers/virtio_rng/virtio*)-input /proc/interrupts"
    readings = node.run(f"cat /proc/uptime; {count}; sleep {SECONDS}; {count}; cat /proc/uptime")
    began, before, after, ended = (line.split() for line in readings.splitlines())
    interrupts, seconds = int(after[1]) - int(before[1]), float(ended[0]) - float(began[0])
    # Many more would take the guests' only CPU.
    assert SECONDS <= interrupts <= 5 * seconds
