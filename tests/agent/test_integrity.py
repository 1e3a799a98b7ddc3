"""No restore from a wrong byte, or onto a node that does not fit."""

import hashlib
import json
import os
import re

import pytest

from emberbox_api.sandbox import OnMemoryLoss, State
from tests.support import nodes

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("pulled_image")]

FILES = ["manifest.json", "state", "memory", "memory.sums", "disk", "disk.sums"]
BLOBS = ["rootfs", "firecracker", "jailer", "vmlinux"]


@pytest.fixture
def paused(agent):
    uid = agent.sandbox()
    agent.guest(uid).remember("value", "kept")
    agent.guest(uid).write("file", "kept")
    return agent.change(uid, State.PAUSED)


def path_of(node, paused, name):
    if name in BLOBS:
        return next(node.store.glob(f"blobs/*/{name}"))
    return nodes.checkpoint_directory(node, paused.checkpoint.id) / name


def stall(agent, uid, reason):
    seen = agent.problem(agent.request_change(uid, state=State.RUNNING), reason)
    assert (seen.phase, seen.problem.stalled, agent.node.vmm_pids()) == ("Paused", True, [])
    assert "onMemoryLoss" in seen.problem.message
    return seen.problem.message


def assert_resumes(agent, uid):
    assert agent.settle(uid).restarts == 0
    assert agent.guest(uid).recall("value") == "kept"


def contents(directory):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in directory.iterdir()}


@pytest.mark.parametrize("name", FILES + BLOBS)
def test_a_flipped_byte_stalls_it_until_the_byte_is_put_back(agent, node, paused, name):
    path = path_of(node, paused, name)
    times = path.stat()
    nodes.flip_byte(node, path, 3)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    before = contents(path.parent)
    assert str(path) in stall(agent, paused.uid, "CheckpointCorrupt")
    assert contents(path.parent) == before
    nodes.flip_byte(node, path, 3)
    assert_resumes(agent, paused.uid)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", ["missing", "shorter", "symlink"])
def test_a_file_that_is_not_all_there_stalls_it_until_it_is(agent, node, paused, name, damage):
    path, backup = path_of(node, paused, name), node.directory / "backup"
    path.rename(backup)
    if damage == "symlink":
        path.symlink_to(backup)
    elif damage == "shorter":
        path.write_bytes(b"x")
    expected = {
        "missing": "is missing",
        "shorter": "should have|does not match",
        "symlink": "not a regular file",
    }
    assert re.search(expected[damage], stall(agent, paused.uid, "CheckpointCorrupt"))
    backup.rename(path)
    assert_resumes(agent, paused.uid)


def test_cold_boot_gives_up_a_corrupt_checkpoint_and_keeps_the_disk(agent, node, paused):
    nodes.flip_byte(node, path_of(node, paused, "memory"))
    child = agent.request_sandbox(sandbox=paused.uid)
    agent.problem(child, "CheckpointCorrupt")
    for uid in (child, paused.uid):
        seen = agent.settle(
            agent.request_change(uid, state=State.RUNNING, on_memory_loss=OnMemoryLoss.COLD_BOOT)
        )
        assert (seen.restarts, agent.guest(uid).recall("value"), agent.guest(uid).read("file")) == (
            1,
            None,
            "kept",
        )


def test_a_damaged_base_is_not_built_on(agent, node, paused):
    agent.change(paused.uid, State.RUNNING)
    nodes.flip_byte(node, path_of(node, paused, "memory.sums"))
    again = agent.change(paused.uid, State.PAUSED)
    assert nodes.manifest(node, again.checkpoint.id)["snapshotType"] == "Full"
    assert_resumes(agent, agent.request_change(paused.uid, state=State.RUNNING))


def test_a_new_agent_hashes_a_checkpoint_once(agent, node, paused):
    def bytes_hashed_by_a_restore():
        (node.control / "hashed").write_text("")
        agent.sandbox(sandbox=paused.uid)
        return sum(map(int, (node.control / "hashed").read_text().split()))

    assert bytes_hashed_by_a_restore() == 0
    agent.restart()
    assert bytes_hashed_by_a_restore() > path_of(node, paused, "rootfs").stat().st_size
    assert bytes_hashed_by_a_restore() == 0


