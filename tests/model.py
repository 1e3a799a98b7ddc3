"""A model of what each sandbox must hold, and operations that change both it and a real agent."""

from collections import Counter
from copy import deepcopy
from dataclasses import dataclass, field

from emberbox_api.sandbox import State
from tests.support.nodes import leftovers
from tests.support.waiting import eventually

OPERATIONS = ["create", "change", "pause", "run", "stop", "fork", "checkpoint", "restore", "delete"]
FAULTS = [None, "kill", "ENOSPC", "EIO", "power"]
_NAMES = ("a", "b", "c")
_MOST = 3
_GOALS = {"pause": State.PAUSED, "run": State.RUNNING}


@dataclass
class Contents:
    state: State = State.RUNNING
    ram: dict = field(default_factory=dict)
    disk: dict = field(default_factory=dict)


class Model:
    def __init__(self, agent):
        self.agent = agent
        self.sandboxes, self.pins = {}, {}
        self.changes = 0
        self.injected = Counter()

    def apply(self, operation, pick, fault, step):
        """`pick` chooses the subject, and `fault` is injected at `step`. Say whether it was possible."""
        candidates = self._candidates(operation)
        if not candidates:
            return False
        uid = candidates[pick % len(candidates)]
        perform = getattr(self, f"_{operation}")
        if fault == "power" and operation in _GOALS:
            self._lose_power(during=(uid, _GOALS[operation], step))
        elif fault in (None, "power") or operation == "change":
            perform(uid)
            if fault == "power":
                self._lose_power()
        else:
            with self.agent.fault(fault, step) as steps:
                perform(uid)
            self.injected[fault] += len(steps) >= step
        self.check()
        return True

    def check(self):
        running = {uid: each for uid, each in self.sandboxes.items() if each.state is State.RUNNING}
        for uid, expected in running.items():
            guest = self.agent.guest(self.agent.settle(uid).uid)
            files = guest.run(
                "cat", *(directory + name for directory in ("/dev/shm/", "/") for name in _NAMES)
            )
            values = [held[name] for held in (expected.ram, expected.disk) for name in _NAMES if name in held]
            assert files.stdout.split() == values
        assert len(self.agent.node.vmm_pids()) == len(running)

    def finish(self):
        """Look inside all that is at rest, too. Then nothing may be left."""
        for uid in list(self.sandboxes):
            self._run(uid)
            self.check()
            self._delete(uid)
        for uid in list(self.pins):
            self._restore(uid)
            self.check()
            for each in (uid, *self.sandboxes):
                self._delete(each)
        assert leftovers(self.agent.node) == []

    def _candidates(self, operation):
        def having(*states):
            return [uid for uid, each in self.sandboxes.items() if each.state in states]

        room = len(self.sandboxes) < _MOST
        return {
            "create": [None] * room,
            "change": having(State.RUNNING),
            "pause": having(State.RUNNING, State.STOPPED),
            "run": having(State.PAUSED, State.STOPPED),
            "stop": having(State.RUNNING, State.PAUSED),
            "fork": having(State.RUNNING, State.PAUSED) * room,
            "checkpoint": having(State.RUNNING, State.PAUSED) * (len(self.pins) < _MOST),
            "restore": list(self.pins) * room,
            "delete": [*self.sandboxes, *self.pins],
        }[operation]

    def _create(self, _):
        self.sandboxes[self.agent.sandbox()] = Contents()

    def _change(self, uid):
        self.changes += 1
        name, guest, contents = _NAMES[self.changes % len(_NAMES)], self.agent.guest(uid), self.sandboxes[uid]
        contents.ram[name], contents.disk[name] = f"ram-{self.changes}", f"disk-{self.changes}"
        guest.remember(name, contents.ram[name])
        guest.write(name, contents.disk[name])
        guest.sh("sync")

    def _pause(self, uid):
        self._set_state(uid, State.PAUSED)

    def _run(self, uid):
        self._set_state(uid, State.RUNNING)

    def _stop(self, uid):
        self._set_state(uid, State.STOPPED)
        self.sandboxes[uid].ram = {}

    def _fork(self, uid):
        self.sandboxes[self.agent.sandbox(sandbox=uid)] = self._copy(self.sandboxes[uid])

    def _checkpoint(self, uid):
        self.pins[self.agent.pin(uid)] = self._copy(self.sandboxes[uid])

    def _restore(self, uid):
        self.sandboxes[self.agent.sandbox(checkpoint=uid)] = self._copy(self.pins[uid])

    def _delete(self, uid):
        self.agent.delete(uid)
        del (self.sandboxes if uid in self.sandboxes else self.pins)[uid]

    def _set_state(self, uid, state):
        assert self.agent.change(uid, state).phase == state
        self.sandboxes[uid].state = state

    @staticmethod
    def _copy(contents):
        return Contents(State.RUNNING, deepcopy(contents.ram), deepcopy(contents.disk))

    def _lose_power(self, during=None):
        """In the middle of a pause or resume, or else at rest. Only a running guest may lose its memory."""
        agent, node = self.agent, self.agent.node
        pid = agent.pid()
        at_risk = {uid for uid, contents in self.sandboxes.items() if contents.state is State.RUNNING}
        node.run(f"touch {node.control}/hold")
        if during:
            uid, goal, step = during
            at_risk.add(uid)
            agent.send_and_die_at(step, uid, goal)
            self.sandboxes[uid].state = goal
        node.run(f"kill -KILL {pid} 2>/dev/null || true")
        eventually(lambda: node.run(f"test -e /proc/{pid} || echo gone"), agent.timeout)
        node.cut_power()
        # Or the next fault could strike the agent while it starts.
        agent.wait_until_up()
        self.injected["power"] += 1

        for each, contents in self.sandboxes.items():
            agent.put(agent.desired[each])
            seen = agent.wait(each, lambda seen: seen.settled or seen.problem)
            if seen.problem:
                assert (seen.problem.reason, each in at_risk) == ("VMLost", True), seen
                self._stop(each)
            else:
                assert seen.phase == contents.state
