"""Placement and maintenance with real agents, each with 16 CPUs. `unit/operator` has the rules as tables."""

import json
from collections import Counter
from contextlib import contextmanager

import pytest

from tests.support.moves import node_annotations, node_of, on
from tests.support.nodes import agent_away
from tests.support.tenant import BUSYBOX, SMALL, condition, manifest
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

MAINTENANCE = "emberbox.dev/maintenance"


def small(name, **spec):
    return manifest("Sandbox", name, **{"source": BUSYBOX, "resources": SMALL, **spec})


def message(tenant, name, reason):
    return condition(tenant.wait(name, reason), "Ready")["message"]


def reasons(tenant):
    return Counter(condition(each, "Ready").get("reason") for each in tenant.list())


@contextmanager
def maintenance(tenant, node, mode):
    tenant.kubectl("annotate", "node", node, f"{MAINTENANCE}={mode}")
    try:
        eventually(lambda: node_annotations(tenant, node).get(f"{MAINTENANCE}-reached") == mode)
        yield
    finally:
        tenant.kubectl("annotate", "node", node, f"{MAINTENANCE}-")


def test_a_node_that_has_pulled_the_image_is_preferred(cluster, tenant, busybox_layout):
    cluster.registry.push(name := f"{tenant.namespace}/rare", busybox_layout)
    rare = {"image": f"emberbox.local/{name}"}
    tenant.sandbox("first", rare, state="Stopped", **on("node-2"))
    tenant.sandbox("second", rare, state="Stopped")
    assert node_of(tenant, "second") == "node-2"


def test_one_that_fits_nowhere_says_why_and_starts_when_its_spec_allows(tenant):
    sizes = {"cpu": {"cpu": 17}, "memory": {"memory": "65Gi"}, "disk": {"disk": "1Ti"}}
    tenant.kubectl("taint", "node", "node-1", "team=red:NoSchedule")
    try:
        tenant.apply(*(small(name, resources=SMALL | size) for name, size in sizes.items()))
        for name in sizes:
            causes = f"1 short of {name}, 1 tainted with team"
            eventually(lambda: causes in message(tenant, name, "Unschedulable").lower())  # noqa: B023
        tolerations = [{"key": "team", "operator": "Exists"}]
        tenant.patch("cpu", resources={"cpu": 16}, tolerations=tolerations, **on("node-1"))
        assert tenant.wait("cpu", "Running")["status"]["nodeName"] == "node-1"
        moved = json.dumps({"spec": on("node-2")})
        assert (
            "can only be removed"
            in tenant.attempt("patch", "sandbox", "cpu", "--type=merge", "-p", moved).stderr
        )
    finally:
        tenant.kubectl("taint", "node", "node-1", "team-")


def test_cordons_stop_copies_and_not_resumes(tenant):
    tenant.sandbox("old", state="Paused", **on("node-1"))
    tenant.kubectl("cordon", "node-1", "node-2")
    try:
        tenant.set_state("old", "Running")
        tenant.apply(manifest("Sandbox", "fork", source={"sandbox": "old"}))
        assert "cordoned" in message(tenant, "fork", "Unschedulable")
        assert "stopped waiting" in tenant.attempt("sandbox", "fork", "old", "--count=2", "--wait=2").stderr
    finally:
        tenant.kubectl("uncordon", "node-1", "node-2")
    eventually(lambda: reasons(tenant) == {"Running": 4})


@pytest.mark.parametrize("limit", ["nodes", "source's node", "namespace"])
def test_twelve_race_for_four_places(cluster, tenant, limit):
    spec, waiting = {"resources": SMALL | {"cpu": 7}}, "Unschedulable"
    if limit == "source's node":
        tenant.sandbox("parent", resources=SMALL | {"cpu": 12})
        tenant.sandbox("seed", state="Paused", **on(node_of(tenant, "parent")))
        spec = {"source": {"sandbox": "seed"}, **on(node_of(tenant, "parent"))}
    elif limit == "namespace":
        tenant.kubectl("annotate", "namespace", tenant.namespace, "emberbox.dev/max-memory=512Mi")
        spec, waiting = {}, "QuotaExceeded"
    others = reasons(tenant)

    def vms():
        return sum(len(node.vmm_pids()) for node in cluster.nodes) - others["Running"]

    def settles_at(**counts):
        assert vms() <= 4
        return reasons(tenant) - others == counts

    tenant.apply(*(small(f"racer-{number}", **spec) for number in range(12)))
    eventually(lambda: settles_at(Running=4, **{waiting: 8}))
    assert vms() == 4
    racers = (each for each in tenant.list() if each["metadata"]["name"].startswith("racer"))
    running = [each["metadata"]["name"] for each in racers if each["status"]["phase"] == "Running"]
    tenant.set_state(running[0], "Paused")
    tenant.kubectl("delete", "sandbox", running[1])
    eventually(lambda: settles_at(Running=4, Paused=1, **{waiting: 6}))
    tenant.patch(running[0], state="Running")
    assert tenant.wait(running[0], waiting)["status"]["phase"] == "Paused"
    assert vms() == 4


