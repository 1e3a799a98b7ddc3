"""Copies on other nodes than their source's, and the replicas of a Checkpoint."""

import pytest

from emberbox import EmberboxError
from tests.support.faults import fault
from tests.support.moves import cordoned, holdings, node_of, on
from tests.support.nodes import agent_away, leftovers
from tests.support.tenant import BUSYBOX, SMALL, condition, manifest, sandbox_set
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::emberbox.CopiedCredentialsWarning")]


def template(tenant, **spec):
    fields = {"resources": SMALL | {"cpu": 4}, "setup": ["echo warm > /dev/shm/cache", "echo built > /file"]}
    tenant.apply(manifest("Checkpoint", "base", source={"template": BUSYBOX | fields | on("node-1")}, **spec))
    tenant.wait("base", "Ready", kind="checkpoint")
    eventually(lambda: not tenant.list())


def nodes(tenant):
    return tenant.get("base", "checkpoint")["status"]["nodes"]


def test_children_spread_and_share_one_import_which_expires_when_unused(cluster, reconfigure, tenant):
    second = cluster.nodes[1]
    reconfigure(second, transfers={"keepUnused": 3})
    template(tenant)
    with fault(second, "kill", 0) as steps:
        tenant.apply(sandbox_set("set", 6, source={"checkpoint": "base"}))
        tenant.wait("set", "Ready", kind="sandboxset")
    assert sum(step.startswith("os.rename in publish") and " move:" in step for step in steps) == 1
    assert {each["status"]["nodeName"] for each in tenant.list()} == {"node-1", "node-2"}
    assert {tenant.guest(f"set-{number}").recall("cache") for number in range(6)} == {"warm"}
    eventually(lambda: "pins" not in holdings(second) and nodes(tenant) == ["node-1"])
    assert tenant.sandbox("late", {"checkpoint": "base"}, **on("node-2")).recall("cache") == "warm"


def test_a_prefetched_copy_stays_and_takes_the_place_of_an_original_that_is_away(
    cluster, reconfigure, tenant
):
    reconfigure(cluster.nodes[1], transfers={"keepUnused": 0.1})
    template(tenant, prefetch={})
    eventually(lambda: nodes(tenant) == ["node-1", "node-2"])
    with agent_away(cluster.nodes[0]):
        eventually(lambda: nodes(tenant) == ["node-2", "node-1"])
        assert tenant.sandbox("dev", {"checkpoint": "base"}).recall("cache") == "warm"
    assert "rebuilds" not in tenant.wait("base", "Ready", kind="checkpoint")["status"]
    tenant.kubectl("delete", "checkpoint", "base")
    eventually(lambda: leftovers(cluster.nodes[0]) == [])


@pytest.mark.parametrize("state", ["Running", "Paused", "Stopped"])
def test_a_fork_starts_on_another_node_with_its_source_s_rules(cluster, tenant, state):
    egress = {"allowInternetAccess": False, "allowOut": ["192.0.2.1"]}
    parent = tenant.sandbox("dev", network={"egress": egress}, **on("node-1"))
    parent.remember("value", "kept")
    parent.write("file", "kept")
    tenant.set_state("dev", state)
    fork = tenant.sandbox("fork", {"sandbox": "dev"}, **on("node-2"))
    assert (fork.recall("value"), fork.read("file")) == (None if state == "Stopped" else "kept", "kept")
    assert (fork.hostname(), tenant.get("fork")["status"]["network"]["egress"]) == ("fork", egress)
    eventually(lambda: all("pins" not in holdings(node) for node in cluster.nodes))


def test_a_copy_that_cannot_get_its_source_goes_to_it(cluster, tenant):
    template(tenant)
    tenant.sandbox("filler", resources=SMALL | {"cpu": 8}, **on("node-1"))
    closed = f"127.0.0.1:{cluster.dir.ports.claim('nobody')}"
    tenant.merge("/api/v1/nodes/node-1", {"metadata": {"annotations": {"emberbox.dev/peer-address": closed}}})
    try:
        assert tenant.sandbox("dev", {"checkpoint": "base"}).recall("cache") == "warm"
        move = tenant.get("dev")["status"]["move"]
        assert (move["cause"], move["fromNode"], node_of(tenant, "dev")) == (
            "CannotStart",
            "node-2",
            "node-1",
        )
        assert "Connection refused" in condition(tenant.get("base", "checkpoint"), "Moving")["message"]
    finally:
        cluster.control_plane.apply([cluster.nodes[0].manifest()])


def test_a_disk_alone_boots_on_any_class(cluster, reconfigure, tenant):
    reconfigure(cluster.nodes[1], host={"kernel": "patched"})
    template(tenant, contents="Disk")
    guest = tenant.sandbox("dev", {"checkpoint": "base"}, **on("node-2"))
    assert (guest.recall("cache"), guest.read("file")) == (None, "built")
    guest.write("file", "changed")
    tenant.kubectl("sandbox", "checkpoint", "dev", "--disk-only", "--name=running")
    status = tenant.get("running", "checkpoint")["status"]
    assert (list(status["digests"]), "compatibility" in status) == (["disk"], False)
    assert tenant.sandbox("restored", {"checkpoint": "running"}, **on("node-1")).read("file") == "changed"

    tenant.set_state("dev", "Paused")
    with pytest.raises(EmberboxError, match="only in memory: resume or stop it"):
        tenant.sdk("dev").checkpoint(disk_only=True)
    tenant.set_state("dev", "Stopped")
    with cordoned(tenant, "node-2"):
        forks = tenant.sdk("dev").fork(2)
    assert [tenant.guest(each.name).read("file") for each in forks] == ["changed"] * 2
    change = ("patch", "checkpoint", "running", "--type=merge", '-p={"spec": {"contents": "Full"}}')
    assert "contents cannot change" in tenant.attempt(*change).stderr
