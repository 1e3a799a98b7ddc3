"""Moves that are broken: by the death of any of the three programs at any step, and by what can go wrong."""

import itertools
import json

import pytest

from emberbox import NotReadyError
from tests.support import etcd
from tests.support.clusters import drop_lease, start_dying_operator
from tests.support.faults import fault
from tests.support.moves import ask_to_move, cordoned, holdings, move_has_ended, node_of, on
from tests.support.nodes import agent_away, flip_byte
from tests.support.tenant import condition
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

ONE_VM = ["checkpoints", "jails", "process", "sandboxes"]


class Subject:
    """A sandbox on node-1 that gains a value in every round, so that going back in time shows."""

    def __init__(self, cluster, tenant):
        self._tenant, self._nodes, self.round = tenant, cluster.nodes, 0
        with cordoned(tenant, "node-2"):
            self.guest = tenant.sandbox("dev")

    @property
    def nodes(self):
        """Its own, and then the other."""
        own = node_of(self._tenant, "dev")
        return sorted(self._nodes, key=lambda node: node.name != own)

    def ask(self):
        self.round += 1
        self.guest.remember("round", self.round)
        self.guest.write("round", self.round)
        ask_to_move(self._tenant, "dev", self.round)

    def has_moved(self):
        return move_has_ended(self._tenant, "dev", self.round)

    def settle(self):
        """Return the move, once one VM runs with all its memory and nothing else is left."""

        def is_settled():
            own, other = map(holdings, self.nodes)
            # One that has never been captured has no checkpoint.
            return own in (ONE_VM, ONE_VM[1:]) and other == [] and self.has_moved()

        eventually(self.has_moved)
        self._tenant.wait("dev", "Running")
        # If its first start there failed, it may be on its way back.
        move = eventually(is_settled)
        assert self.guest.run("cat", "/dev/shm/round", "/round").stdout.split() == [str(self.round)] * 2
        return move


@pytest.fixture
def subject(cluster, tenant):
    return Subject(cluster, tenant)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("victim", [0, 1], ids=["source", "target"])