def test_maintenance_pause_keeps_memory_and_starts_nothing(cluster, tenant):
    tenant.sandbox("dev", **on("node-1")).remember("value", "kept")
    tenant.sandbox("off", state="Stopped", **on("node-1"))
    tenant.sandbox("elsewhere", **on("node-2"))
    with maintenance(tenant, "node-1", "Pause"):
        assert tenant.wait("dev", "NodeMaintenance")["status"]["phase"] == "Paused"
        tenant.patch("off", state="Running")
        tenant.apply(small("new", **on("node-1")))
        tenant.wait("off", "NodeMaintenance")
        assert "1 in maintenance" in message(tenant, "new", "Unschedulable")
        assert [len(node.vmm_pids()) for node in cluster.nodes] == [0, 1]
    eventually(lambda: reasons(tenant) == {"Running": 4})
    assert (tenant.guest("dev").recall("value"), tenant.get("dev")["metadata"]["generation"]) == ("kept", 1)
    eventually(lambda: f"{MAINTENANCE}-reached" not in node_annotations(tenant, "node-1"))


def test_maintenance_stop_carries_every_sandbox_over_a_change_of_kernel(cluster, tenant):
    node = cluster.nodes[0]
    template = {"image": BUSYBOX["image"], "resources": SMALL, **on(node.name)}
    tenant.apply(manifest("Checkpoint", "base", source={"template": template}))
    sources = {"booted": BUSYBOX, "restored": {"checkpoint": "base"}, "forked": {"sandbox": "booted"}}
    for name, source in (sources := sources | {"paused": BUSYBOX, "expired": BUSYBOX}).items():
        tenant.sandbox(name, source, **on(node.name)).write("file", name)
    tenant.set_state("paused", "Paused")
    tenant.sdk("expired").set_timeout(0)
    try:
        with maintenance(tenant, node.name, "Stop"), agent_away(node):
            assert node.vmm_pids() == []
            (node.control / "host").write_text(json.dumps({"kernel": "patched"}))
        eventually(lambda: reasons(tenant) == {"Running": 3, "Paused": 1, "Expired": 1})
        for name in sources:
            tenant.sdk(name).resume()
            assert (tenant.guest(name).read("file"), tenant.get(name)["status"]["restarts"]) == (name, 0)
            assert "memory was given up for node maintenance" in message(tenant, name, "Running")

        rebuilt = tenant.wait("base", "Ready", kind="checkpoint")
        assert rebuilt["status"]["compatibility"]["hostKernel"] == "patched"
        assert "Built again, because on node-1, hostKernel was" in condition(rebuilt, "Ready")["message"]
        assert "is now patched" in dict(tenant.events("base"))["Rebuilding"]
        tenant.sandbox("later", {"checkpoint": "base"})
        tenant.clear()
    finally:
        with agent_away(node):
            (node.control / "host").unlink(missing_ok=True)


def test_a_build_that_maintenance_has_stopped_starts_over(tenant):
    probe = {"exec": {"command": ["cat", "/dev/shm/go"]}}
    template = {"setup": ["echo warm > /dev/shm/cache"], "readinessProbe": probe, **on("node-1")}
    tenant.apply(
        manifest("Checkpoint", "base", source={"template": BUSYBOX | {"resources": SMALL} | template})
    )
    eventually(lambda: reasons(tenant) == {"ProbePending": 1})
    with maintenance(tenant, "node-1", "Stop"):
        tenant.wait("base", "NodeMaintenance", kind="checkpoint")
    tenant.wait("base", "Rebuilding", kind="checkpoint")
    eventually(lambda: reasons(tenant) == {"ProbePending": 1})
    tenant.guest(tenant.list()[0]["metadata"]["name"]).remember("go", "on")
    assert tenant.sandbox("dev", {"checkpoint": "base"}).recall("cache") == "warm"


def test_autoscalers_are_told_to_leave_a_node_only_while_something_cannot_move(tenant):
    marks = {"cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt"}

    def marked(node):
        return {key for key in marks if node_annotations(tenant, node).get(key) == "true"}

    eventually(lambda: not marked("node-1") and not marked("node-2"))
    tenant.kubectl("annotate", "node", "node-1", "karpenter.sh/do-not-disrupt=true")
    try:
        tenant.sandbox("dev", **on("node-1"))
        eventually(lambda: (marked("node-1"), marked("node-2")) == (marks, set()))
        why = node_annotations(tenant, "node-1")["emberbox.dev/cannot-drain"]
        assert (
            why
            == f"Sandbox {tenant.namespace}/dev cannot move: each other node is not matched by nodeSelector."
        )
        tenant.patch("dev", nodeSelector=None)
        eventually(lambda: marked("node-1") == {"karpenter.sh/do-not-disrupt"})
    finally:
        tenant.kubectl("annotate", "node", "node-1", "karpenter.sh/do-not-disrupt-")
