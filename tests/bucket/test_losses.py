"""The loss of a node, of its disk, and of the cluster."""

from contextlib import ExitStack

import pytest

from tests.support import etcd, plugin
from tests.support.buckets import (
    durable,
    no_nodes,
    objects_of,
    on_first_node,
    out_of_service,
    parked,
    powered_off,
    values,
    wipe_disk,
)
from tests.support.faults import fault
from tests.support.moves import ask_to_move, cordoned, holdings, node_of
from tests.support.nodes import agent_away
from tests.support.tenant import BUSYBOX, SMALL, condition, manifest, sandbox_set
from tests.support.undo import DATA, HISTORY, NO_POINTS, mark, marks, point_after_now, volume
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def run_on_from_a_pause(tenant, name, **spec):
    guest = on_first_node(tenant, name, "saved", **spec)
    tenant.sdk(name).pause(durable=True)
    moment = tenant.set_state(name, "Running")["status"]["durableAt"]
    guest.remember("value", "newest")
    return moment


def listed(tenant):
    return [line.split()[:4] for line in plugin.run(tenant, "recover").splitlines()[1:]]


def remove_orphans(tenant, node):
    eventually(lambda: plugin.run(tenant, "gc", "--orphans") and holdings(node) == [])


def create_namespace(tenant):
    tenant.request("POST", "/api/v1/namespaces", {"metadata": {"name": tenant.namespace}})


def test_a_lost_node_gives_back_what_was_at_rest_and_asks_about_the_rest(cluster, tenant, restart_operator):
    lost, other = cluster.nodes
    on_first_node(tenant, "paused")
    plugin.run(tenant, "checkpoint", "paused", "--name=kept", "--durable")
    tenant.sdk("paused").pause(durable=True)
    moment = run_on_from_a_pause(tenant, "stalls")
    run_on_from_a_pause(tenant, "boots", onMemoryLoss="ColdBoot")
    on_first_node(tenant, "never-saved", onMemoryLoss="ColdBoot")
    with powered_off(lost):
        tenant.wait("paused", "NodeUnreachable")
        tenant.patch("paused", state="Running")
        tenant.wait("paused", "NodeUnreachable")
        assert holdings(other) == []
        with out_of_service(tenant, lost):
            assert "wentBackTo" not in tenant.wait("paused", "Running")["status"]
            assert values(tenant, "paused") == ("paused", "paused")
            assert tenant.sandbox("child", {"checkpoint": "kept"}).recall("value") == "paused"

            booted = tenant.wait("boots", "Running")
            assert (booted["status"]["restarts"], tenant.guest("boots").recall("value")) == (1, None)
            assert "It was recovered as it was at" in condition(booted, "Ready")["message"]
            message = condition(tenant.wait("stalls", "NodeLost"), "Stalled")["message"]
            assert f"node-1 is out of service. The bucket has it as it was at {moment[:19]}Z, " in message
            assert listed(tenant) == [["Sandbox", "stalls", "NodeLost", "bucket"]]
            assert "delete that" in plugin.attempt(tenant, "recover", "stalls", "--discard").stderr
            plugin.run(tenant, "recover", "stalls")
            assert tenant.get("stalls")["status"]["wentBackTo"] == moment
            assert values(tenant, "stalls") == ("saved", "saved")
            tenant.wait("never-saved", "NodeUnreachable")
        cluster.control_plane.operator.stop()

    # The node is back before any operator can tell it what has happened.
    eventually(lambda: sum(each.is_fenced for each in lost.report().sandboxes) == 2)
    assert lost.vmm_pids() == []
    restart_operator()
    tenant.wait("never-saved", "Running")
    kept = {("never-saved", False), ("stalls", True), ("boots", True)}
    eventually(lambda: {(each.name, each.orphaned) for each in lost.report().sandboxes} == kept)
    assert (len(lost.vmm_pids()), listed(tenant)) == (1, [])
    plugin.run(tenant, "gc", "--orphans")
    tenant.sdk("stalls").move("node-1")


def test_a_node_that_returns_in_time_has_lost_nothing(cluster, tenant):
    node = cluster.nodes[0]
    run_on_from_a_pause(tenant, "dev")
    assert node.suspend() == []
    with powered_off(node), out_of_service(tenant, node):
        tenant.wait("dev", "NodeLost")
    tenant.wait("dev", "Running")
    assert tenant.guest("dev").recall("value") == "newest"


