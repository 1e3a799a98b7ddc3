"""Rewinds, history, and a guest that ends by itself. `vm/test_undo.py` has the guest's side."""

import itertools
import json
import time

import pytest

from emberbox import EmberboxError, NotReadyError
from tests.support import plugin
from tests.support.buckets import powered_off
from tests.support.faults import fault
from tests.support.moves import cordoned, node_of, on
from tests.support.nodes import checkpoint_directory, flip_byte
from tests.support.tenant import BUSYBOX, CRASH, SMALL, condition, manifest
from tests.support.undo import DATA, HISTORY, NO_POINTS, mark, marks, point_after_now, points, volume
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::emberbox.CopiedCredentialsWarning")]


def damaged_after_a_checkpoint(tenant, **spec):
    with cordoned(tenant, "node-2"):
        mark(guest := tenant.sandbox("dev", **spec), "good")
    tenant.checkpoint("good", "dev")
    mark(guest, "bad")
    return guest


def test_a_request_counts_once_and_can_be_undone(tenant):
    guest, wanted = damaged_after_a_checkpoint(tenant), {"checkpoint": "good", "point": None, "request": "1"}
    tenant.patch("dev", rewind=wanted, network={"egress": {"allowInternetAccess": False}})
    status = tenant.wait("dev", "Running")["status"]
    assert (marks(guest), status["network"]["egress"]["allowInternetAccess"]) == (["good"] * 2, False)
    plugin.run(tenant, "rewind", "dev", "--undo")
    assert (marks(guest), "rewind" in tenant.get("dev")["spec"]) == (["bad"] * 2, False)

    # As a GitOps tool would put it back.
    tenant.patch("dev", rewind=wanted)
    tenant.wait("dev", "Running")
    assert marks(guest) == ["bad"] * 2
    tenant.sdk("dev").rewind(undo=True)
    assert marks(guest) == ["good"] * 2
    eventually(lambda: len(plugin.run(tenant, "history", "dev").splitlines()) == 2)
    tenant.sdk("dev").delete()
    eventually(lambda: [each["metadata"]["name"] for each in tenant.list("checkpoint")] == ["good"])

    guest = tenant.sandbox("dev", rewind={"checkpoint": "good", "request": "1"})
    assert (tenant.get("dev")["status"]["rewind"]["step"], marks(guest)) == ("Skipped", [])


@pytest.mark.parametrize("state", ["Paused", "Stopped"])
def test_a_sandbox_at_rest_goes_back_and_stays_at_rest(tenant, state):
    guest = damaged_after_a_checkpoint(tenant)
    tenant.set_state("dev", state)
    tenant.sdk("dev").rewind("good")
    assert tenant.get("dev")["status"]["phase"] == state
    tenant.set_state("dev", "Running")
    assert marks(guest) == ["good"] * (2 if state == "Paused" else 1)
    tenant.sdk("dev").rewind(undo=True)
    assert marks(guest) == ["bad"] * (2 if state == "Paused" else 1)


def test_the_checkpoint_of_another_sandbox_comes_from_another_node(tenant):
    mark(tenant.sandbox("other", **on("node-2")), "theirs")
    tenant.sdk("other").checkpoint("theirs")
    tenant.sdk("other").checkpoint("disk", disk_only=True)
    guest = damaged_after_a_checkpoint(tenant)
    tenant.sdk("dev").rewind("theirs")
    assert (marks(guest), guest.hostname(), node_of(tenant, "dev")) == (["theirs"] * 2, "dev", "node-1")
    tenant.sdk("dev").rewind("disk")
    assert marks(guest) == ["theirs"]


def test_a_target_that_is_damaged_missing_or_too_large_changes_nothing(cluster, tenant):
    guest, node = damaged_after_a_checkpoint(tenant), cluster.nodes[0]
    (pin,), vms = node.report().checkpoints, node.vmm_pids()
    flip_byte(node, checkpoint_directory(node, pin.stored.id) / "disk", 2048)
    tenant.patch("dev", rewind={"checkpoint": "good", "request": "1"})
    assert "CheckpointCorrupt" in condition(tenant.wait("dev", "RewindFailed"), "Stalled")["message"]
    with pytest.raises(NotReadyError, match="there is no Checkpoint absent"):
        tenant.sdk("dev").rewind("absent")
    with pytest.raises(EmberboxError, match="no rewind to undo"):
        tenant.sdk("dev").rewind(undo=True)
    assert "rewind" not in tenant.wait("dev", "Running")["spec"]
    assert (marks(guest), node.vmm_pids()) == (["bad"] * 2, vms)

    tenant.sandbox("large", resources=SMALL | {"memory": "256Mi"}, state="Paused")
    tenant.checkpoint("large", "large")
    tenant.kubectl("annotate", "namespace", tenant.namespace, "emberbox.dev/max-memory=200Mi")
    with pytest.raises(NotReadyError, match="larger than this namespace has room for"):
        tenant.sdk("dev").rewind("large")
    assert marks(guest) == ["bad"] * 2