def test_the_scrub_shows_damage_in_what_nobody_has_asked_for(agent, node, paused):
    pin = agent.pin(paused.uid)
    agent.restart(upkeep={"scrubEvery": 0.1, "scrubRate": "1Gi"})
    nodes.flip_byte(node, path_of(node, paused, "disk"), 1 << 20)
    for uid in (paused.uid, pin):
        assert "chunk at byte 1048576" in agent.problem(uid, "CheckpointCorrupt").problem.message
    nodes.flip_byte(node, path_of(node, paused, "disk"), 1 << 20)
    for uid in (paused.uid, pin):
        agent.settle(uid)


@pytest.mark.parametrize(
    ("attribute", "field"),
    [("architecture", "architecture"), ("kernel", "hostKernel"), ("cpu", "cpu")],
)
def test_a_changed_host_is_named_with_both_values(agent, node, paused, attribute, field):
    with agent.stopped():
        (node.control / "host").write_text(json.dumps({attribute: "other"}))
    difference = f"{field} was {paused.checkpoint.compatibility.to_json()[field]} and is now other"
    assert difference in stall(agent, paused.uid, "CheckpointIncompatible")
    assert [each.differences for each in agent.call(agent.gateway.preflight()).held] == [[difference]]
    with agent.stopped():
        (node.control / "host").unlink()
    assert_resumes(agent, paused.uid)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("firecracker", "1.13.0"),
        ("snapshotFormat", "7.0.0"),
        ("guestKernel", "sha256:0"),
        ("guestProtocol", 2),
    ],
)
def test_a_checkpoint_that_needs_other_programs_than_it_has_is_refused(agent, node, paused, field, value):
    path, record_path = (
        path_of(node, paused, "manifest.json"),
        node.store / "sandboxes" / paused.uid / "record.json",
    )
    with agent.stopped():
        manifest, record = json.loads(path.read_text()), json.loads(record_path.read_text())
        offered, manifest["compatibility"][field] = manifest["compatibility"][field], value
        path.unlink()
        path.write_bytes(content := json.dumps(manifest).encode())
        record["checkpoint"]["manifest"] = {
            "length": len(content),
            "sha256": hashlib.sha256(content).hexdigest(),
        }
        record_path.write_text(json.dumps(record))
    assert f"{field} was {value} and is now {offered}" in stall(agent, paused.uid, "CheckpointIncompatible")


def test_no_raw_machine_identity_is_stored(node, paused):
    stored = b"".join(path.read_bytes() for path in node.store.rglob("*.json"))
    assert paused.checkpoint.compatibility.host.encode() in stored
    assert node.machine_id().read_bytes() not in stored


def test_a_checkpoint_restores_with_the_firecracker_and_kernel_that_it_holds(agent, node):
    with agent.stopped():
        node.install_firecracker("1.12.1")
    uid = agent.sandbox()
    agent.guest(uid).remember("value", "kept")
    old = agent.change(uid, State.PAUSED).checkpoint.compatibility
    with agent.stopped():
        node.install_firecracker("1.16.1")
        (node.directory / "guest/vmlinux").write_text("a newer kernel")
        node.configure(upkeep={"grace": 0})
    agent.collect()
    report = agent.call(agent.gateway.preflight())
    assert (report.firecracker, [each.firecracker for each in report.held]) == ("1.16.1", ["1.12.1"])

    assert_resumes(agent, agent.request_change(uid, state=State.RUNNING))
    assert agent.change(uid, State.PAUSED).checkpoint.compatibility == old
    agent.change(uid, State.STOPPED)
    new = agent.change(uid, State.PAUSED).checkpoint.compatibility
    assert (new.firecracker, new.snapshot_format, new.guest_kernel != old.guest_kernel) == (
        "1.16.1",
        "10.0.0",
        True,
    )
    assert {each.name.split()[1] for each in agent.collect().removed} == {"firecracker", "jailer", "vmlinux"}


def test_damage_to_the_memory_that_a_guest_maps_gets_no_fresh_digest(agent, node, paused):
    agent.change(paused.uid, State.RUNNING)
    memory = path_of(node, paused, "memory")
    offset = memory.read_bytes().index(b"kept")
    nodes.flip_byte(node, memory, offset)
    seen = agent.problem(agent.request_change(paused.uid, state=State.PAUSED), "CheckpointCorrupt")
    assert (seen.phase, seen.problem.stalled) == ("Running", True)
    nodes.flip_byte(node, memory, offset)
    agent.settle(paused.uid)
    assert_resumes(agent, agent.request_change(paused.uid, state=State.RUNNING))