def test_a_deleted_node_and_an_empty_disk_are_losses_too(cluster, tenant):
    first, second = cluster.nodes
    on_first_node(tenant, "dev")
    tenant.sdk("dev").pause(durable=True)
    with powered_off(first):
        tenant.request("DELETE", "/api/v1/nodes/node-1")
        parked(tenant, "dev")
        tenant.set_state("dev", "Running")
    cluster.control_plane.apply([first.manifest()])
    eventually(lambda: holdings(first) == [])
    tenant.sdk("dev").stop(durable=True)
    wipe_disk(second)
    parked(tenant, "dev")
    tenant.set_state("dev", "Running")
    assert values(tenant, "dev") == (None, "dev")


def test_a_target_that_is_lost_after_a_handover_leaves_the_source_s_newer_copy(cluster, tenant):
    target = cluster.nodes[1]
    run_on_from_a_pause(tenant, "dev")
    with fault(target, "kill", "snapshot.load"):
        (target.control / "hold").touch()
        ask_to_move(tenant, "dev", 1)
        tenant.wait("dev", "NodeUnreachable")
    with out_of_service(tenant, target):
        assert "node-1 has it as it was" in condition(tenant.wait("dev", "NodeLost"), "Stalled")["message"]
        plugin.run(tenant, "recover", "dev")
    target.cut_power()
    target.wait_for_agent()
    assert (node_of(tenant, "dev"), tenant.guest("dev").recall("value")) == ("node-1", "newest")
    remove_orphans(tenant, target)


def test_a_new_cluster_starts_no_blank_sandbox_and_recovers_all(cluster, tenant, bucket, restart_operator):
    closed = {"egress": {"allowInternetAccess": False}}
    manifests = [
        manifest("Sandbox", "dev", source=BUSYBOX, resources=SMALL, network=closed),
        manifest(
            "Sandbox", "fork", source={"sandbox": "dev"}, network={"egress": {"denyOut": ["192.0.2.1"]}}
        ),
        manifest("Sandbox", "unwanted", source=BUSYBOX, resources=SMALL),
        manifest("Checkpoint", "template", source={"template": BUSYBOX | {"resources": SMALL}}),
        sandbox_set("fleet", 1, source={"checkpoint": "template"}),
    ]
    tenant.apply(*manifests)
    tenant.sandbox("by-hand", env=[{"name": "A", "value": "b"}])
    tenant.sandbox("deleted")
    tenant.wait("fleet", "Ready", "sandboxset")
    names = ("dev", "fork", "unwanted", "fleet-0", "by-hand", "deleted")
    for name in names:
        tenant.wait(name, "Running")
        tenant.guest(name).remember("value", name)
        tenant.sdk(name).pause(durable=True)
    tenant.sdk("deleted").delete()
    rules, digests = (
        tenant.get("fork")["status"]["network"],
        durable(tenant, "template", "checkpoint")["digests"],
    )

    cluster.control_plane.operator.stop()
    for node in cluster.nodes:
        wipe_disk(node)
    etcd.wipe(cluster)
    create_namespace(tenant)
    tenant.apply(*manifests)
    for kind, name in (("sandbox", "dev"), ("sandbox", "fork"), ("checkpoint", "template")):
        message = condition(tenant.wait(name, "PredecessorFound", kind), "Stalled")["message"]
        assert f"kubectl sandbox recover -n {tenant.namespace} {name}" in message
    eventually(lambda: len(listed(tenant)) == 6)
    assert ["Sandbox", "dev", "Paused", "bucket"] in listed(tenant)
    assert list(map(holdings, cluster.nodes)) == [[], []]

    # An empty etcd is no reason to collect anything.
    packs, heads = (len(objects_of(bucket, tenant, each)) for each in ("packs", "heads"))
    restart_operator("--bucket-grace=4s")
    eventually(lambda: len(objects_of(bucket, tenant, "heads")) == 6)
    assert (heads > 6, packs > len(objects_of(bucket, tenant, "packs"))) == (True, True)
    restart_operator()

    plugin.run(tenant, "recover", "unwanted", "--discard")
    tenant.wait("unwanted", "Running")
    assert tenant.guest("unwanted").recall("value") is None
    plugin.run(tenant, "recover", "--all")
    tenant.set_state("by-hand", "Running")
    for name in ("dev", "fork", "fleet-0", "by-hand"):
        assert tenant.guest(name).recall("value") == name
    assert tenant.get("fork")["status"]["network"] == rules
    assert tenant.get("template", "checkpoint")["status"]["digests"] == digests
    assert tenant.get("by-hand")["spec"]["env"] == [{"name": "A", "value": "b"}]
    eventually(lambda: listed(tenant) == [])


