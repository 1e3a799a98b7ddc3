"""The agent's last word on CPU and memory, and what it does for a deadline."""

import pytest

from emberbox.errors import EmberboxError
from emberbox_api.sandbox import Hold, Phase, State
from emberbox_api.status import Reason

EXPIRED = Hold(reason=Reason.EXPIRED, state=State.PAUSED)


@pytest.mark.parametrize(
    ("capacity", "lack"),
    [
        ({"cpu": 1, "cpuOvercommit": 2}, "1 of the node's 2 CPUs"),
        ({"cpu": 9, "memory": "2Mi", "memoryOvercommit": 2.5}, "of memory"),
    ],
)
def test_only_what_fits_runs_and_the_next_starts_when_there_is_room(agent, capacity, lack):
    # With no retries to speak of, only the news of room can start it.
    settings = {"capacity": capacity, "timeouts": {"handshake": 0.5, "firstRetry": 600, "longestRetry": 600}}
    agent.restart(**settings)
    first, second = agent.sandbox(), agent.sandbox()
    agent.restart(**settings)
    third = agent.request_sandbox()
    waiting = agent.problem(third, Reason.UNSCHEDULABLE)
    assert (lack in waiting.problem.message, waiting.phase, len(agent.node.vmm_pids())) == (
        True,
        Phase.PENDING,
        2,
    )

    assert agent.change(first, State.PAUSED).load.cpu == 0
    agent.settle(third)
    assert (
        agent.problem(agent.request_change(first, state=State.RUNNING), Reason.UNSCHEDULABLE).phase
        is Phase.PAUSED
    )
    agent.delete(second)
    assert agent.settle(first).phase is Phase.RUNNING


@pytest.mark.parametrize("cause", ["quota", "snapshot"])
def test_an_expired_sandbox_that_cannot_be_paused_is_frozen_until_it_is_woken(agent, cause):
    if cause == "quota":
        agent.restart(quotas={"keepFree": "1000Ti"})
    else:
        (agent.node.vmm_faults / "snapshot").touch()
    dev = agent.sandbox()
    agent.guest(dev).remember("value", "kept")
    agent.wait(agent.request_change(dev, hold=EXPIRED), lambda seen: seen.frozen)
    with pytest.raises(EmberboxError):
        agent.guest(dev).recall("value")
    agent.settle(agent.request_change(dev, hold=None))
    assert agent.guest(dev).recall("value") == "kept"

    agent.wait(agent.request_change(dev, hold=EXPIRED), lambda seen: seen.frozen)
    (agent.node.vmm_faults / "snapshot").unlink(missing_ok=True)
    agent.restart(quotas={"keepFree": "64Mi"})
    assert agent.settle(dev).phase is Phase.PAUSED
    agent.settle(agent.request_change(dev, hold=None))
    assert agent.guest(dev).recall("value") == "kept"


def test_a_failing_hook_does_not_put_off_an_expiry(agent):
    dev = agent.sandbox(guest={"hooks": {"beforeCapture": ["exit", "1"]}})
    seen = agent.settle(agent.request_change(dev, hold=EXPIRED))
    assert (seen.phase, seen.held_back) == (Phase.PAUSED, True)
