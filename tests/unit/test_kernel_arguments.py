"""The agent's setting `guestKernelArguments`."""

import pytest
from pydantic import ValidationError

from emberbox_agent.settings import Settings
from emberbox_agent.vmm.api import command_line

PATHS = dict.fromkeys(("data", "identity", "firecracker", "guestKernel"), "/")


def checked(arguments):
    return Settings.model_validate(PATHS | {"guestKernelArguments": arguments}).guest_kernel_arguments


def test_they_go_to_the_kernel_and_not_to_the_init():
    kernel, init = command_line(checked(["nosmt", "lsm=landlock,bpf"])).split(" -- ")
    assert (kernel.split()[-2:], init) == (["nosmt", "lsm=landlock,bpf"], command_line([]).split(" -- ")[1])


@pytest.mark.parametrize(
    "arguments", [["--"], ["a -- b"], ['a="'], ["a\n"], ["a=é"], [""], ["a" * 65], ["a"] * 17]
)
def test_none_can_break_the_command_line(arguments):
    with pytest.raises(ValidationError, match="guestKernelArguments"):
        checked(arguments)