@pytest.mark.long
def test_a_node_s_newer_state_wins_over_the_bucket_s(cluster, tenant):
    run_on_from_a_pause(tenant, "dev")
    with agent_away(cluster.nodes[0]):
        etcd.wipe(cluster)
        create_namespace(tenant)
        tenant.apply(manifest("Sandbox", "other", source=BUSYBOX, resources=SMALL))
        assert (
            "node-1 has yet to answer"
            in condition(tenant.wait("other", "NodeUnreachable"), "Ready")["message"]
        )
        # As for a node that this cluster has heard of before.
        tenant.kubectl("label", "node", "node-1", "emberbox.dev/class=0")
        eventually(lambda: listed(tenant) == [["Sandbox", "dev", "Paused", "bucket"]])
        plugin.run(tenant, "recover", "dev", "--wait=0")
        assert "may still be running" in condition(tenant.wait("dev", "PredecessorFound"), "Ready")["message"]
    tenant.wait("dev", "Running")
    assert ("wentBackTo" in tenant.get("dev")["status"], tenant.guest("dev").recall("value")) == (
        False,
        "newest",
    )
    eventually(lambda: listed(tenant) == [])


@pytest.mark.long
def test_an_older_etcd_learns_from_the_bucket_where_things_went(cluster, tenant):
    for name in ("since-parked", "since-resumed"):
        on_first_node(tenant, name)
    with no_nodes(cluster, tenant):
        tenant.set_state("since-resumed", "Paused")
    tenant.wait("since-parked", "Running")
    etcd.back_up(cluster)
    tenant.guest("since-parked").remember("value", "later")
    with no_nodes(cluster, tenant):
        tenant.set_state("since-parked", "Paused")
    tenant.set_state("since-resumed", "Running")
    tenant.guest("since-resumed").remember("value", "later")
    etcd.restore(cluster)
    for name in ("since-parked", "since-resumed"):
        tenant.wait(name, "NodeAhead")
        tenant.patch(name, state="Running")
        etcd.overrule(tenant, name)
        tenant.wait(name, "Running")
        assert tenant.guest(name).recall("value") == "later"
    assert sum(len(node.vmm_pids()) for node in cluster.nodes) == 2


def test_a_bucket_that_goes_back_in_time_is_noticed(cluster, tenant, bucket, restart_operator):
    moment = run_on_from_a_pause(tenant, "dev")
    older = objects_of(bucket, tenant, "heads")
    with no_nodes(cluster, tenant):
        tenant.set_state("dev", "Paused")
    cluster.control_plane.operator.stop()
    bucket.delete([each.path for each in objects_of(bucket, tenant, "heads") if each not in older])
    restart_operator()
    assert "gone back in time" in condition(tenant.wait("dev", "NodeLost"), "Stalled")["message"]
    plugin.run(tenant, "recover", "dev")
    assert tenant.set_state("dev", "Running")["status"]["wentBackTo"] == moment
    assert values(tenant, "dev") == ("saved", "saved")


@pytest.mark.long
def test_a_returning_node_s_copy_stands_in_for_a_bucket_that_is_down(
    cluster, tenant, outage, restart_operator, front
):
    node = cluster.nodes[0]
    on_first_node(tenant, "dev")
    tenant.sdk("dev").pause(durable=True)
    with ExitStack() as stack:
        with powered_off(node), out_of_service(tenant, node):
            parked(tenant, "dev")
            stack.enter_context(outage())
            restart_operator(**front.changes)
        assert tenant.set_state("dev", "Running")["status"]["nodeName"] == "node-1"
    assert values(tenant, "dev") == ("dev", "dev")


def test_a_template_that_is_damaged_in_the_bucket_is_built_again(cluster, tenant, bucket):
    tenant.apply(manifest("Checkpoint", "template", source={"template": BUSYBOX | {"resources": SMALL}}))
    durable(tenant, "template", "checkpoint")
    with no_nodes(cluster, tenant):
        parked(tenant, "template", "checkpoint")
    bucket.delete([each.path for each in objects_of(bucket, tenant, "packs")])
    tenant.sandbox("child", {"checkpoint": "template"})
    assert "damaged" in tenant.get("template", "checkpoint")["status"]["rebuiltBecause"]


def test_a_later_release_runs_the_programs_of_an_earlier_one_and_no_others(
    cluster, tenant, reconfigure, restart_operator
):
    first, second = cluster.nodes
    on_first_node(tenant, "dev")
    with no_nodes(cluster, tenant):
        tenant.set_state("dev", "Paused")
    wipe_disk(second)
    (second.directory / "guest/vmlinux").write_text("a later kernel")
    reconfigure(second, transfers={"trustedPrograms": []})
    with cordoned(tenant, "node-1"):
        tenant.patch("dev", state="Running")
        tenant.wait("dev", "UntrustedProgram")
        for release in (first, second):
            restart_operator(f"--programs={release.programs}")
            tenant.wait("dev", "Running")
    assert values(tenant, "dev") == ("dev", "dev")


