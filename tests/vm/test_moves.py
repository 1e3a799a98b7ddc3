"""Real guests on two nodes. The second one joins the shared cluster for these tests only."""

import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from emberbox import NotReadyError
from emberbox_local.nodes.node import peer_port_name
from tests.support.clusters import boot, drop_lease, start_dying_operator
from tests.support.curl import curl
from tests.support.faults import arm, fault
from tests.support.moves import (
    ask_to_move,
    class_of,
    cordoned,
    drain,
    holdings,
    move_has_ended,
    node_of,
    on,
    set_cordon,
)
from tests.support.nodes import EMULATED_CONTROL, flip_byte, reconfigure_emulated
from tests.support.tenant import BUSYBOX, SMALL, condition, manifest, sandbox_set
from tests.support.undo import DATA, volume
from tests.support.waiting import eventually
from tests.vm.conftest import TIMEOUT

pytestmark = pytest.mark.timeout(1200)

COUNT = "n=0; while [ ! -e /dev/shm/stop ]; do echo $((n += 1)); read -t 0.5 <> /dev/shm/never; done"
TEMPLATE = {
    "resources": SMALL,
    "setup": ["echo warm > /dev/shm/index.html; mkfifo /dev/shm/never"],
    "command": ["httpd", "-f", "-p", "8000", "-h", "/dev/shm"],
    "readinessProbe": {"httpGet": {"port": 8000}, "timeoutSeconds": 30},
}


@pytest.fixture(scope="module")
def pair(two_nodes):
    """With the template `base`."""
    tenant = two_nodes.tenant
    tenant.apply(manifest("Checkpoint", "base", source={"template": BUSYBOX | TEMPLATE | on("node-1")}))
    tenant.wait("base", "Ready", kind="checkpoint")
    return tenant, *two_nodes.nodes


@pytest.fixture
def scene(pair):
    yield pair
    tenant = pair[0]
    tenant.kubectl("delete", "sandboxsets,sandboxes", "--all")


def start_on_first(tenant, name):
    with cordoned(tenant, "node-2"):
        return tenant.sandbox(name, {"checkpoint": "base"}, ttl={"duration": "1h"})


def test_six_children_run_on_both_nodes_and_the_second_fetches_the_template_once(scene):
    tenant, _, second = scene
    with fault(second, "kill", 0) as steps:
        # At this size a few fill a node enough for the other to be the better one.
        tenant.apply(sandbox_set("set", 6, source={"checkpoint": "base"}, resources={"cpu": 8}))
        tenant.wait("set", "Ready", kind="sandboxset")
    placed = [node_of(tenant, f"set-{number}") for number in range(6)]
    assert placed.count("node-2") >= 2
    assert placed.count("node-1") >= 2
    assert sum(step.startswith("os.rename in publish") and " move:" in step for step in steps) == 1
    assert tenant.get("base", "checkpoint")["status"]["nodes"] == ["node-1", "node-2"]
    assert tenant.guest(name := f"set-{placed.index('node-2')}").sh(
        "wget -qO- localhost:8000; hostname"
    ).split() == ["warm", name]


def test_a_counter_survives_a_drain_and_a_move_back_and_no_client_notices(scene):
    tenant, first, _ = scene
    guest = start_on_first(tenant, "dev")
    url, before = tenant.kubectl("sandbox", "url", "dev", "8000").strip(), tenant.get("dev")["status"]
    is_done = threading.Event()

    def request_until_done():
        answers = []
        while not is_done.wait(3):
            answers.append(curl(url))
        return answers

    with tenant.sdk("dev").exec(COUNT) as counter, ThreadPoolExecutor() as threads:
        assert counter.read().data.startswith(b"1\n")
        output, requests = threads.submit(counter.wait), threads.submit(request_until_done)
        try:
            drain(tenant, first)
            assert node_of(tenant, "dev") == "node-2"
            set_cordon(tenant, "node-1", False)
            tenant.kubectl("sandbox", "move", "dev", "--to=node-1")
        finally:
            set_cordon(tenant, "node-1", False)
            is_done.set()
            guest.sh("sleep 1; touch /dev/shm/stop")
    numbers = list(map(int, output.result().stdout.split()))
    assert (numbers, len(numbers) > 10) == (list(range(numbers[0], numbers[0] + len(numbers))), True)
    assert set(requests.result()) == {"warm\n"}
    after = tenant.get("dev")["status"]
    assert [after[each] for each in ("nodeName", "id", "expiresAt")] == [
        "node-1",
        before["id"],
        before["expiresAt"],
    ]


