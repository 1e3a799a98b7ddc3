"""A capture here reserves 2 MiB of RAM, what the disk holds, and 64 MiB to spare."""

import asyncio
import json
import re

import pytest

from emberbox_api.names import Kind
from emberbox_api.sandbox import State
from emberbox_node.wire import RequestedSize
from tests.doubles.node import TIMEOUTS

pytestmark = pytest.mark.usefixtures("pulled_image")

# So that only being woken, and no timer, can explain a refusal that clears.
NO_RETRIES = TIMEOUTS | {"firstRetry": 600, "longestRetry": 600}


def limit(agent, **quotas):
    agent.restart(quotas={"keepFree": "1Mi", **quotas}, timeouts=NO_RETRIES)


@pytest.fixture
def roomy(agent):
    """Sandboxes whose checkpoints take more than the MiB that limits are rounded to."""

    def make(**options):
        uid = agent.sandbox(**options)
        with (agent.node.store / "sandboxes" / uid / "disk.ext4").open("r+b") as disk:
            disk.seek(20 << 20)
            disk.write(b"x" * (3 << 20))
        return uid

    return make


@pytest.mark.parametrize(
    ("quota", "whose"), [("nodeCheckpoints", "the node"), ("namespaceCheckpoints", "namespace default")]
)
def test_a_refused_pause_runs_on_gives_the_numbers_and_clears(agent, roomy, quota, whose):
    limit(agent, **{quota: "71Mi"})
    first, second = roomy(), roomy()
    agent.guest(second).remember("value", "kept")
    agent.change(first, State.PAUSED)
    seen = agent.problem(agent.request_change(second, state=State.PAUSED), "QuotaExceeded")
    assert (seen.phase, seen.problem.stalled) == ("Running", False)
    assert re.search(
        rf"needs room for 69\.\dMi, and checkpoints take 3\.\dMi of the 71Mi that {whose}",
        seen.problem.message,
    )
    assert agent.guest(second).recall("value") == "kept"
    agent.delete(first)
    assert agent.settle(second).phase == "Paused"


def test_one_namespace_does_not_use_up_another_s(agent, roomy):
    limit(agent, namespaceCheckpoints="71Mi")
    for namespace in ("one", "other"):
        agent.change(roomy(namespace=namespace), State.PAUSED)


def test_of_pauses_that_race_for_one_place_one_passes(agent, roomy):
    limit(agent, nodeCheckpoints="71Mi")
    uids = [roomy() for _ in range(4)]

    async def pause_all():
        await asyncio.gather(*(agent.operator.put(Kind.SANDBOX, agent.desired[uid]) for uid in uids))

    for uid in uids:
        agent.desired[uid] = agent.desired[uid].model_copy(update={"revision": 2, "state": State.PAUSED})
    agent.call(pause_all())
    phases = [agent.wait(uid, lambda seen: seen.settled or seen.problem).phase for uid in uids]
    assert sorted(phases) == ["Paused", "Running", "Running", "Running"]


def test_many_holders_of_one_checkpoint_are_charged_once(agent, roomy):
    limit(agent, nodeCheckpoints="74Mi")
    source, other = roomy(), roomy()
    agent.change(source, State.PAUSED)
    for _ in range(3):
        agent.pin(source)
    agent.change(other, State.PAUSED)


def test_free_space_is_kept_free(agent):
    limit(agent, keepFree="1000Ti")
    uid = agent.sandbox()
    assert (
        "free and must keep 1000Ti free"
        in agent.problem(agent.request_pin(uid), "QuotaExceeded").problem.message
    )


def test_a_reservation_is_on_disk_before_the_freeze(agent, node):
    uid = agent.sandbox()
    with agent.fault("kill", 0) as steps:
        agent.change(uid, State.PAUSED)
    agent.change(uid, State.RUNNING)
    freeze = next(number for number, step in enumerate(steps, start=1) if step.startswith("PATCH /vm"))
    (node.control / "hold").touch()
    agent.send_and_die_at(freeze, uid, State.PAUSED)
    record = json.loads((node.store / "sandboxes" / uid / "record.json").read_text())
    (node.control / "hold").unlink()
    assert (record["life"], record["baselineKnown"], record["reservedBytes"] > 66 << 20) == (
        "Running",
        False,
        True,
    )
    agent.settle(uid)


def test_writable_disks_are_capped_with_stopped_ones_counted(agent):
    limit(agent, writableDisks="128Mi")
    stopped, running = agent.sandbox(State.STOPPED), agent.sandbox()
    waiting = [agent.request_sandbox(), agent.request_sandbox(sandbox=running)]
    for uid in waiting:
        assert "other disks take 128Mi of the 128Mi" in agent.problem(uid, "QuotaExceeded").problem.message
    agent.problem(
        agent.request_change(stopped, state=State.RUNNING, size=RequestedSize(disk_mib=65)), "QuotaExceeded"
    )
    agent.delete(waiting[0], stopped)
    assert agent.settle(waiting[1]).phase == "Running"


def test_the_checkpoint_that_a_pause_replaces_is_not_held_against_it(agent, roomy):
    limit(agent, nodeCheckpoints="71Mi")
    uid = roomy()
    for state in (State.PAUSED, State.RUNNING, State.PAUSED):
        assert agent.change(uid, state).phase == state


def test_the_quota_never_refuses_the_pause_of_a_namespace_s_only_sandbox(agent, roomy):
    limit(agent, namespaceCheckpoints="2Mi", nodeCheckpoints="2Mi")
    agent.sandbox(State.STOPPED)
    uid = roomy()
    for state in (State.PAUSED, State.RUNNING, State.PAUSED):
        assert agent.change(uid, state).phase == state
    refused = agent.problem(agent.request_pin(uid), "QuotaExceeded")
    assert "namespace default may use 2Mi" in refused.problem.message