@pytest.mark.long
def test_a_lost_node_gives_back_the_last_uploaded_point_and_the_last_version_of_a_volume(cluster, tenant):
    volume(tenant)
    volume(tenant, "other")
    on_first_node(tenant, "writer", volumes=[{"name": "other", "path": "/data"}]).write("data/value", "saved")
    tenant.sdk("writer").delete()
    durable(tenant, "other", "sandboxvolume")
    guest = on_first_node(tenant, "dev", "paused", history=HISTORY, onMemoryLoss="Rewind", volumes=DATA)
    tenant.sdk("dev").pause(durable=True)
    id = tenant.set_state("dev", "Running")["status"]["id"]
    mark(guest, "uploaded")
    guest.write("data/value", "uploaded")
    point_after_now(tenant, "dev", durable=True)
    with powered_off(cluster.nodes[0]), out_of_service(tenant, cluster.nodes[0]):
        eventually(lambda: "wentBackTo" in tenant.get("dev")["status"])
        status = tenant.wait("dev", "Running")["status"]
        assert (status["id"], status["nodeName"], marks(guest)) == (id, "node-2", ["uploaded"] * 2)
        tenant.sdk("dev").delete()
        assert tenant.sandbox("heir", volumes=DATA).read("data/value") == "uploaded"
        assert (
            tenant.sandbox("last", volumes=[{"name": "other", "path": "/data"}]).read("data/value") == "saved"
        )
    tenant.clear()
    remove_orphans(tenant, cluster.nodes[0])


@pytest.mark.long
def test_a_lost_node_undoes_no_rewind(cluster, tenant):
    closed = {"egress": {"allowInternetAccess": False}}
    on_first_node(tenant, "other", "good", network=closed)
    tenant.checkpoint("good", "other")
    tenant.apply(manifest("Checkpoint", "local", source={"sandbox": "other"}, durability="Node"))
    tenant.wait("local", "Ready", "checkpoint")
    durable(tenant, "good", "checkpoint")
    tenant.sdk("other").delete()
    for name, target in (("dev", "good"), ("stalls", "local")):
        on_first_node(tenant, name, "bad", history=HISTORY, onMemoryLoss="Rewind")
        point_after_now(tenant, name, durable=True)
        tenant.patch(name, hooks=NO_POINTS)
        tenant.sdk(name).pause(durable=True)
        tenant.sdk(name).resume()
        tenant.sdk(name).rewind(target)
    rules = tenant.get("dev")["status"]["network"]
    with powered_off(cluster.nodes[0]), out_of_service(tenant, cluster.nodes[0]):
        eventually(lambda: "wentBackTo" in tenant.get("dev")["status"])
        assert tenant.wait("dev", "Running")["status"]["network"] == rules
        assert values(tenant, "dev") == ("good", "good")
        assert "before its rewind" in condition(tenant.wait("stalls", "NodeLost"), "Stalled")["message"]
        plugin.run(tenant, "recover", "stalls")
        assert values(tenant, "stalls") == ("bad", "bad")
    tenant.clear()
    remove_orphans(tenant, cluster.nodes[0])


@pytest.mark.long
def test_a_volume_whose_last_version_is_lost_asks_before_it_goes_back(cluster, tenant, outage):
    volume(tenant)
    on_first_node(tenant, "first", volumes=DATA).write("data/value", "one")
    tenant.sdk("first").delete()
    durable(tenant, "data", "sandboxvolume")
    on_first_node(tenant, "dev", volumes=DATA).write("data/value", "two")
    with outage():
        tenant.set_state("dev", "Stopped")
        agents = ExitStack()
        agents.enter_context(powered_off(cluster.nodes[0]))
    with agents, out_of_service(tenant, cluster.nodes[0]):
        message = condition(tenant.wait("data", "NodeLost", kind="sandboxvolume"), "Stalled")["message"]
        tenant.kubectl(*message.partition(f"{tenant.namespace} ")[2].split())
        assert tenant.sandbox("heir", volumes=DATA).read("data/value") == "one"
    tenant.patch("dev", state="Running")
    tenant.wait("dev", "VolumeInUse")
    tenant.sdk("dev").delete()
    assert tenant.guest("heir").read("data/value") == "one"
    tenant.clear()
    remove_orphans(tenant, cluster.nodes[0])