def test_unflushed_writes_to_a_volume_reach_its_next_holder_on_another_node(scene):
    tenant = scene[0]
    volume(tenant)
    tenant.sandbox("first", {"checkpoint": "base"}, volumes=DATA, **on("node-1")).write("data/value", "kept")
    tenant.sdk("first").delete()
    assert (
        tenant.sandbox("next", {"checkpoint": "base"}, volumes=DATA, **on("node-2")).read("data/value")
        == "kept"
    )
    tenant.kubectl("delete", "sandboxvolumes,sandboxes", "--all")


def test_a_disk_alone_has_what_the_guest_had_not_flushed_and_boots_on_the_other_node(scene):
    tenant, _, _ = scene
    guest = start_on_first(tenant, "dev")
    guest.write("file", "unflushed")
    tenant.kubectl("sandbox", "checkpoint", "dev", "--disk-only", "--name=disk")
    guest.write("file", "later")
    spec = {"readinessProbe": {"exec": {"command": ["true"]}, "timeoutSeconds": 30}, **on("node-2")}
    copy = tenant.sandbox("copy", {"checkpoint": "disk"}, **spec)
    assert copy.sh("cat /file; ls /dev/shm; hostname").split() == ["unflushed", "copy"]
    tenant.kubectl("delete", "checkpoint", "disk")


@pytest.mark.long
@pytest.mark.parametrize(
    ("victim", "step"),
    [
        pytest.param(1, "replace_with_clone", id="the target has the data, and no record of it"),
        pytest.param(0, "^open.*add:", id="the source is to drop its copy"),
        pytest.param(0, "answer.to.PUT..snapshot.create", id="the first pass is frozen"),
        pytest.param(0, "rmtree.in.remove:[0-9]+...remove", id="the source has paused"),
        pytest.param(1, "answer.to.PUT..snapshot.load", id="the target has started it"),
    ],
)
def test_an_agent_is_killed_at_a_decisive_step(scene, victim, step):
    tenant, *nodes = scene
    guest = start_on_first(tenant, "dev")
    guest.remember("value", "kept")
    with fault(nodes[victim], "kill", step) as steps:
        ask_to_move(tenant, "dev", 1)
        eventually(lambda: move_has_ended(tenant, "dev", 1), TIMEOUT)
        eventually(lambda: sum(holdings(node).count("sandboxes") for node in nodes) == 1, TIMEOUT)
    assert re.search(step, steps[-1])
    tenant.wait("dev", "Running")
    assert (guest.recall("value"), sum(len(node.vmm_pids()) for node in nodes)) == ("kept", 1)


@pytest.mark.long
def test_a_stopped_sandbox_moves_and_its_fork_boots_at_once(scene):
    tenant, _, _ = scene
    start_on_first(tenant, "dev").write("file", "kept")
    tenant.patch("dev", readinessProbe={"exec": {"command": ["true"]}, "timeoutSeconds": 30})
    tenant.set_state("dev", "Stopped")
    tenant.sdk("dev").move("node-2")
    assert tenant.sandbox("fork", {"sandbox": "dev"}).read("file") == "kept"


@pytest.mark.long
def test_a_flipped_byte_is_named_and_the_guest_resumes_where_it_was(scene):
    tenant, first, _ = scene
    start_on_first(tenant, "dev").remember("value", "kept")
    id = tenant.set_state("dev", "Paused")["status"]["checkpoint"]["id"]
    flip_byte(first, state := first.store / "checkpoints" / id / "state")
    with pytest.raises(NotReadyError, match="CheckpointCorrupt: The state from node-1"):
        tenant.sdk("dev").move()
    flip_byte(first, state)
    tenant.set_state("dev", "Running")
    assert tenant.guest("dev").recall("value") == "kept"


def test_a_canary_tries_a_pair_of_nodes(scene):
    tenant, _, _ = scene
    printed = tenant.kubectl("sandbox", "preflight", "--to=node-2", f"--image={BUSYBOX['image']}")
    assert (printed, tenant.list()) == ("A canary has moved from node-1 to node-2 with its memory.\n", [])


