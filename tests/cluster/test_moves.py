"""Moves between two real agents. `test_move_faults.py` breaks them. `vm/test_moves.py` has real guests."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from emberbox import NotReadyError
from tests.support.moves import (
    class_of,
    cordoned,
    drain,
    fail_to_drain,
    guards,
    holdings,
    node_of,
    on,
    set_cordon,
)
from tests.support.nodes import leftovers
from tests.support.tenant import BUSYBOX, CRASH, SMALL, condition, manifest
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

KEPT = ("id", "expiresAt", "network", "imageDigest", "resources", "restarts", "exitCode")


@pytest.fixture
def first(tenant):
    """A function that starts a sandbox on node-1, and leaves it free to move."""

    def start(name, *arguments, **spec):
        with cordoned(tenant, "node-2"):
            return tenant.sandbox(name, *arguments, **spec)

    yield start
    set_cordon(tenant, "node-1", False)


@pytest.mark.parametrize("state", ["Running", "Paused", "Stopped"])
def test_it_moves_there_and_back_with_all_that_it_has(cluster, tenant, first, state):
    spec = {"ttl": {"duration": "1h"}, "network": {"egress": {"allowOut": ["192.0.2.1"]}}}
    guest = first("dev", command=["echo", "once", ">>", "/log"], env=[{"name": "A", "value": "b"}], **spec)
    guest.remember("value", "kept")
    eventually(lambda: condition(tenant.get("dev"), "Completed")["status"] == "True")
    before = tenant.set_state("dev", state)
    for source, target in (cluster.nodes, reversed(cluster.nodes)):
        assert (
            tenant.kubectl("sandbox", "move", "dev", "--to", target.name)
            == "sandbox.emberbox.dev/dev moved\n"
        )
        after = tenant.get("dev")
        assert (after["status"]["nodeName"], after["status"]["phase"]) == (target.name, state)
        assert [after["status"].get(each) for each in KEPT] == [before["status"].get(each) for each in KEPT]
        assert after["metadata"]["generation"] == before["metadata"]["generation"]
        eventually(lambda: leftovers(source) == [])  # noqa: B023
    tenant.set_state("dev", "Running")
    has_memory = state != "Stopped"
    assert (guest.recall("value"), guest.sh("printenv A")) == ("kept" if has_memory else None, "b")
    assert guest.read("log").split() == ["once"] * (1 if has_memory else 2)
    eventually(lambda: ("Moved", "Moved from node-2 to node-1.") in tenant.events("dev"))


def test_a_request_that_cannot_be_met_says_why_and_does_not_spoil_the_next(tenant, first):
    first("dev")
    assert "There is no Node nope" in tenant.attempt("sandbox", "move", "dev", "--to=nope").stderr
    with cordoned(tenant, "node-2"):
        refusal = tenant.attempt("sandbox", "move", "dev", "--to=node-2").stderr
    assert refusal.endswith("stays on node-1: Unschedulable: No node can take it: 1 cordoned.\n")
    same = tenant.attempt("sandbox", "move", "dev", "--to=node-1")
    assert (same.returncode, same.stderr) == (0, "dev is already on node-1.\n")
    tenant.kubectl("annotate", "--overwrite", "sandbox", "dev", "emberbox.dev/move=by-hand")
    eventually(lambda: node_of(tenant, "dev") == "node-2")


def test_commands_that_come_during_moves_are_held_and_run_once(tenant, first):
    hooks = {
        "beforeCapture": ["echo", "drop", ">>", "/hooks"],
        "afterRestore": ["echo", "get", ">>", "/hooks"],
    }
    guest, count = first("dev", hooks=hooks), 0
    with ThreadPoolExecutor() as threads:
        moves = threads.submit(lambda: [tenant.sdk("dev").move() for _ in range(3)])
        while not moves.done():
            guest.sh(f"echo {count} >> /dev/shm/log")
            count += 1
    moves.result()
    assert guest.recall("log").split() == list(map(str, range(count)))
    assert guest.read("hooks").split() == ["drop", "get"] * 6


def test_a_command_that_is_under_way_ends_on_the_other_node_and_runs_once(tenant, first):
    guest = first("dev")
    # After a failure, only the sandbox's deletion ends it. So nothing may wait for its thread.
    command = ThreadPoolExecutor().submit(guest.sh, "linger echo once >> /dev/shm/log")
    eventually(lambda: guest.run("cat", "/dev/shm/log").stdout)
    assert not command.done()
    tenant.sdk("dev").move()
    command.result(tenant.timeout)
    assert guest.recall("log").split() == ["once"]


def test_a_drain_empties_the_node_and_returns_only_then(cluster, tenant, first):
    names = [f"dev-{number}" for number in range(5)]
    for name in names:
        first(name).remember("value", name)
    tenant.checkpoint("kept", "dev-0")
    tenant.set_state("dev-1", "Paused")
    first("never-booted", state="Stopped")
    first("failed")
    tenant.attempt("sandbox", "exec", "failed", "--", *CRASH)
    tenant.wait("failed", "VMLost")
    with cordoned(tenant, "node-2"):
        secret = {"name": "A", "valueFrom": {"secretKeyRef": {"name": "absent", "key": "a"}}}
        tenant.apply(
            manifest("Sandbox", "no-image", source={"image": "emberbox.local/absent"}),
            manifest("Sandbox", "no-secret", source={"checkpoint": "kept"}, env=[secret]),
        )
        tenant.wait("no-image", "ImagePullFailed")
        tenant.wait("no-secret", "SecretNotFound")

    drain(tenant, cluster.nodes[0])
    assert {each["status"]["nodeName"] for each in tenant.list()} == {"node-2"}
    eventually(lambda: tenant.get("kept", "checkpoint")["status"]["nodes"] == ["node-2"])
    for name in ("dev-1", "never-booted"):
        tenant.set_state(name, "Running")
    assert [tenant.guest(name).recall("value") for name in names] == names
    assert tenant.sandbox("restored", {"checkpoint": "kept"}).recall("value") == "dev-0"
    tenant.wait("no-secret", "SecretNotFound")
    tenant.wait("failed", "VMLost")
    assert list(guards(tenant)) == ["node-2"]


def test_what_cannot_move_blocks_a_drain_and_says_why_until_it_is_called_off(cluster, tenant, first):
    tenant.sandbox("pinned", **on("node-1")).remember("value", "kept")
    fail_to_drain(tenant, cluster.nodes[0])
    moving = condition(tenant.get("pinned"), "Moving")
    assert (moving["status"], "1 not matched by nodeSelector" in moving["message"]) == ("False", True)
    blocked = f"{tenant.namespace}/pinned cannot move"
    eventually(lambda: blocked in tenant.kubectl("get", "events", "-n", "default"))

    set_cordon(tenant, "node-1", False)
    eventually(lambda: not condition(tenant.get("pinned"), "Moving"))
    eventually(lambda: ["deletionTimestamp" in pod["metadata"] for pod in guards(tenant).values()] == [False])
    assert (node_of(tenant, "pinned"), tenant.guest("pinned").recall("value")) == ("node-1", "kept")


def test_an_autoscaler_s_taint_and_eviction_empty_a_node_too(cluster, tenant, first):
    first("dev")
    guard = eventually(lambda: guards(tenant).get("node-1"))["metadata"]
    tenant.kubectl("taint", "node", "node-1", "karpenter.sh/disrupted:NoSchedule")
    try:
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": guard["name"]}}
        tenant.request(
            "POST", f"/api/v1/namespaces/{guard['namespace']}/pods/{guard['name']}/eviction", eviction
        )
        eventually(lambda: "node-1" not in guards(tenant))
        assert (node_of(tenant, "dev"), leftovers(cluster.nodes[0])) == ("node-2", [])
    finally:
        tenant.kubectl("taint", "node", "node-1", "karpenter.sh/disrupted-")


def test_the_operator_can_write_no_pod_but_a_harmless_guard(tenant, first):
    first("dev")
    guard = eventually(lambda: guards(tenant).get("node-1"))
    spec = {
        name: value for name, value in guard["spec"].items() if name not in ("priority", "preemptionPolicy")
    }
    container, labels = spec["containers"][0], guard["metadata"]["labels"]

    def refusal(labels=labels, **changes):
        pod = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "x", "labels": labels},
            "spec": spec | changes,
        }
        arguments = (
            "-n",
            "emberbox-system",
            "--as=emberbox-operator",
            "--dry-run=server",
            "--validate=false",
        )
        return tenant.attempt("create", *arguments, "-f", "-", input=json.dumps(pod)).stderr

    assert refusal() == ""
    assert "only guard pods" in refusal(labels={})
    for changes in (
        {"hostPID": True},
        {"volumes": [{"name": "root", "hostPath": {"path": "/"}}]},
        {"automountServiceAccountToken": True},
        {"containers": [container | {"securityContext": {"allowPrivilegeEscalation": True}}]},
        {"containers": [container | {"command": ["sh"]}]},
        {"containers": [container | {"lifecycle": {"postStart": {"exec": {"command": ["sh"]}}}}]},
    ):
        assert "no privileges" in refusal(**changes)


def test_a_paused_sandbox_whose_node_is_full_resumes_on_another(tenant, first):
    first("dev").remember("value", "kept")
    tenant.set_state("dev", "Paused")
    first("large", resources=SMALL | {"cpu": 16})
    assert tenant.set_state("dev", "Running")["status"]["nodeName"] == "node-2"
    assert tenant.guest("dev").recall("value") == "kept"


def test_another_class_takes_memory_only_if_allowed_and_else_on_memory_loss_decides(
    cluster, reconfigure, tenant, first
):
    for name, on_loss in (("stalls", "Stall"), ("boots", "ColdBoot")):
        first(name, onMemoryLoss=on_loss).remember("value", "kept")
        tenant.guest(name).write("file", "kept")
    old = class_of(tenant, "node-1")
    assert class_of(tenant, "node-2") == old
    reconfigure(cluster.nodes[1], host={"kernel": "patched"})
    new = eventually(lambda: class_of(tenant, "node-2") != old and class_of(tenant, "node-2"))

    with pytest.raises(
        NotReadyError, match=f"stays on node-1: .* 1 of another class. It needs a node of class {old}"
    ):
        tenant.sdk("stalls").move()
    fail_to_drain(tenant, cluster.nodes[0])
    eventually(lambda: node_of(tenant, "boots") == "node-2")
    assert tenant.wait("boots", "Running")["status"]["restarts"] == 1
    assert (tenant.guest("boots").recall("value"), tenant.guest("boots").read("file")) == (None, "kept")
    assert (node_of(tenant, "stalls"), tenant.guest("stalls").recall("value")) == ("node-1", "kept")

    reconfigure(
        cluster.nodes[1], host={"kernel": "patched"}, transfers={"classPairs": [{"from": old, "to": new}]}
    )
    eventually(lambda: "node-1" not in guards(tenant))
    tenant.wait("stalls", "Running")
    assert (node_of(tenant, "stalls"), tenant.guest("stalls").recall("value")) == ("node-2", "kept")


def test_one_that_needs_a_vm_only_to_stop_does_not_wander_between_full_nodes(tenant, first):
    first("dev", state="Paused")
    for node in ("node-1", "node-2"):
        tenant.sandbox(f"fills-{node}", resources=SMALL | {"cpu": 16}, **on(node))
    tenant.patch("dev", state="Stopped")
    tenant.wait("dev", "Unschedulable")
    tenant.kubectl("delete", "sandbox", "fills-node-2")
    status = tenant.wait("dev", "Stopped")["status"]
    assert (status["nodeName"], status["epoch"]) == ("node-2", 1)


def test_a_template_that_no_other_node_matches_is_built_again_there(cluster, reconfigure, tenant, first):
    with cordoned(tenant, "node-2"):
        tenant.apply(manifest("Checkpoint", "base", source={"template": BUSYBOX | {"resources": SMALL}}))
        tenant.wait("base", "Ready", kind="checkpoint")
    reconfigure(cluster.nodes[1], host={"kernel": "patched"})
    drain(tenant, cluster.nodes[0])
    eventually(lambda: tenant.get("base", "checkpoint")["status"].get("rebuilds"))
    assert (
        tenant.wait("base", "Ready", kind="checkpoint")["status"]["compatibility"]["hostKernel"] == "patched"
    )


def test_copies_whose_source_went_before_its_capture_do_not_hold_up_a_drain(cluster, tenant, first):
    first("dev", hooks={"beforeCapture": ["exit", "1"]})
    tenant.apply(*(manifest(kind, "copy", source={"sandbox": "dev"}) for kind in ("Sandbox", "Checkpoint")))
    for kind in ("sandbox", "checkpoint"):
        tenant.wait("copy", "HookFailed", kind)
    tenant.kubectl("delete", "sandbox", "dev")
    drain(tenant, cluster.nodes[0])
    for kind in ("sandbox", "checkpoint"):
        tenant.wait("copy", "SourceNotFound", kind)


def test_a_build_that_is_drained_goes_on_where_it_was(cluster, tenant, first):
    template = {
        "setup": ["echo once >> /log"],
        "readinessProbe": {"exec": {"command": ["cat", "/dev/shm/go"]}},
    }
    with cordoned(tenant, "node-2"):
        tenant.apply(
            manifest("Checkpoint", "base", source={"template": BUSYBOX | {"resources": SMALL} | template})
        )
        builder = eventually(tenant.list)[0]["metadata"]["name"]
        tenant.wait(builder, "ProbePending")
    drain(tenant, cluster.nodes[0])
    tenant.wait(builder, "ProbePending")
    tenant.guest(builder).remember("go", "on")
    assert tenant.sandbox("dev", {"checkpoint": "base"}).read("log") == "once"
    eventually(lambda: holdings(cluster.nodes[1]) == ["checkpoints", "jails", "pins", "process", "sandboxes"])


def test_an_agent_of_an_earlier_release_keeps_its_sandboxes_and_says_so(tenant, old_node):
    tenant.sandbox("dev", **on(old_node.name))
    tenant.patch("dev", nodeSelector=None)
    with pytest.raises(NotReadyError, match=r"NodeOutdated: node-3 is .* too old to move"):
        tenant.sdk("dev").move()
    tenant.sandbox("fork", {"sandbox": "dev"})
    assert node_of(tenant, "fork") == old_node.name
    tenant.apply(manifest("Checkpoint", "disk", source={"sandbox": "dev"}, contents="Disk"))
    tenant.wait("disk", "NodeOutdated", kind="checkpoint")
