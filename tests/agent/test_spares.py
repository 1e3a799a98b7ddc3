"""VMMs that are started ahead of time."""

import itertools
import os
import signal

import pytest

from emberbox_api.sandbox import State
from tests.faults import Subject
from tests.support.nodes import spares
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def renew(agent, node):
    """Yield a function that starts an agent with one spare, which is not replaced."""

    def renew():
        agent.restart(spares={"count": 1, "delay": 3600})
        eventually(lambda: "spare VMM is ready" in node.daemon.log.read_text().rpartition("new VMs use")[2])

    yield renew
    agent.restart(spares={"count": 0})


def test_a_pause_and_a_resume_spawn_no_process(agent, node, renew):
    subject = Subject(agent)
    subject.advance()
    renew()
    with agent.fault("kill", 0) as steps:
        agent.change(subject.uid, State.PAUSED)
        agent.change(subject.uid, State.RUNNING)
    assert [step for step in steps if "Popen" in step] == []
    assert any(step.startswith("PUT /snapshot/load") for step in steps)
    (vmm,) = node.vmm_pids()
    agent.restart()
    subject.assert_whole()
    assert vmm in node.vmm_pids()


def resume_into_spare(subject, renew, mode, number):
    """Break the resume at that step, check what comes of it, and return its steps."""
    agent, node = subject.agent, subject.agent.node
    subject.advance()
    agent.change(subject.uid, State.PAUSED)
    renew()
    with agent.fault(mode, number) as steps:
        agent.change(subject.uid, State.RUNNING)
    subject.assert_whole()
    assert len(list(node.store.glob("jails/firecracker/*"))) - len(spares(node)) == 1
    return steps


def test_the_agent_can_die_just_before_and_just_after_it_claims_a_spare(agent, renew):
    subject = Subject(agent)
    steps = resume_into_spare(subject, renew, "kill", 0)
    claiming = [number for number, step in enumerate(steps, start=1) if "in claim" in step]
    for number in range(claiming[0], claiming[-1] + 2):
        resume_into_spare(subject, renew, "kill", number)


@pytest.mark.long
@pytest.mark.parametrize("mode", ["kill", "EIO"])
def test_a_resume_into_a_spare_can_break_at_any_step(agent, renew, mode):
    subject = Subject(agent)
    for number in itertools.count(1):
        if len(resume_into_spare(subject, renew, mode, number)) < number:
            break


def test_a_spare_that_has_died_is_passed_over_and_none_outlasts_a_sigterm(agent, node, renew):
    renew()
    (spare,) = node.vmm_pids()
    os.kill(spare, signal.SIGKILL)
    agent.delete(agent.sandbox())
    renew()
    with agent.stopped("TERM"):
        assert (node.vmm_pids(), spares(node)) == ([], [])