def test_a_rewind_takes_the_verb_fork_on_its_target(tenant):
    def attempt(**target):
        patch = json.dumps({"spec": {"rewind": target | {"request": "1"}}})
        return tenant.attempt(
            "patch", "sandbox", "dev", "--as=ann", "--dry-run=server", "--type=merge", "-p", patch
        )

    tenant.apply(manifest("Sandbox", "dev", source=BUSYBOX, resources=SMALL, state="Stopped"))
    tenant.grant("ann", "sandboxes", "get", "patch")
    tenant.grant("ann", "checkpoints", "fork", names=["hers"])
    eventually(lambda: attempt(checkpoint="hers").returncode == 0)
    assert "needs the verb fork on checkpoints.emberbox.dev his" in attempt(checkpoint="his").stderr
    assert "needs the verb fork on sandboxes.emberbox.dev dev" in attempt(point="hers").stderr


@pytest.mark.long
def test_history_skips_an_idle_guest_follows_a_move_and_mends_a_power_cut(cluster, tenant):
    hooks = {
        "beforeCapture": ["sh", "-c", "echo no > /dev/shm/key"],
        "afterRestore": ["sh", "-c", "echo yes >> /dev/shm/key"],
    }
    with cordoned(tenant, "node-2"):
        guest = tenant.sandbox("dev", history=HISTORY, onMemoryLoss="Rewind", hooks=hooks)
    for value in ("one", "two", "three"):
        mark(guest, value)
        newest = point_after_now(tenant, "dev")
    time.sleep(6.5)
    assert [each["id"] for each in points(tenant, "dev")][1:] == [newest]
    assert guest.recall("key").split() == ["no", "yes"]
    copy = tenant.sandbox("copy", {"checkpoint": newest}, hooks={"afterRestore": ["true"]})
    assert copy.recall("key") == "no"
    tenant.sdk("copy").delete()

    tenant.sdk("dev").move()
    eventually(
        lambda: {each["status"].get("nodes", [0])[0] for each in tenant.list("checkpoint")} == {"node-2"}
    )
    with powered_off(cluster.nodes[1]):
        pass
    eventually(lambda: "wentBackTo" in tenant.get("dev")["status"])
    assert (
        "Whatever it had done after that is lost"
        in condition(tenant.wait("dev", "Running"), "Ready")["message"]
    )
    assert marks(guest) == ["three"] * 2


def test_a_crash_does_not_undo_a_rewind_and_reboots_flush_no_history(tenant):
    def newest_point(before):
        return eventually(lambda: {each["id"] for each in points(tenant, "dev")} - before)

    guest = damaged_after_a_checkpoint(tenant)
    tenant.patch("dev", history={"every": "1h", "keep": 2}, onMemoryLoss="Rewind")
    seen = newest_point(set())
    (first,) = seen
    tenant.sdk("dev").rewind("good")
    for ending in (CRASH, ["reboot"], ["reboot"]):
        seen |= newest_point(seen)
        with pytest.raises(EmberboxError):
            guest.run(*ending)
        newest_point(seen)
        tenant.wait("dev", "Running")
        assert guest.read("value") == "good"
    eventually(lambda: len(points(tenant, "dev")) == 2)
    assert points(tenant, "dev")[0]["id"] == first


