"""The operator's writes and its Lease, and what it does when it, a node or an object fails."""

import json
import os
import signal
import time
from collections import Counter

import pytest

from emberbox_api.names import NODE_LABEL
from emberbox_local import manifests
from tests.support.clusters import drop_lease, start_dying_operator
from tests.support.curl import curl
from tests.support.nodes import agent_away, leftovers
from tests.support.tenant import BUSYBOX, SMALL, condition, manifest
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def node_holding(cluster, tenant, name):
    return next(node for node in cluster.nodes if node.name == tenant.get(name)["status"]["nodeName"])


def test_sandboxes_spread_and_copies_follow_their_source(tenant):
    names = ["a", "b"]
    tenant.apply(*(manifest("Sandbox", name, source=BUSYBOX, resources=SMALL) for name in names))
    placed = {name: tenant.wait(name, "Running")["status"]["nodeName"] for name in names}
    assert sorted(placed.values()) == ["node-1", "node-2"]
    tenant.apply(*(manifest("Sandbox", f"{name}-fork", source={"sandbox": name}) for name in names))
    assert {name: tenant.wait(f"{name}-fork", "Running")["status"]["nodeName"] for name in names} == placed


def test_only_labelled_nodes_get_sandboxes_and_the_others_keep_theirs(tenant):
    tenant.sandbox("early")
    tenant.kubectl("label", "nodes", "--all", f"{NODE_LABEL}-")
    try:
        tenant.set_state("early", "Paused")
        tenant.apply(manifest("Sandbox", "late", source=BUSYBOX, resources=SMALL))
        assert f"{NODE_LABEL}=true" in condition(tenant.wait("late", "Unschedulable"), "Ready")["message"]
        tenant.kubectl("label", "node", "node-2", f"{NODE_LABEL}=true")
        assert tenant.wait("late", "Running")["status"]["nodeName"] == "node-2"
    finally:
        tenant.kubectl("label", "nodes", "--all", "--overwrite", f"{NODE_LABEL}=true")


def test_the_operator_leaves_the_spec_alone_and_is_silent_when_idle(tenant):
    tenant.sandbox("dev")
    settled = tenant.set_state("dev", "Paused")
    managed = json.loads(tenant.kubectl("get", "sandbox", "dev", "--show-managed-fields", "-o", "json"))
    ours = [
        entry["fieldsV1"]
        for entry in managed["metadata"]["managedFields"]
        if entry["manager"] == "emberbox-operator"
    ]
    assert sorted(field for entry in ours for field in entry) == ["f:metadata", "f:status"]
    assert "f:annotations" in str(managed["metadata"]["managedFields"]), "kubectl still owns what it applied"
    assert [each["type"] for each in settled["status"]["conditions"]] == ["Ready", "Running"]
    time.sleep(1)
    assert tenant.get("dev")["metadata"]["resourceVersion"] == settled["metadata"]["resourceVersion"]
    assert [reason for reason, _ in tenant.events("dev")] == ["Running", "Paused"]


def test_an_unreachable_node_shows_unknown_and_nothing_starts_elsewhere(cluster, tenant):
    tenant.sandbox("dev").remember("value", "kept")
    node = node_holding(cluster, tenant, "dev")
    vmms = [each.vmm_pids() for each in cluster.nodes]
    with agent_away(node):
        unknown = tenant.wait("dev", "NodeUnreachable")
        assert (unknown["status"]["phase"], condition(unknown, "Running")["status"]) == ("Unknown", "Unknown")
    tenant.wait("dev", "Running")
    assert [each.vmm_pids() for each in cluster.nodes] == vmms
    assert tenant.guest("dev").recall("value") == "kept"


def test_a_node_that_has_lost_its_store_does_not_get_a_blank_sandbox(cluster, tenant):
    tenant.sandbox("dev", state="Stopped")
    node, uid = node_holding(cluster, tenant, "dev"), tenant.get("dev")["metadata"]["uid"]
    with agent_away(node):
        (node.store / "sandboxes" / uid).rename(node.directory / "aside")
    assert "data is missing" in condition(tenant.wait("dev", "VMLost"), "Stalled")["message"]
    with agent_away(node):
        (node.directory / "aside").rename(node.store / "sandboxes" / uid)
    tenant.wait("dev", "Stopped")


