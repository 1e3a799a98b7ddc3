"""What the node agent's log gets from the console of a VM that has crashed."""

import pytest

from emberbox_agent.vmm import console

BUG = "[   91.402211] BUG: kernel NULL pointer dereference, address: 0000000000000008"
RIP = "[   91.402305] RIP: 0010:kfree+0x4e/0x120"
PANIC = "[   91.403000] Kernel panic - not syncing: Fatal exception"
SIGNAL = "2027-01-04T12:09:52.123456789 [dev:fc_vcpu 0] Shutting down VM after intercepting signal 7, code 2."


@pytest.mark.parametrize(
    ("lines", "kept"),
    [
        (
            [BUG, "[   91.402400] RAX: 327265746e7568", RIP, PANIC, "[   91.5] Kernel Offset: 0"],
            [BUG, RIP, PANIC],
        ),
        (["TOKEN=hunter2", SIGNAL], [SIGNAL]),
        (["[    3.100000] service[80]: hunter2", "BUG: hunter2", "2027-01-04T12:09:52.1 [INFO] hunter2"], []),
        ([], []),
    ],
)
def test_a_crash_is_told_in_the_kernel_s_and_the_vmm_s_words_alone(lines, kept):
    assert console.crash("\r\n".join(lines).encode()) == " | ".join(kept)
