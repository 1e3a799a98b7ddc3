"""What the collector removes, and above all what it does not."""

import os
import shutil
import time

import pytest

from emberbox_api.sandbox import State
from tests.doubles.node import TIMEOUTS
from tests.support import nodes
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def age(node, seconds):
    for pattern in ("checkpoints/*", "images/*", "blobs/*"):
        for path in node.store.glob(pattern):
            os.utime(path, (time.time() - seconds,) * 2)


def kinds(report):
    return sorted(each.kind for each in report.removed)


@pytest.fixture
def garbage(agent, node):
    """An image that nothing uses, and a checkpoint that nothing holds any more."""
    paused = agent.change(agent.sandbox(), State.PAUSED)
    stray = node.store / "checkpoints" / ("0" * 64)
    shutil.copytree(
        nodes.checkpoint_directory(node, paused.checkpoint.id), stray, ignore=shutil.ignore_patterns("disk")
    )
    agent.delete(paused.uid)
    yield stray
    shutil.rmtree(stray, ignore_errors=True)


def test_garbage_goes_after_an_hour_and_a_dry_run_only_tells(agent, node, garbage):
    age(node, 3500)
    assert agent.collect().removed == []
    age(node, 3700)
    planned = agent.collect(dry_run=True)
    assert (kinds(planned), garbage.exists()) == (["blob", "checkpoint", "image"], True)
    assert agent.collect() == planned
    assert (garbage.exists(), list(node.store.glob("images/*")), list(node.store.glob("blobs/*/rootfs"))) == (
        False,
        [],
        [],
    )
    agent.sandbox()


def test_it_also_runs_by_itself(agent, node):
    agent.restart(upkeep={"collectEvery": 0.1, "grace": 0.5})
    agent.delete(agent.sandbox())
    eventually(lambda: not list(node.store.glob("images/*")))


def test_a_checkpoint_whose_maker_left_no_trace_is_reported_and_kept_whole(agent, node):
    paused = agent.change(agent.sandbox(), State.PAUSED)
    with agent.stopped():
        shutil.rmtree(node.store / "sandboxes" / paused.uid)
    age(node, 7200)
    report = agent.collect(dry_run=True)
    assert (report.removed, [paused.checkpoint.id in each for each in report.kept]) == ([], [True])
    assert kinds(agent.collect(orphans=True)) == ["blob", "checkpoint", "image"]


def test_the_hour_runs_from_the_last_use(agent, node):
    uid = agent.sandbox()
    age(node, 7200)
    agent.collect()
    agent.delete(uid)
    assert agent.collect().removed == []


@pytest.mark.parametrize("holder", ["paused", "fork", "pin", "stopped", "lost"])
def test_what_anything_needs_is_kept(agent, node, holder):
    uid = source = agent.sandbox()
    agent.guest(uid).write("file", "kept")
    if holder in ("fork", "pin"):
        uid = agent.pin(source) if holder == "pin" else agent.sandbox(sandbox=source)
        agent.delete(source)
    elif holder == "lost":
        node.kill_vmms()
        agent.problem(uid, "VMLost")
    else:
        agent.change(uid, State(holder.capitalize()))
    age(node, 7200)
    assert agent.collect().model_dump() == {"removed": [], "kept": [], "refusal": None}

    uid = agent.sandbox(checkpoint=uid) if holder == "pin" else uid
    agent.change(uid, State.STOPPED)
    agent.change(uid, State.RUNNING)
    assert agent.guest(uid).read("file") == "kept"


def test_a_date_in_the_future_stops_it(agent, node, garbage):
    age(node, 7200)
    os.utime(next(node.store.glob("blobs/*")), (time.time() + 3600,) * 2)
    report = agent.collect()
    assert (report.removed, "in the future" in report.refusal, garbage.exists()) == ([], True, True)


def test_a_scan_that_fails_stops_it(agent, node, garbage):
    paused = agent.change(agent.sandbox(), State.PAUSED)
    nodes.flip_byte(node, nodes.checkpoint_directory(node, paused.checkpoint.id) / "manifest.json")
    age(node, 7200)
    report = agent.collect()
    assert (report.removed, paused.checkpoint.id in report.refusal, garbage.exists()) == ([], True, True)


def test_an_orphan_runs_again_if_its_object_comes_back(agent, node):
    uid = agent.sandbox()
    agent.guest(uid).remember("value", "kept")
    assert agent.call(agent.operator.orphan(uid))
    agent.wait(uid, lambda seen: seen.phase == "Paused")
    agent.restart()
    assert (agent.wait(uid).phase, node.vmm_pids()) == ("Paused", [])
    agent.wait(agent.put(agent.desired[uid]), lambda seen: seen.phase == "Running")
    assert agent.collect(orphans=True).removed == []
    assert agent.guest(uid).recall("value") == "kept"


def test_beyond_the_cache_s_size_an_unused_image_goes_sooner(agent, node):
    agent.restart(images={"cacheSize": "1Ki"}, timeouts=TIMEOUTS | {"longestRetry": 600})
    uid = agent.sandbox()
    age(node, 120)
    assert agent.collect().removed == []
    agent.delete(uid)
    assert agent.collect().removed == []
    age(node, 120)
    assert kinds(agent.collect(dry_run=True)) == ["blob", "image"]
    agent.restart(images={"cacheSize": "1Ki"}, timeouts=TIMEOUTS | {"longestRetry": 0.1})
    eventually(lambda: not list(node.store.glob("blobs/*/rootfs")))


def test_an_unused_image_gives_way_when_the_store_is_short(agent, node):
    agent.delete(agent.sandbox())
    age(node, 120)
    assert list(node.store.glob("blobs/*/rootfs"))
    agent.restart(quotas={"keepFree": "100Ti"})
    eventually(lambda: not list(node.store.glob("blobs/*/rootfs")))
