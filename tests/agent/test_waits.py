"""No wait is silent."""

from emberbox_api.workload import GuestSpec
from tests.doubles.node import TIMEOUTS


def test_a_long_wait_says_what_it_is_for(agent):
    agent.restart(timeouts=TIMEOUTS | {"quiet": 0.3})
    env = [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "a", "key": "b"}}}]
    uid = agent.request_sandbox(guest={"env": env})
    seen = agent.wait(uid, lambda seen: "operator" in seen.progress)
    assert seen.progress == "It is waiting for the operator to send the values of its env."
    assert agent.settle(agent.request_change(uid, guest=GuestSpec())).progress == ""
