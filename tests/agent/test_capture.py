"""Captures that go wrong, and the ways in which Firecracker makes that worse."""

import contextlib
import json
import socket

import pytest

from emberbox.errors import EmberboxError
from emberbox_agent.store import chunks
from emberbox_api.sandbox import OnMemoryLoss, State
from emberbox_node.wire import DesiredVolume
from tests.doubles.node import TIMEOUTS
from tests.support import nodes
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("pulled_image")


def snapshot_type(node, seen):
    return nodes.manifest(node, seen.checkpoint.id)["snapshotType"]


def api_request(node, method, path, body):
    (jail,) = node.store.glob("jails/firecracker/*/root")
    with contextlib.chdir(jail), socket.socket(socket.AF_UNIX) as connection:
        connection.connect("api.sock")
        connection.sendall(f"{method} {path} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        return int(connection.recv(100).split()[1])


def test_a_failed_capture_leaves_it_running_and_the_next_is_full(agent, node, each_version):
    uid = agent.sandbox()
    guest, pids = agent.guest(uid), node.vmm_pids()
    guest.remember("before", "kept")
    (node.vmm_faults / "snapshot").touch()
    seen = agent.problem(agent.request_change(uid, state=State.PAUSED), "CaptureFailed")
    assert (seen.phase, "No space left" in seen.problem.message) == ("Running", True)
    guest.remember("after", "kept")
    assert node.vmm_pids() == pids

    (node.vmm_faults / "snapshot").unlink()
    assert snapshot_type(node, agent.settle(uid)) == "Full"
    agent.change(uid, State.RUNNING)
    assert snapshot_type(node, agent.change(uid, State.PAUSED)) == "Diff"
    agent.change(uid, State.RUNNING)
    assert (guest.recall("before"), guest.recall("after")) == ("kept", "kept")


def test_a_volume_s_origin_can_be_deleted_during_a_capture(agent, node):
    """A drain does that."""
    origin = agent.pin(maker := agent.sandbox())
    agent.delete(maker)
    volume = DesiredVolume(name="data", path="/data", lease="1", size_mib=64, checkpoint=origin)
    uid = agent.sandbox(State.STOPPED)
    agent.settle(agent.request_change(uid, state=State.RUNNING, volumes=[volume]))
    (node.vmm_faults / "slow-snapshot").touch()
    agent.request_change(uid, state=State.PAUSED)
    eventually(lambda: list(node.store.glob("jails/firecracker/*/root/memory")))
    agent.delete(origin)
    (node.vmm_faults / "slow-snapshot").unlink()
    assert snapshot_type(node, agent.settle(uid)) == "Diff"
    assert len(list(node.store.glob("checkpoints/*"))) == 1


def test_a_double_failure_is_shown_and_is_retried(agent, node):
    uid = agent.sandbox()
    agent.guest(uid).remember("value", "kept")
    for fault in ("snapshot", "resume"):
        (node.vmm_faults / fault).touch()
    assert (
        "may be frozen"
        in agent.problem(agent.request_change(uid, state=State.PAUSED), "NodeError").problem.message
    )
    agent.request_change(uid, state=State.RUNNING)
    agent.problem(uid, "NodeError")
    (node.vmm_faults / "resume").unlink()
    agent.settle(uid)
    assert agent.guest(uid).recall("value") == "kept"


def test_a_guest_left_frozen_before_any_snapshot_gets_its_vsock_back(agent, node, each_version):
    uid = agent.sandbox()
    with agent.stopped():
        assert api_request(node, "PATCH", "/vm", '{"state": "Paused"}') == 204
    assert agent.guest(uid).hostname() == agent.desired[uid].name


def test_the_double_has_the_vsock_bug_of_1_16_1(agent, node):
    agent.restart(timeouts=TIMEOUTS | {"guest": 0.3, "handshake": 0.1})
    uid = agent.sandbox()
    for state in ("Paused", "Resumed"):
        assert api_request(node, "PATCH", "/vm", f'{{"state": "{state}"}}') == 204
    agent.restart()
    with pytest.raises(EmberboxError, match="has not answered"):
        agent.guest(uid).hostname()


@pytest.mark.parametrize("is_on", [True, False])
def test_a_guest_reports_free_pages_where_it_can_and_may(agent, node, each_version, is_on):
    agent.restart(freePageReporting=is_on)
    seen = agent.change(agent.sandbox(), State.PAUSED)
    devices = json.loads((nodes.checkpoint_directory(node, seen.checkpoint.id) / "state").read_text())[
        "config"
    ]
    assert ("/balloon" in devices) == (is_on and each_version == "1.16.1")


def test_full_snapshots_can_be_forced_and_stay_sparse(agent, node):
    agent.restart(fullSnapshots=True)
    uid = agent.sandbox()
    agent.guest(uid).remember("value", "kept")
    paused = agent.change(uid, State.PAUSED)
    memory = (nodes.checkpoint_directory(node, paused.checkpoint.id) / "memory").stat()
    assert (snapshot_type(node, paused), memory.st_blocks * 512 < memory.st_size / 4) == ("Full", True)
    agent.change(uid, State.RUNNING)
    assert agent.guest(uid).recall("value") == "kept"


def test_the_checkpoint_that_it_resumed_from_goes_only_when_nothing_needs_it(agent, node):
    uid = agent.sandbox()
    first = agent.change(uid, State.PAUSED).checkpoint.id
    child = agent.sandbox(sandbox=uid)
    agent.change(uid, State.RUNNING)
    second = agent.change(uid, State.PAUSED).checkpoint.id
    assert {path.name for path in (node.store / "checkpoints").iterdir()} == {first, second}
    agent.change(child, State.STOPPED)
    assert {path.name for path in (node.store / "checkpoints").iterdir()} == {second}


def test_a_guest_that_was_captured_hung_has_a_way_out(agent):
    uid = agent.sandbox()
    agent.guest(uid).write("file", "kept")
    agent.guest(uid).run("hang")
    agent.change(uid, State.PAUSED)
    agent.restart(timeouts=TIMEOUTS | {"boot": 0.2, "handshake": 0.1})
    agent.request_change(uid, state=State.RUNNING)
    assert "ColdBoot" in agent.wait(uid, lambda seen: seen.problem and seen.problem.stalled).problem.message
    agent.restart(timeouts=TIMEOUTS | {"boot": 1})
    assert agent.settle(agent.request_change(uid, on_memory_loss=OnMemoryLoss.COLD_BOOT)).restarts == 1
    assert agent.guest(uid).read("file") == "kept"


def test_a_checkpoint_is_whole_even_if_its_source_dies_while_it_is_hashed(agent, node):
    source = agent.sandbox()
    agent.guest(source).remember("value", "kept")
    (node.vmm_faults / "exit-after-resume").touch()
    pin = agent.pin(source)
    (node.vmm_faults / "exit-after-resume").unlink()
    agent.problem(source, "VMLost")
    assert agent.guest(agent.sandbox(checkpoint=pin)).recall("value") == "kept"


def test_a_guest_that_stops_answering_says_so_and_can_be_stopped(agent):
    agent.restart(timeouts=TIMEOUTS | {"guest": 0.5, "handshake": 0.1, "shutdown": 0.1})
    uid = agent.sandbox()
    agent.guest(uid).run("hang")
    agent.restart()
    with pytest.raises(EmberboxError, match="has not answered"):
        agent.guest(uid).hostname()
    assert "set spec.state to Stopped" in agent.problem(uid, "GuestUnresponsive").problem.message
    agent.change(uid, State.STOPPED)
    assert agent.node.vmm_pids() == []


def test_a_pause_hashes_what_changed_and_no_more(agent, node):
    uid = agent.sandbox()
    agent.change(uid, State.PAUSED)
    agent.change(uid, State.RUNNING)
    agent.guest(uid).remember("value", "new")
    (node.control / "hashed").write_text("")
    agent.change(uid, State.PAUSED)
    # Three of the double's 32 chunks change, and one that had data is checked first. The disk has four.
    assert 0 < sum(map(int, (node.control / "hashed").read_text().split())) < 9 * chunks.CHUNK
