"""Breaking one step of an agent that runs under `doubles/supervisor.py`."""

import secrets
from contextlib import contextmanager

from tests.support.nodes import EMULATED_CONTROL


def arm(node, mode, step):
    """`step` is a number, or a pattern that the name of a step matches."""
    control = getattr(node, "control", EMULATED_CONTROL)
    plan = f"{mode} {step} $(cat {control}/pid) {secrets.token_hex(4)}"
    node.run(f': >{control}/steps; ln -s "{plan}" {control}/fault')


@contextmanager
def fault(node, mode, step):
    """Yield a list that afterwards holds the steps taken. With `step` 0 none of them fails."""
    control, steps = getattr(node, "control", EMULATED_CONTROL), []
    arm(node, mode, step)
    try:
        yield steps
    finally:
        steps += node.run(f"rm {control}/fault; cat {control}/steps").splitlines()
