"""A node's store is a cache: what the bucket has can leave it."""

import itertools

import pytest

from tests.support import plugin
from tests.support.buckets import no_nodes, on_first_node, parked, values
from tests.support.clusters import drop_lease, start_dying_operator
from tests.support.faults import fault
from tests.support.moves import (
    cordoned,
    drain,
    fail_to_drain,
    holdings,
    node_annotations,
    node_of,
    set_cordon,
)
from tests.support.nodes import flip_byte
from tests.support.tenant import BUSYBOX, SMALL, condition, manifest
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.mark.long
def test_a_pool_shrinks_to_zero_and_all_comes_back(cluster, tenant):
    for name in ("running", "paused", "stopped", "expired"):
        on_first_node(tenant, name)
    tenant.checkpoint("kept", "running")
    tenant.apply(manifest("Checkpoint", "template", source={"template": BUSYBOX | {"resources": SMALL}}))
    tenant.wait("template", "Ready", "checkpoint")
    tenant.set_state("paused", "Paused")
    tenant.set_state("stopped", "Stopped")
    tenant.sdk("expired").set_timeout(0)
    with no_nodes(cluster, tenant):
        for name, reason in {
            "running": "Unschedulable",
            "paused": "Paused",
            "stopped": "Stopped",
            "expired": "Expired",
        }.items():
            parked(tenant, name)
            assert condition(tenant.wait(name, reason), "Durable")["status"] == "True"
        assert "It is parked" in condition(tenant.wait("kept", "Ready", "checkpoint"), "Ready")["message"]
    tenant.wait("running", "Running")
    assert tenant.sandbox("restored", {"checkpoint": "kept"}).recall("value") == "running"
    assert tenant.sandbox("fork", {"sandbox": "paused"}).recall("value") == "paused"
    tenant.sandbox("warm", {"checkpoint": "template"})
    assert "rebuilds" not in tenant.get("template", "checkpoint")["status"]
    plugin.run(tenant, "resume", "paused", "stopped", "expired")
    for name in ("running", "paused", "expired"):
        assert values(tenant, name) == (name, name)
    assert values(tenant, "stopped") == (None, "stopped")
    assert not any(each["status"].keys() & {"wentBackTo", "parked"} for each in tenant.list())


def test_only_what_is_at_rest_lets_an_autoscaler_take_the_last_node(tenant):
    on_first_node(tenant, "dev")
    with cordoned(tenant, "node-2"):
        eventually(lambda: "emberbox.dev/cannot-drain" in node_annotations(tenant, "node-1"))
        tenant.sdk("dev").pause(durable=True)
        eventually(lambda: "emberbox.dev/cannot-drain" not in node_annotations(tenant, "node-1"))


def test_a_drain_parks_nothing_that_has_opted_out_or_that_a_new_kernel_would_strand(
    cluster, tenant, reconfigure
):
    on_first_node(tenant, "private", durability="Node")
    on_first_node(tenant, "dev")
    reconfigure(cluster.nodes[1], host={"kernel": "99"})
    try:
        fail_to_drain(tenant, cluster.nodes[0])
        for name in ("private", "dev"):
            assert condition(tenant.wait(name, "Running"), "Moving")["reason"] == "Unschedulable"
        with cordoned(tenant, "node-2"):
            parked(tenant, "dev")
            assert condition(tenant.wait("private", "Running"), "Moving")["reason"] == "Unschedulable"
    finally:
        set_cordon(tenant, "node-1", False)
    tenant.wait("dev", "Running")
    assert values(tenant, "dev") == ("dev", "dev")


@pytest.mark.parametrize("quotas", [{"namespaceCheckpoints": "210Mi"}, {"writableDisks": "200Mi"}], ids=str)
def test_the_least_recently_used_makes_room(cluster, tenant, reconfigure, quotas):
    reconfigure(cluster.nodes[0], quotas={"keepFree": "64Mi"} | quotas)
    for name in ("old", "newer"):
        on_first_node(tenant, name).sh("fill 10")
        tenant.sdk(name).pause(durable=True)
    on_first_node(tenant, "newest")
    tenant.set_state("newest", "Paused")
    parked(tenant, "old")
    assert (condition(tenant.wait("old", "Paused"), "Ready")["status"], node_of(tenant, "newer")) == (
        "True",
        "node-1",
    )
    plugin.run(tenant, "move", "old", "--to=node-2")
    assert tenant.set_state("old", "Running")["status"]["nodeName"] == "node-2"
    assert values(tenant, "old") == ("old", "old")


def test_a_parked_sandbox_takes_new_rules_before_a_fork_does_and_still_counts(cluster, tenant):
    on_first_node(tenant, "dev")
    tenant.kubectl("annotate", "namespace", tenant.namespace, "emberbox.dev/max-disk=128Mi")
    with no_nodes(cluster, tenant):
        tenant.set_state("dev", "Paused")
    tenant.sandbox("second")
    tenant.apply(manifest("Sandbox", "fork", source={"sandbox": "dev"}, state="Paused"))
    tenant.patch("dev", network={"egress": {"allowInternetAccess": False}})
    tenant.wait("fork", "QuotaExceeded")
    tenant.wait("dev", "Paused")
    tenant.sdk("second").delete()
    assert not tenant.wait("fork", "Paused")["status"]["network"]["egress"]["allowInternetAccess"]