def test_a_copy_sees_only_its_own_namespace(tenant, new_tenant):
    tenant.sandbox("dev")
    other = new_tenant()
    other.apply(manifest("Sandbox", "thief", source={"sandbox": "dev"}))
    assert "nodeName" not in other.wait("thief", "SourceNotFound")["status"]
    other.clear()


def lease_holder(tenant):
    lease = json.loads(
        tenant.kubectl("get", "lease", "emberbox-operator", "-n", manifests.NAMESPACE, "-o", "json")
    )
    return lease["spec"].get("holderIdentity")


@pytest.mark.long
def test_a_standby_does_nothing_until_the_holder_falls_silent(cluster, tenant, operators):
    first, standby = operators
    cluster.control_plane.start_operator("--lease-seconds=3", daemon=first)
    holder = eventually(lambda: lease_holder(tenant))
    cluster.control_plane.start_operator("--lease-seconds=3", daemon=standby)
    tenant.sandbox("dev")
    time.sleep(4)
    assert (lease_holder(tenant), "connected to the agent" in standby.log.read_text()) == (holder, False)

    os.kill(first.pid, signal.SIGSTOP)
    tenant.set_state("dev", "Paused")
    assert lease_holder(tenant) != holder
    os.kill(first.pid, signal.SIGCONT)
    eventually(lambda: not first.pid)
    assert "Lease" in first.log.read_text().splitlines()[-1]


def test_a_deleted_lease_is_not_taken_while_its_holder_may_work(cluster, tenant, operators):
    first, standby = operators
    plane, port = cluster.control_plane, cluster.dir.ports.claim("standby-metrics")
    plane.start_operator("--lease-seconds=6", daemon=first)
    eventually(lambda: lease_holder(tenant))
    plane.start_operator("--lease-seconds=6", f"--metrics-port={port}", daemon=standby)
    eventually(lambda: curl(f"http://127.0.0.1:{port}/readyz") == "ok\n")
    time.sleep(1)
    began = time.monotonic()
    drop_lease(plane)
    eventually(lambda: "holding the Lease" in standby.log.read_text())
    assert (time.monotonic() - began > 6, first.pid) == (True, None)


def test_replicas_that_end_in_turn_during_a_burst_start_nothing_twice_and_pass_no_cap(
    cluster, tenant, operators
):
    """A standby's cache is older than the last writes of the replica that it takes over from."""
    plane, cap = cluster.control_plane, 9
    tenant.kubectl("annotate", "namespace", tenant.namespace, f"emberbox.dev/max-cpu={cap}")

    def start(daemon):
        port = cluster.dir.ports.claim(f"{daemon.log.stem}-metrics")
        plane.start_operator("--lease-seconds=3", f"--metrics-port={port}", daemon=daemon)
        eventually(lambda: curl(f"http://127.0.0.1:{port}/readyz") == "ok\n")

    def reasons():
        bodies = json.loads(tenant.kubectl("get", "sandboxes", "-o=json"))["items"]
        return Counter(condition(each, "Ready").get("reason") for each in bodies)

    for daemon in operators:
        start(daemon)
        eventually(lambda: lease_holder(tenant))
    vmms = set()
    for turn, number in enumerate((signal.SIGTERM, signal.SIGKILL, signal.SIGTERM)):
        leader, standby = operators[turn % 2], operators[1 - turn % 2]
        os.kill(standby.pid, signal.SIGSTOP)
        tenant.apply(
            *(manifest("Sandbox", f"s{turn}-{each}", source=BUSYBOX, resources=SMALL) for each in range(6))
        )
        holder = lease_holder(tenant)
        leader.stop(number)
        os.kill(standby.pid, signal.SIGCONT)
        eventually(lambda: lease_holder(tenant) not in (holder, ""))  # noqa: B023
        vmms.update(pid for node in cluster.nodes for pid in node.vmm_pids())
        start(leader)
    eventually(lambda: reasons() == {"Running": cap, "QuotaExceeded": 18 - cap})
    vmms.update(pid for node in cluster.nodes for pid in node.vmm_pids())
    assert (len(vmms), sum(len(node.report().sandboxes) for node in cluster.nodes)) == (cap, cap)