def test_a_loss_before_the_next_point_goes_back_to_the_rewind_s_target(tenant):
    def marks_after_a_crash():
        before = tenant.get("dev")["status"]["rewind"]["request"]
        with pytest.raises(EmberboxError):
            guest.run(*CRASH)
        eventually(lambda: tenant.get("dev")["status"]["rewind"]["request"] != before)
        eventually(lambda: tenant.attempt("sandbox", "exec", "dev", "--", "true").returncode == 0)
        tenant.wait("dev", "Running")
        return marks(guest)

    guest, dev = damaged_after_a_checkpoint(tenant), tenant.sdk("dev")
    tenant.patch("dev", history={"every": "1h", "keep": 2}, onMemoryLoss="Rewind")
    eventually(lambda: points(tenant, "dev"))
    mark(guest, "worse")
    tenant.patch("dev", hooks=NO_POINTS)
    dev.rewind("good")
    # An undo replaces the point that is its own target.
    dev.rewind(undo=True)
    assert [marks_after_a_crash() for _ in range(2)] == [["worse"] * 2] * 2
    dev.pause()
    dev.rewind("good")
    dev.resume()
    assert [marks_after_a_crash() for _ in range(2)] == [["good"] * 2] * 2

    tenant.kubectl("delete", "checkpoint", "good")
    tenant.checkpoint("good", "dev")
    with pytest.raises(EmberboxError):
        guest.run(*CRASH)
    tenant.wait("dev", "VMLost")
    time.sleep(1)
    assert tenant.get("dev")["status"]["phase"] == "Failed"


def test_history_says_when_a_hook_would_leave_the_sandbox_without_its_keys(tenant):
    guest = tenant.sandbox("dev", history=HISTORY, hooks={"beforeCapture": ["sh", "-c", "echo no > /key"]})
    eventually(lambda: "Add hooks.afterRestore" in condition(tenant.get("dev"), "Ready")["message"])
    assert (guest.read("key"), points(tenant, "dev")) == (None, [])


def test_a_reboot_boots_and_a_poweroff_holds_until_a_resume(tenant):
    mark(guest := tenant.sandbox("dev", command=["cat", "/value"]), "kept")
    with pytest.raises(EmberboxError):
        guest.run("reboot")
    eventually(lambda: tenant.attempt("sandbox", "logs", "dev").stdout == "kept\n")
    assert marks(guest) == ["kept"]
    for _ in range(2):
        with pytest.raises(EmberboxError):
            guest.run("poweroff")
        assert tenant.wait("dev", "PoweredOff")["status"]["phase"] == "Stopped"
        assert tenant.sdk("dev").logs().wait().stdout == "kept\n"
        assert "`kubectl sandbox resume`" in tenant.attempt("sandbox", "exec", "dev", "--", "true").stderr
        tenant.sdk("dev").resume()
    assert (tenant.get("dev")["status"]["restarts"], "VMLost" in dict(tenant.events("dev"))) == (0, False)
    with pytest.raises(EmberboxError):
        guest.run(*CRASH)
    tenant.wait("dev", "VMLost")


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("mode", "stride"),
    [("kill", 13), *(pytest.param(each, 1, marks=pytest.mark.long) for each in ("kill", "EIO"))],
)
def test_the_agent_is_broken_at_each_step_of_a_rewind(cluster, tenant, mode, stride, record_property):
    def state():
        return [*marks(guest), guest.read("data/value")]

    volume(tenant)
    with cordoned(tenant, "node-2"):
        mark(guest := tenant.sandbox("dev", volumes=DATA), "good")
    guest.write("data/value", "good")
    tenant.checkpoint("good", "dev")
    for number in itertools.count(1, stride):
        mark(guest, number)
        guest.write("data/value", number)
        with fault(cluster.nodes[0], mode, number) as steps:
            tenant.patch("dev", rewind={"checkpoint": "good", "point": None, "request": str(number)})
            eventually(lambda: tenant.get("dev")["status"].get("rewind", {}).get("request") == str(number))  # noqa: B023
            eventually(lambda: tenant.get("dev")["status"]["rewind"]["step"] in ("Done", "Failed"))
            tenant.patch("dev", rewind=None)
            is_done = tenant.wait("dev", "Running")["status"]["rewind"]["step"] == "Done"
        # A kill can come after the sandbox is Ready, as the node tidies up.
        cluster.nodes[0].wait_for_agent()
        assert is_done or mode != "kill"
        if is_done:
            assert state() == ["good"] * 3, number
            tenant.sdk("dev").rewind(undo=True)
        assert state() == [str(number)] * 3, number
        if len(steps) < number:
            break
    assert number > 40
    record_property(f"Steps of a rewind broken ({mode}):", number // stride)
