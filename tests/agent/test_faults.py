"""Every step of every operation, with the agent killed there, and with the step failing."""

import pytest

from emberbox_api.sandbox import State
from tests.faults import MODES, Subject, assert_only, sweep, sweep_pause_and_resume

pytestmark = pytest.mark.slow


def in_long_run(*modes):
    return [pytest.param([mode], marks=pytest.mark.long) for mode in modes]


in_each_way = pytest.mark.parametrize("modes", in_long_run(*MODES), ids="-".join)


@pytest.mark.parametrize("modes", [["kill"], ["ENOSPC", "EIO"], *in_long_run("ENOSPC", "EIO")], ids="-".join)
def test_pause_and_resume(agent, modes):
    sweep_pause_and_resume(agent, modes)


@in_each_way
def test_create(agent, node, modes):
    agent.restart(upkeep={"grace": 0})

    def one_round(fault):
        with fault():
            uid = agent.sandbox()
        assert agent.guest(uid).hostname() == agent.desired[uid].name
        # A scratch directory that could not be removed waits for the next start.
        if list((node.store / "scratch").glob("pull-*")):
            agent.restart()
        assert_only(node, running=1)
        agent.delete(uid)
        assert {each.kind for each in agent.collect().removed} == {"image", "blob"}

    assert any("_pull" in step for step in sweep(agent, modes, one_round))


@in_each_way
def test_set_up(agent, node, modes):
    """However the start is broken, the file is there first, and the command runs once."""
    source = agent.sandbox(State.PAUSED)
    guest = {
        "files": [{"path": "/notes", "content": "file\n"}],
        "command": ["sh", "-c", "echo command >> /notes"],
        "readinessProbe": {"exec": {"command": ["true"]}},
    }

    def one_round(fault):
        with fault():
            uid = agent.sandbox(guest=guest, sandbox=source)
            agent.wait(uid, lambda seen: seen.exit_code == 0)
        assert agent.guest(uid).read("notes").split() == ["file", "command"]
        agent.delete(uid)

    assert sweep(agent, modes, one_round)


@in_each_way
def test_capture(agent, node, modes):
    subject = Subject(agent)

    def one_round(fault):
        subject.advance()
        with fault():
            pin = agent.pin(subject.uid)
        subject.assert_whole()
        assert_only(node, running=1, pins=1, checkpoints=1)
        copy = agent.sandbox(checkpoint=pin)
        subject.assert_whole(copy)
        agent.delete(pin, copy)

    assert any("thaw" in step or "PATCH /vm" in step for step in sweep(agent, modes, one_round))


@pytest.mark.parametrize("modes", [["kill", "ENOSPC", "kill", "EIO"], *in_long_run(*MODES)], ids="-".join)
def test_fork(agent, node, modes):
    subject = Subject(agent)

    def one_round(fault):
        subject.advance()
        with fault():
            child = agent.sandbox(sandbox=subject.uid)
        subject.assert_whole()
        subject.assert_whole(child)
        assert_only(node, running=2, checkpoints=1)
        agent.delete(child)

    assert any("/snapshot/load" in step for step in sweep(agent, modes, one_round))


@in_each_way
def test_stop(agent, node, modes):
    subject = Subject(agent)

    def one_round(fault):
        subject.advance()
        with fault():
            assert agent.change(subject.uid, State.STOPPED).restarts == 0
        assert_only(node, at_rest=1)
        agent.change(subject.uid, State.PAUSED)
        agent.change(subject.uid, State.RUNNING)
        assert subject.guest.read("round") == str(subject.round)

    assert any("shutil.rmtree" in step for step in sweep(agent, modes, one_round))


@in_each_way
def test_delete(agent, node, modes):
    def one_round(fault):
        running = Subject(agent).uid
        paused = agent.sandbox(State.PAUSED)
        pin = agent.pin(running)
        for uid in (running, paused, pin):
            with fault():
                agent.delete(uid)
        assert_only(node)

    assert any("shutil.rmtree" in step for step in sweep(agent, modes, one_round))