def test_an_operator_killed_after_any_request_converges_with_no_second_vm(cluster, tenant, operators):
    """Each operator dies as soon as one of its writes or dispatches has had an effect."""
    plane, dying = cluster.control_plane, operators[0]
    tenant.apply(manifest("Sandbox", "dev", source=BUSYBOX, resources=SMALL))
    deaths = 0
    while condition(tenant.get("dev"), "Ready").get("status") != "True":
        start_dying_operator(plane, dying)
        eventually(lambda: not dying.pid)
        deaths += 1
        # Were placement decided afresh each time, this would now send it to the other node.
        if node := tenant.get("dev")["status"].get("nodeName"):
            tenant.kubectl("cordon", node)
    tenant.kubectl("uncordon", node)
    assert deaths >= 4, "the finalizer, the node, the dispatch, the status"
    assert sum(len(each.vmm_pids()) for each in cluster.nodes) == 1


def test_deleting_an_unreachable_node_releases_its_finalizers(cluster, tenant):
    tenant.sandbox("dev")
    node = node_holding(cluster, tenant, "dev")
    with agent_away(node):
        tenant.kubectl("delete", "sandbox", "dev", "--wait=false")
        assert tenant.wait("dev", "NodeUnreachable")["status"]["phase"] == "Terminating"
        tenant.kubectl("delete", "node", node.name)
        tenant.kubectl("wait", "--for=delete", "sandbox/dev")
    # The node turns out to be alive after all.
    cluster.control_plane.apply([node.manifest()])
    eventually(lambda: not node.vmm_pids())
    assert f"orphan   {tenant.namespace}/dev" in tenant.kubectl(
        "sandbox", "gc", "--orphans", "--node", node.name
    )


def test_a_sandbox_whose_object_vanishes_is_paused_reported_and_kept(cluster, tenant):
    tenant.sandbox("dev")
    node = node_holding(cluster, tenant, "dev")
    with agent_away(node):
        tenant.kubectl("delete", "sandbox", "dev", "--wait=false")
        tenant.wait("dev", "NodeUnreachable")
        tenant.kubectl("patch", "sandbox", "dev", "--type=merge", "-p", '{"metadata":{"finalizers":null}}')
    eventually(lambda: [each.phase for each in node.report().sandboxes] == ["Paused"])
    eventually(
        lambda: f"{tenant.namespace}/dev has no object" in tenant.kubectl("get", "events", "-n", "default")
    )
    assert f"kept orphan {tenant.namespace}/dev" in tenant.kubectl("sandbox", "gc")
    assert "Would remove 1 in all." in tenant.kubectl("sandbox", "gc", "--orphans", "--dry-run")
    assert leftovers(node) != []
    assert "Removed 1 in all." in tenant.kubectl("sandbox", "gc", "--orphans")


def test_a_record_from_a_later_agent_is_not_mistaken_for_a_lost_sandbox(cluster, tenant):
    tenant.sandbox("dev", state="Paused")
    node = node_holding(cluster, tenant, "dev")
    record = node.store / "sandboxes" / tenant.get("dev")["metadata"]["uid"] / "record.json"
    original = record.read_text()
    with agent_away(node):
        record.write_text(original.replace('"format": 1', '"format": 2'))
    stalled = tenant.wait("dev", "RecordUnreadable")
    assert (stalled["status"]["phase"], "upgrade the agent" in condition(stalled, "Stalled")["message"]) == (
        "Unknown",
        True,
    )
    with agent_away(node):
        record.write_text(original)
    tenant.wait("dev", "Paused")


def test_a_start_costs_three_writes_and_rest_costs_none(cluster, tenant):
    def patches():
        lines = cluster.control_plane.kubectl("get", "--raw=/metrics").splitlines()
        ours = [
            line
            for line in lines
            if line.startswith("apiserver_request_total") and 'resource="sandboxes"' in line
        ]
        return sum(int(line.split()[-1]) for line in ours if 'verb="PATCH"' in line)

    before = patches()
    tenant.sandbox("dev")
    assert patches() - before == 3
    cluster.control_plane.operator.stop()
    cluster.control_plane.start_operator()
    tenant.sandbox("other")
    assert patches() - before == 6