@pytest.mark.parametrize(
    ("mode", "stride"),
    [("kill", 11), *(pytest.param(each, 1, marks=pytest.mark.long) for each in ("kill", "EIO"))],
)
def test_an_agent_is_broken_at_each_step(subject, victim, mode, stride, record_property, request):
    for _ in range(2):
        subject.ask()
        subject.settle()
    for number in itertools.count(1, stride):
        with fault(subject.nodes[victim], mode, number) as steps:
            subject.ask()
            try:
                assert subject.settle()["step"] == "Done"
            except AssertionError as error:
                error.add_note(f"with {mode} at step {number}")
                raise
        if len(steps) < number:
            break
    assert number > 40
    record_property(f"Steps of a move broken ({request.node.callspec.id}):", number // stride)


@pytest.mark.long
def test_the_operator_is_killed_after_each_request(cluster, subject, operators):
    def is_over():
        return subject.has_moved() and list(map(holdings, cluster.nodes)) == [[], ONE_VM]

    dying, deaths = operators[0], 0
    subject.ask()
    while not is_over():
        assert deaths < 30
        start_dying_operator(cluster.control_plane, dying)
        eventually(lambda: not dying.pid or is_over())
        dying.stop()
        deaths += 1
        assert sum(len(node.vmm_pids()) for node in cluster.nodes) <= 1
    drop_lease(cluster.control_plane)
    cluster.control_plane.start_operator(daemon=dying)
    assert (subject.settle()["step"], deaths >= 10) == ("Done", True)


def test_a_node_that_reboots_with_an_old_copy_does_not_run_it(cluster, tenant, subject):
    source, target = cluster.nodes
    # It dies as it is told to remove its copy, and stays down.
    with fault(source, "kill", "^open.*add:"):
        (source.control / "hold").touch()
        subject.ask()
        eventually(lambda: not source.report() and subject.has_moved())
    for tombstone in (source.store / "deleted").glob("*@*"):
        tombstone.unlink()
    cluster.control_plane.operator.stop()
    try:
        source.cut_power()
        source.wait_for_agent()
        eventually(
            lambda: [(each.phase, each.settled) for each in source.report().sandboxes] == [("Paused", True)]
        )
        assert [len(node.vmm_pids()) for node in (source, target)] == [0, 1]
    finally:
        cluster.control_plane.start_operator()
    assert subject.settle()["step"] == "Done"


def test_a_cut_link_is_named_and_the_move_goes_on_when_it_is_back(cluster, reconfigure, tenant, subject):
    reconfigure(source := cluster.nodes[0], transfers={"sendRate": "4Mi"})
    tenant.wait("dev", "Running")
    subject.guest.sh("fill 24")
    subject.ask()
    assert "% of" in eventually(lambda: "%" in (text := moving(tenant)) and text)
    address = {"emberbox.dev/peer-address": f"127.0.0.1:{cluster.dir.ports.claim('nobody')}"}
    tenant.merge("/api/v1/nodes/node-1", {"metadata": {"annotations": address}})
    try:
        reconfigure(source)
        eventually(lambda: "TransferFailed: The transfer from node-1" in moving(tenant))
        assert subject.guest.recall("round") == "1"
    finally:
        cluster.control_plane.apply([source.manifest()])
    assert subject.settle()["step"] == "Done"


def moving(tenant):
    return condition(tenant.get("dev"), "Moving").get("message", "")


def assert_refused(cluster, subject, words):
    before = cluster.nodes[0].vmm_pids()
    subject.ask()
    move = subject.settle()
    assert f"{move['step']} {move.get('reason')}: {move.get('message')}".startswith(f"Failed {words}")
    assert cluster.nodes[0].vmm_pids() == before


def test_a_full_target_says_so_and_the_source_runs_on(cluster, reconfigure, tenant):
    reconfigure(cluster.nodes[1], quotas={"keepFree": "100Ti"})
    assert_refused(cluster, Subject(cluster, tenant), "QuotaExceeded: Its checkpoint needs room")


def test_an_unknown_program_is_refused_and_the_source_runs_on(cluster, reconfigure, tenant):
    source = cluster.nodes[0]
    with (source.programs / "jailer").open("a") as jailer:
        jailer.write("# No other node has seen this one.\n")
    reconfigure(source)
    source.install_firecracker("1.12.1")
    assert_refused(cluster, Subject(cluster, tenant), "UntrustedProgram: Its memory needs jailer@sha256:")


def test_a_flipped_byte_in_a_handover_is_named_and_the_sandbox_stays_whole(cluster, tenant, subject):
    source = cluster.nodes[0]
    subject.guest.remember("value", "kept")
    id = tenant.set_state("dev", "Paused")["status"]["checkpoint"]["id"]
    flip_byte(source, state := source.store / "checkpoints" / id / "state")
    with pytest.raises(NotReadyError, match="CheckpointCorrupt: The state from node-1 does not match"):
        tenant.sdk("dev").move()
    flip_byte(source, state)
    assert tenant.set_state("dev", "Running")["status"]["nodeName"] == "node-1"
    assert subject.guest.recall("value") == "kept"


def test_a_target_that_dies_in_the_handover_does_not_keep_the_guest_paused(cluster, subject, operators):
    cluster.control_plane.start_operator("--move-patience=8", daemon=operators[0])
    target = cluster.nodes[1]
    with fault(target, "kill", "replace_with_clone"):
        (target.control / "hold").touch()
        subject.ask()
        move = eventually(subject.has_moved)
        assert (move["step"], "node-2 does not answer" in move["message"]) == ("Failed", True)
        assert subject.guest.recall("round") == "1"
        (target.control / "hold").unlink()
    assert (subject.settle()["step"], subject.nodes[0].name) == ("Failed", "node-1")
    subject.ask()
    assert subject.settle()["step"] == "Done"


def test_one_that_its_new_node_cannot_start_moves_back(cluster, tenant, subject):
    subject.guest.remember("value", "kept")
    (broken := cluster.nodes[1].vmm_faults / "resume").touch()
    try:
        with pytest.raises(NotReadyError, match="could not start on node-2, and is on node-1"):
            tenant.sdk("dev").move()
    finally:
        broken.unlink()
    assert subject.guest.recall("value") == "kept"


def test_a_node_cannot_claim_a_sandbox_that_another_has(cluster, tenant, subject):
    source, other = cluster.nodes
    subject.guest.remember("value", "kept")
    own = next((source.store / "sandboxes").iterdir())
    claim = json.loads((own / "desired.json").read_text()) | {"epoch": 99, "state": "Stopped"}
    with agent_away(other):
        (directory := other.store / "sandboxes" / own.name).mkdir()
        (directory / "desired.json").write_text(json.dumps(claim))
    tenant.sandbox("later", **on(other.name))
    assert (node_of(tenant, "dev"), subject.guest.recall("value")) == (source.name, "kept")


@pytest.mark.long
def test_an_older_etcd_finds_a_sandbox_that_has_moved_since(cluster, tenant, subject):
    etcd.back_up(cluster)
    subject.ask()
    subject.settle()
    etcd.restore(cluster)
    eventually(lambda: node_of(tenant, "dev") == "node-2")
    tenant.wait("dev", "Running")
    assert (subject.guest.recall("round"), holdings(cluster.nodes[0])) == ("1", [])