def test_a_damaged_copy_on_the_node_is_replaced_by_the_bucket_s(cluster, tenant, reconfigure):
    node = cluster.nodes[0]
    on_first_node(tenant, "dev")
    tenant.sdk("dev").pause(durable=True)
    flip_byte(node, node.store / "checkpoints" / tenant.get("dev")["status"]["checkpoint"]["id"] / "state")
    reconfigure(node, upkeep={"scrubEvery": 1})
    parked(tenant, "dev")
    tenant.set_state("dev", "Running")
    assert values(tenant, "dev") == ("dev", "dev")


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("state", ["Paused", "Stopped"])
@pytest.mark.parametrize(
    ("mode", "stride"),
    [("kill", 17), *(pytest.param(each, 1, marks=pytest.mark.long) for each in ("kill", "EIO"))],
)
def test_the_agent_is_broken_at_each_step_to_the_bucket_and_back(
    cluster, tenant, state, mode, stride, record_property
):
    node, guest = cluster.nodes[0], on_first_node(tenant, "dev")
    for number in itertools.count(1, stride):
        guest.remember("value", number)
        guest.write("value", number)
        with fault(node, mode, number) as steps:
            tenant.set_state("dev", state)
            with no_nodes(cluster, tenant):
                parked(tenant, "dev")
            with cordoned(tenant, "node-2"):
                tenant.set_state("dev", "Running")
        assert values(tenant, "dev") == (str(number) if state == "Paused" else None, str(number)), steps[-3:]
        if len(steps) < number:
            break
    assert any("put v1/" in each for each in steps)
    record_property(
        f"Steps to the bucket and back broken ({mode}, {state}, every {stride}):", number // stride
    )


@pytest.mark.long
def test_the_operator_is_killed_after_each_request_on_the_way_there_and_back(cluster, tenant, operators):
    plane, dying = cluster.control_plane, operators[0]
    plane.start_operator(daemon=dying)
    on_first_node(tenant, "dev")
    dying.stop()

    def die_until(is_over):
        for deaths in range(30):
            if is_over():
                return deaths
            start_dying_operator(plane, dying)
            eventually(lambda: not dying.pid or is_over())
            dying.stop()
            assert sum(len(node.vmm_pids()) for node in cluster.nodes) <= 1
        raise AssertionError(tenant.get("dev")["status"])

    with cordoned(tenant, "node-1"), cordoned(tenant, "node-2"):
        tenant.request("DELETE", "/api/v1/namespaces/emberbox-system/pods/emberbox-guard-node-1")
        deaths = die_until(lambda: holdings(cluster.nodes[0]) == [])
    deaths += die_until(lambda: tenant.get("dev")["status"]["phase"] == "Running")
    drop_lease(plane)
    plane.start_operator(daemon=dying)
    assert (values(tenant, "dev"), deaths >= 12) == (("dev", "dev"), True)


def test_a_request_that_can_never_fit_evicts_nothing(cluster, tenant, reconfigure):
    reconfigure(cluster.nodes[0], quotas={"keepFree": "64Mi", "writableDisks": "1Gi"})
    for name in ("kept", "greedy"):
        on_first_node(tenant, name)
    tenant.sdk("kept").pause(durable=True)
    tenant.set_state("greedy", "Stopped")
    with cordoned(tenant, "node-2"):
        tenant.patch("greedy", state="Running", resources=SMALL | {"disk": "2Gi"})
        tenant.wait("greedy", "QuotaExceeded")
        assert {each.lacks_room for each in cluster.nodes[0].report().sandboxes} == {None}
        tenant.sdk("greedy").delete()
    assert node_of(tenant, "kept") == "node-1"


def test_a_drain_turns_back_a_download_that_cannot_finish(cluster, tenant, reconfigure):
    on_first_node(tenant, "dev")
    with no_nodes(cluster, tenant):
        tenant.set_state("dev", "Paused")
    reconfigure(cluster.nodes[0], bucket=cluster.bucket.settings() | {"url": "s3://missing"})
    with cordoned(tenant, "node-1"):
        set_cordon(tenant, "node-1", False)
        with cordoned(tenant, "node-2"):
            tenant.patch("dev", state="Running")
            tenant.wait("dev", "BucketUnavailable")
        drain(tenant, cluster.nodes[0])
        assert tenant.wait("dev", "Running")["status"]["nodeName"] == "node-2"


def test_a_source_that_was_just_copied_holds_up_no_drain(cluster, tenant):
    on_first_node(tenant, "dev")
    tenant.set_state("dev", "Paused")
    tenant.checkpoint("saved", "dev")
    tenant.sandbox("copy", {"checkpoint": "saved"}, state="Paused")
    with no_nodes(cluster, tenant):
        for name, kind, reason in (("dev", "sandbox", "Paused"), ("saved", "checkpoint", "Ready")):
            parked(tenant, name, kind)
            tenant.wait(name, reason, kind)
