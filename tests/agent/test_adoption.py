"""What a new agent does with what an old one left."""

import json
import stat
import subprocess
import sys

import pytest

from emberbox_agent.vmm.process import ProcessId
from emberbox_api.names import Kind
from emberbox_api.sandbox import OnMemoryLoss, State
from emberbox_node.client import AgentCallError
from tests.doubles.node import write_script
from tests.support.nodes import leftovers

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("pulled_image")]


def record_path(node, uid):
    return node.store / "sandboxes" / uid / "record.json"


@pytest.mark.parametrize("signal", ["KILL", "TERM"])
def test_vms_outlive_the_agent(agent, node, signal):
    uids = [agent.sandbox() for _ in range(3)]
    for uid in uids:
        agent.guest(uid).remember("value", uid)
    pids = node.vmm_pids()
    with agent.stopped(signal):
        assert node.vmm_pids() == pids
    assert [agent.guest(uid).recall("value") for uid in uids] == uids
    assert node.vmm_pids() == pids


def test_a_stranger_with_the_same_pid_is_neither_adopted_nor_killed(agent, node):
    uid = agent.sandbox()
    with subprocess.Popen(["sleep", "60"]) as stranger:
        with agent.stopped():
            node.kill_vmms()
            record = json.loads(record_path(node, uid).read_text())
            earlier = ProcessId.of(stranger.pid).start_time - 1
            record["vm"]["process"] |= {"pid": stranger.pid, "startTime": earlier}
            record_path(node, uid).write_text(json.dumps(record))
        agent.problem(uid, "VMLost")
        agent.delete(uid)
        assert stranger.poll() is None
        stranger.kill()


def test_after_a_reboot_paused_ones_are_whole_and_running_ones_follow_their_policy(agent, node):
    paused, stalling, rebooting = uids = [agent.sandbox() for _ in range(3)]
    for uid in uids:
        agent.guest(uid).remember("value", "kept")
        agent.guest(uid).write("file", "kept")
    agent.change(paused, State.PAUSED)
    agent.settle(agent.request_change(rebooting, on_memory_loss=OnMemoryLoss.COLD_BOOT))
    with agent.stopped():
        node.kill_vmms()
    assert agent.problem(stalling, "VMLost").phase == "Failed"
    assert agent.settle(rebooting).restarts == 1
    agent.change(stalling, State.STOPPED)
    for uid, recalled in zip(uids, ("kept", None, None), strict=True):
        agent.change(uid, State.RUNNING)
        assert (agent.guest(uid).recall("value"), agent.guest(uid).read("file")) == (recalled, "kept")


@pytest.mark.parametrize(
    ("name", "answer"), [("PreparingForShutdown", "b true"), ("SystemState", 's "stopping"')]
)
def test_a_node_that_shuts_down_in_good_order_pauses_first_whatever_the_quota(agent, node, name, answer):
    agent.restart(quotas={"nodeCheckpoints": "1Mi"})
    uid = agent.sandbox()
    agent.guest(uid).remember("value", "kept")
    write_script(
        node.programs / "busctl", f"""if [ "$5" = {name} ]; then echo '{answer}'; else echo 'b false'; fi"""
    )
    with agent.stopped("TERM"):
        assert node.vmm_pids() == []
    assert agent.settle(uid).phase == "Running"
    assert agent.guest(uid).recall("value") == "kept"


def test_a_second_agent_on_one_directory_is_refused(agent, node):
    agent.wait_until_up()
    script = (
        "import sys; from emberbox_agent.store import volume, layout; volume.lock(layout.Path(sys.argv[1]))"
    )
    second = subprocess.run(
        [sys.executable, "-c", script, node.directory / "data"], capture_output=True, text=True
    )
    assert "another agent is using" in second.stderr


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (
            "record.json",
            lambda text: text.replace('"format": 1', '"format": 2'),
            "has format 2.*upgrade the agent",
        ),
        ("desired.json", lambda text: text.replace('"format": 1', '"format": 2'), "has format 2"),
        ("record.json", lambda text: text[:20], "is damaged"),
        ("record.json", None, "is missing"),
        ("desired.json", None, "is missing"),
    ],
)
def test_what_cannot_be_read_is_reported_and_left_alone(agent, node, file, damage, message):
    uid, neighbour = agent.sandbox(State.PAUSED), agent.sandbox()
    agent.change(uid, State.RUNNING)
    agent.guest(uid).remember("value", "kept")
    path, before = record_path(node, uid).with_name(file), sorted(leftovers(node))
    original = path.read_text()
    with agent.stopped():
        node.configure(upkeep={"grace": 0})
        path.write_text(damage(original)) if damage else path.unlink()

    for request in (agent.operator.put(Kind.SANDBOX, agent.desired[uid]), agent.operator.delete(uid)):
        with pytest.raises(AgentCallError, match=message):
            agent.call(request)
    report = agent.collect()
    assert (report.removed, str(path) in report.refusal, len(report.kept)) == ([], True, 1)
    assert agent.guest(neighbour).hostname()
    assert sorted(leftovers(node)) == before
    assert (path.read_text() == damage(original)) if damage else not path.exists()

    with agent.stopped():
        path.write_text(original)
    assert agent.guest(uid).recall("value") == "kept"


def test_every_record_has_a_format_and_only_root_can_reach_it(agent, node):
    agent.pin(agent.sandbox())
    names = set()
    for path in node.store.rglob("*.json"):
        assert json.loads(path.read_text())["format"] == 1
        names.add((path.relative_to(node.store).parts[0], path.name if len(path.name) < 20 else "image"))
    assert len(names) == 6
    for directory in (path for path in node.store.parent.rglob("*") if path.is_dir()):
        assert stat.S_IMODE(directory.stat().st_mode) == 0o700, directory


def test_a_symlink_in_place_of_a_disk_or_a_directory_is_refused(agent, node):
    uid = agent.sandbox()
    agent.change(uid, State.STOPPED)
    disk, elsewhere = record_path(node, uid).with_name("disk.ext4"), node.directory / "elsewhere"
    disk.rename(elsewhere)
    disk.symlink_to(elsewhere)
    assert (
        "symbolic links"
        in agent.problem(agent.request_change(uid, state=State.RUNNING), "NodeError").problem.message
    )
    with agent.stopped():
        elsewhere.rename(disk)
        disk.parent.rename(elsewhere)
        disk.parent.symlink_to(elsewhere)
    assert "not a plain directory" in agent.collect().refusal
    with agent.stopped():
        disk.parent.unlink()
        elsewhere.rename(disk.parent)
    agent.settle(uid)


def test_garbage_of_any_depth_is_swept(agent, node):
    with agent.stopped():
        node.run(f"cd {node.store}/scratch; mkdir -p {'d/' * 1500}")
    assert not (node.store / "scratch/d").exists()
