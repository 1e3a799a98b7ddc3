"""What keeps an emulated node going in spite of its emulator."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.support.nodes import PACEMAKER_INTERRUPTS

SECONDS = 4
# What Firecracker does to restore a checkpoint whose TSC rate is 1% lower.
SLOW_THE_TSC = """
import fcntl, os
CREATE_VM, CREATE_VCPU, SET_TSC_KHZ, GET_TSC_KHZ = 0xAE01, 0xAE41, 0xAEA2, 0xAEA3
vcpu = fcntl.ioctl(fcntl.ioctl(os.open("/dev/kvm", os.O_RDWR), CREATE_VM), CREATE_VCPU)
print(rate := fcntl.ioctl(vcpu, GET_TSC_KHZ))
fcntl.ioctl(vcpu, SET_TSC_KHZ, rate * 99 // 100)
"""


@pytest.fixture(autouse=True)
def _only_emulated(cluster):
    if cluster.config.native:
        pytest.skip("the node is not emulated")


def test_guests_get_the_final_tsc_rate_and_may_bring_a_lower_one(node):
    rate = int(node.run(f"{Path(sys.executable).resolve()} -S -c {shlex.quote(SLOW_THE_TSC)}"))
    *_, measured = re.findall(r"tsc: .* ([\d.]+) MHz", node.run("dmesg"))
    assert rate == int(measured.replace(".", ""))


def test_a_device_keeps_interrupting_it_so_that_a_lost_timer_cannot_stop_it(node):
    count = PACEMAKER_INTERRUPTS
    readings = node.run(f"cat /proc/uptime; {count}; sleep {SECONDS}; {count}; cat /proc/uptime")
    began, before, after, ended = (line.split() for line in readings.splitlines())
    interrupts, seconds = int(after[1]) - int(before[1]), float(ended[0]) - float(began[0])
    # A busy machine delays some. Many more would take the guests' only CPU.
    assert 2 * SECONDS <= interrupts <= 5 * seconds
    assert "SCHED_FIFO" in node.run("chrt -p $(grep -ls '/dev/[h]wrng' /proc/[0-9]*/cmdline | cut -d/ -f3)")
