"""Breaking an operation at each of its steps in turn. `doubles/supervisor.py` says what a step is."""

import itertools
import re
from collections import Counter
from contextlib import contextmanager

from emberbox_api.sandbox import State
from tests.support.nodes import leftovers
from tests.support.waiting import eventually

MODES = ["kill", "ENOSPC", "EIO"]
# With those modes in turn: a death just after the snapshot and just after the load, and a failing commit.
CRITICAL_STEPS = [
    "answer to PUT /snapshot/create",
    "PUT /snapshot/create",
    "os.rename in publish.* < save",
    "answer to PUT /snapshot/load",
]


class Subject:
    """A sandbox that gains a value in RAM and a file in every round, so that going back in time shows."""

    def __init__(self, agent):
        self.agent = agent
        self.uid = agent.sandbox()
        self.guest = agent.guest(self.uid)
        self.round = 0
        self.guest.remember("first", "kept")
        # Now it has a checkpoint to build on, and to release.
        agent.change(self.uid, State.PAUSED)
        agent.change(self.uid, State.RUNNING)

    def advance(self):
        self.round += 1
        self.guest.remember("round", self.round)
        self.guest.write("round", self.round)

    def assert_whole(self, uid=None):
        files = self.agent.guest(uid or self.uid).run("cat", "/dev/shm/first", "/dev/shm/round", "/round")
        assert files.stdout.split() == ["kept", str(self.round), str(self.round)]


def assert_only(node, running=0, at_rest=0, pins=0, checkpoints=0):
    expected = Counter(
        sandboxes=running + at_rest, jails=running, process=running, pins=pins, checkpoints=checkpoints
    )

    def matches():
        found = leftovers(node)
        counts = Counter(entry.replace(" ", "/").partition("/")[0] for entry in found)
        # The rest, with absolute paths, are cgroups, which the double does not make.
        assert counts.pop("", running) == running, found
        assert counts == expected, found
        return True

    eventually(matches, seconds=20)


def sweep(agent, modes, one_round, numbers=None):
    """`one_round` gets a context to break its operation with. Return the steps that were broken.

    Several modes take the steps in turn."""
    broken = []
    for number, mode in zip(numbers or itertools.count(1), itertools.cycle(modes)):
        taken = []

        @contextmanager
        def fault(number=number, mode=mode, taken=taken):
            with agent.fault(mode, number) as steps:
                yield
            taken.append(steps)

        try:
            one_round(fault)
        except BaseException as error:
            error.add_note(f"with {mode} at step {number}, after {[steps[:number][-2:] for steps in taken]}")
            raise
        reached = [steps[number - 1] for steps in taken if len(steps) >= number]
        if not reached:
            break
        broken += reached
    return broken


def sweep_pause_and_resume(agent, modes, only_critical=False):
    subject = Subject(agent)

    def one_round(fault):
        subject.advance()
        with fault():
            agent.change(subject.uid, State.PAUSED)
        assert_only(agent.node, at_rest=1, checkpoints=1)
        with fault():
            agent.change(subject.uid, State.RUNNING)
        subject.assert_whole()
        assert_only(agent.node, running=1, checkpoints=1)

    if only_critical:
        return sweep(agent, modes, one_round, _numbers_of_critical_steps(agent, one_round))
    broken = sweep(agent, modes, one_round)
    for expected in (*CRITICAL_STEPS, "fsync", "clone"):
        assert any(re.match(expected, step) for step in broken), broken
    return broken


def _numbers_of_critical_steps(agent, one_round):
    """From a round in which nothing breaks."""
    taken = []

    @contextmanager
    def counting():
        with agent.fault("kill", 0) as steps:
            yield
        taken.append(steps)

    one_round(counting)
    numbered = [each for steps in taken for each in enumerate(steps, start=1)]
    return [max(number for number, step in numbered if re.match(each, step)) for each in CRITICAL_STEPS]