@pytest.mark.long
def test_each_obstacle_is_named_and_the_source_runs_on(scene):
    tenant, first, second = scene
    guest = start_on_first(tenant, "dev")
    guest.remember("value", "kept")
    vmms = first.vmm_pids()

    def assert_refused(words):
        with pytest.raises(NotReadyError, match=words):
            tenant.sdk("dev").move()
        assert (first.vmm_pids(), guest.recall("value")) == (vmms, "kept")

    def assert_held_up(pattern):
        eventually(
            lambda: re.search(pattern, condition(tenant.get("dev"), "Moving").get("message", "")), TIMEOUT
        )
        assert (first.vmm_pids(), guest.recall("value")) == (vmms, "kept")

    reconfigure_emulated(second, host={"cpu": "other"})
    eventually(lambda: class_of(tenant, "node-1") != class_of(tenant, "node-2"))
    assert_refused("1 of another class")
    reconfigure_emulated(second, quotas={"keepFree": "1Ti"})
    eventually(lambda: class_of(tenant, "node-1") == class_of(tenant, "node-2"))
    assert_refused("QuotaExceeded: Its checkpoint needs room")
    reconfigure_emulated(second, quotas={})

    port = tenant.ports[peer_port_name(1)]
    forged = curl(
        "-k", "-H", "Authorization: Bearer forged", f"https://127.0.0.1:{port}/v1/files/manifest.json"
    )
    assert forged == "this node has issued no such ticket"

    reconfigure_emulated(first, transfers={"ticketLifetime": 0.001})
    ask_to_move(tenant, "dev", 1)
    assert_held_up("the ticket has expired")
    rule = "type filter hook input priority -9; tcp dport 7448 reject with tcp reset;"
    first.run(f"nft 'add table inet cut; add chain inet cut in {{ {rule} }}'")
    try:
        reconfigure_emulated(first, transfers={})
        tenant.wait("dev", "Running")
        assert_held_up("TransferFailed: The transfer from node-1(?!.*expired)")
    finally:
        first.run("nft delete table inet cut")
    eventually(lambda: move_has_ended(tenant, "dev", 1), TIMEOUT)
    tenant.sdk("dev").move("node-2")
    assert guest.recall("value") == "kept"


@pytest.mark.long
def test_the_operator_is_killed_after_each_request(scene):
    tenant, *nodes = scene
    plane, deaths = tenant.control_plane, 0
    start_on_first(tenant, "dev").remember("value", "kept")
    plane.operator.stop()
    ask_to_move(tenant, "dev", 1)
    try:
        while not move_has_ended(tenant, "dev", 1):
            assert (deaths := deaths + 1) < 40
            start_dying_operator(plane, plane.operator)
            eventually(lambda: not plane.operator.pid, TIMEOUT)
    finally:
        plane.operator.stop()
        drop_lease(plane)
        plane.start_operator("--lease-seconds=600")
    eventually(lambda: "sandboxes" not in holdings(nodes[0]), TIMEOUT)
    assert [len(node.vmm_pids()) for node in nodes] == [0, 1]
    assert (tenant.guest("dev").recall("value"), deaths >= 10) == ("kept", True)


@pytest.mark.long
def test_a_node_that_reboots_with_an_old_copy_does_not_run_it(scene):
    tenant, first, second = scene
    plane = tenant.control_plane
    with cordoned(tenant, "node-1"):
        tenant.sandbox("dev", {"checkpoint": "base"}).remember("value", "kept")
    # Its agent dies when it is told to drop its copy, and stays down.
    second.run(f"touch {EMULATED_CONTROL}/hold")
    arm(second, "kill", "^open.*add:")
    tenant.sdk("dev").move()
    eventually(lambda: not second.report())
    plane.operator.stop()
    try:
        second.daemon.stop(signal.SIGKILL)
        boot(second)
        eventually(
            lambda: [(each.phase, each.settled) for each in second.report().sandboxes] == [("Paused", True)]
        )
        assert [len(node.vmm_pids()) for node in (first, second)] == [1, 0]
    finally:
        plane.start_operator("--lease-seconds=600")
    eventually(lambda: "sandboxes" not in holdings(second))
    assert tenant.guest("dev").recall("value") == "kept"
