"""A model of what each sandbox must hold, and random operations on it and on two nodes with a bucket."""

import itertools
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial

from emberbox.errors import EmberboxError, NotReadyError
from tests.support.buckets import no_nodes
from tests.support.clusters import drop_lease
from tests.support.faults import fault
from tests.support.moves import cordoned, drain, holdings, node_of
from tests.support.tenant import BUSYBOX
from tests.support.undo import DATA, volume
from tests.support.waiting import eventually

_OPERATIONS = {
    "create": 2,
    "change": 8,
    "pause": 4,
    "run": 6,
    "stop": 2,
    "fork": 2,
    "checkpoint": 2,
    "restore": 2,
    "rewind": 4,
    "move": 4,
    "drain": 2,
    "park": 1,
    "delete": 3,
}
_FAULTS = {None: 60, "agent": 25, "operator": 10, "power": 5}
_PATHS = {"ram": "/dev/shm/value", "disk": "/value", "data": "/data/value"}
_MOST = 3


@dataclass(frozen=True)
class Contents:
    state: str = "Running"
    ram: str | None = None
    disk: str | None = None
    data: str | None = None
    mount: int | None = None
    """It changes whenever /data is attached anew. A rewind needs a target with the same."""


class ClusterModel:
    def __init__(self, tenant, nodes, cut_power, seed):
        self.tenant, self.nodes, self._cut_power = tenant, nodes, cut_power
        self.sandboxes, self.checkpoints = {}, {}
        self.holder = self.volume_data = None
        self.done, self.injected, self.moves_called_off = Counter(), Counter(), 0
        self._dice, self._numbers = random.Random(seed), itertools.count(1)

    def play(self, count):
        """Return a summary."""
        volume(self.tenant)
        began = time.monotonic()
        while self.done.total() < count:
            operation, kind = self._draw(_OPERATIONS), self._draw(_FAULTS)
            if candidates := self._candidates(operation):
                subject = self._dice.choice(candidates)
                print(f"{time.monotonic() - began:.0f} s:", self.done.total() + 1, operation, subject, kind)
                perform = partial(getattr(self, f"_{operation}"), subject)
                self._with_fault(None if operation == "change" else kind, perform)
                self._check()
                self.done[operation] += 1
        self._finish()
        assert self.moves_called_off <= self.done["move"] / 2
        return f"{dict(self.done)}; faults: {dict(self.injected)}; moves called off: {self.moves_called_off}"

    def _draw(self, weights):
        return self._dice.choices(list(weights), list(weights.values()))[0]

    def _candidates(self, operation):
        def having(*states):
            return [name for name, each in self.sandboxes.items() if each.state in states]

        room, with_memory = len(self.sandboxes) < _MOST, having("Running", "Paused")
        return {
            "create": [None] * room,
            "change": having("Running"),
            "pause": having("Running"),
            "run": having("Paused", "Stopped"),
            "stop": with_memory,
            "fork": with_memory * room,
            "checkpoint": with_memory * (len(self.checkpoints) < _MOST),
            "restore": list(self.checkpoints) * room,
            "rewind": [
                (name, target)
                for name in with_memory
                for target, each in self.checkpoints.items()
                if each.mount == self.sandboxes[name].mount
            ],
            "move": list(self.sandboxes),
            "drain": [node.name for node in self.nodes],
            "park": [None],
            "delete": [*self.sandboxes, *self.checkpoints],
        }[operation]

    def _check(self):
        running = {name: each for name, each in self.sandboxes.items() if each.state == "Running"}

        def check_guest(name, expected):
            self.tenant.wait(name, "Running")
            found = self._in_guest(name, "cat", *_PATHS.values()).stdout.split()
            assert found == list(filter(None, (expected.ram, expected.disk, expected.data))), name

        def has_one_vm_each():
            assert sum(threads.map(lambda node: len(node.vmm_pids()), self.nodes)) == len(running)
            return True

        with ThreadPoolExecutor() as threads:
            list(threads.map(check_guest, running, running.values()))
            eventually(has_one_vm_each, self.tenant.timeout)

    def _finish(self):
        """Look inside all that is at rest, too. Then nothing may be left."""
        for name in list(self.sandboxes):
            self._run(name)
            self._check()
            self._delete(name)
        for name in self.checkpoints:
            self._restore(name)
            self._check()
            self._delete(*self.sandboxes)
        self._create(None, with_volume=True)
        self._check()
        self.tenant.clear()
        eventually(lambda: not any(map(holdings, self.nodes)), self.tenant.timeout)

    def _create(self, _, with_volume=False):
        name, contents = f"s{next(self._numbers)}", Contents()
        if with_volume or (not self.holder and self._dice.random() < 0.7):
            self.holder, contents = name, Contents(data=self.volume_data, mount=next(self._numbers))
        self.tenant.sandbox(name, BUSYBOX, **({"volumes": DATA} if self.holder == name else {}))
        self.sandboxes[name] = contents

    def _change(self, name):
        number, places = next(self._numbers), ["ram", "disk", *["data"] * bool(self.sandboxes[name].mount)]
        for place in places:
            self._in_guest(name, "sh", "-c", f"echo {place}-{number} > {_PATHS[place]}", check=True)
        self._in_guest(name, "sh", "-c", "sync", check=True)
        self._note(name, **{place: f"{place}-{number}" for place in places})

    def _pause(self, name):
        self._set_state(name, "Paused")

    def _run(self, name):
        self._set_state(name, "Running")

    def _stop(self, name):
        self._set_state(name, "Stopped")
        self._note(name, ram=None, **({"mount": next(self._numbers)} if name == self.holder else {}))

    def _fork(self, name):
        self._copy({"sandbox": name}, self.sandboxes[name])

    def _checkpoint(self, name):
        self.tenant.checkpoint(new := f"c{next(self._numbers)}", name)
        self.checkpoints[new] = self.sandboxes[name]

    def _restore(self, name):
        self._copy({"checkpoint": name}, self.checkpoints[name])

    def _rewind(self, subject):
        name, target = subject
        self.tenant.sdk(name).rewind(target)
        self.sandboxes[name] = replace(self.checkpoints[target], state=self.sandboxes[name].state)

    def _move(self, name):
        # A move that meets a fault may be called off, which must cost nothing either.
        try:
            self.tenant.sdk(name).move()
        except NotReadyError as error:
            print(error)
            self.moves_called_off += 1

    def _drain(self, name):
        node = next(each for each in self.nodes if each.name == name)
        with cordoned(self.tenant, name):
            if holdings(node):
                drain(self.tenant, node)

    def _park(self, _):
        with no_nodes(self, self.tenant):
            pass

    def _delete(self, name):
        kind, contents = (
            ("sandbox", self.sandboxes) if name in self.sandboxes else ("checkpoint", self.checkpoints)
        )
        self.tenant.kubectl("delete", kind, name)
        gone = contents.pop(name)
        if name == self.holder:
            self.holder, self.volume_data = None, gone.data

    def _copy(self, source, contents):
        self.tenant.sandbox(name := f"s{next(self._numbers)}", source)
        self.sandboxes[name] = replace(
            contents, state="Running", mount=contents.mount and next(self._numbers)
        )

    def _set_state(self, name, state):
        self.tenant.set_state(name, state)
        self._note(name, state=state)

    def _note(self, name, **changes):
        self.sandboxes[name] = replace(self.sandboxes[name], **changes)

    def _in_guest(self, name, *command, **options):
        """Its node agent may only just have come back."""

        def attempt():
            try:
                return [self.tenant.guest(name).run(*command, **options)]
            except EmberboxError as error:
                raise AssertionError(f"{name}: {error}\n{self.tenant.get(name)['status']}") from error

        try:
            return eventually(attempt, self.tenant.timeout)[0]
        except AssertionError as error:
            console = self.tenant.attempt("sandbox", "logs", name, "--console")
            error.add_note(f"Its console:\n{console.stdout}{console.stderr}")
            raise

    def _with_fault(self, kind, perform):
        node, step, delay = self._dice.choice(self.nodes), self._dice.randint(1, 45), self._dice.random()
        if kind == "agent":
            with fault(node, "kill", step) as steps:
                perform()
            node.wait_for_agent()
            self.injected[kind] += len(steps) >= step
        elif kind == "operator":
            with ThreadPoolExecutor(1) as threads:
                wait([performing := threads.submit(perform)], delay * self.tenant.timeout / 100)
                self._kill_operator()
                performing.result()
        else:
            perform()
            if kind == "power":
                self._lose_power(node)

    def _kill_operator(self):
        plane = self.tenant.control_plane
        plane.operator.stop(signal.SIGKILL)
        drop_lease(plane)
        plane.start_operator()
        self.injected["operator"] += 1

    def _lose_power(self, node):
        """Only a guest that runs there may lose its memory."""
        self._check()
        running = (name for name, each in self.sandboxes.items() if each.state == "Running")
        at_risk = [name for name in running if node_of(self.tenant, name) == node.name]
        self._cut_power(node)
        self.injected["power"] += 1
        for name in at_risk:
            self.tenant.wait(name, "VMLost")
            self._stop(name)
