"""Data that has lost its object, in a cluster that has no bucket."""

import json

import pytest

from tests.support import etcd, plugin
from tests.support.doctor import problems
from tests.support.moves import cordoned
from tests.support.nodes import agent_away
from tests.support.tenant import BUSYBOX, SMALL, condition, manifest, sandbox_set
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def lose_object(tenant, name, kind="sandbox"):
    """With no operator. Return it as a backup tool would have it."""
    body = tenant.get(name, kind)
    tenant.merge(tenant.path(name, kind), {"metadata": {"finalizers": None}})
    tenant.request("DELETE", tenant.path(name, kind))
    return body | {"metadata": {"name": name, "finalizers": body["metadata"]["finalizers"]}}


def orphans(tenant):
    return sorted(line.split()[1] for line in plugin.run(tenant, "recover").splitlines()[1:])


def test_objects_that_are_restored_with_new_uids_get_their_data_back(cluster, tenant):
    plane = cluster.control_plane
    tenant.sandbox("dev", network={"egress": {"allowInternetAccess": False}}).remember("value", "kept")
    tenant.checkpoint("kept", "dev")
    tenant.sandbox("fork", {"sandbox": "dev"}, network={"egress": {"denyOut": ["192.0.2.1"]}})
    tenant.sandbox("stopped").write("value", "kept")
    tenant.set_state("stopped", "Stopped")
    plane.operator.stop()
    backup = [
        *(lose_object(tenant, name) for name in ("dev", "fork", "stopped")),
        lose_object(tenant, "kept", "checkpoint"),
    ]
    for body in backup:
        path = tenant.path(body["metadata"]["name"], body["kind"])
        tenant.request("POST", path.rpartition("/")[0], body)
        # Velero leaves the status out, unless it is told otherwise.
        if body["metadata"]["name"] != "fork":
            tenant.merge(f"{path}/status", {"status": body["status"]})
    plane.start_operator()
    for body in backup:
        tenant.wait(body["metadata"]["name"], "PredecessorFound", body["kind"])
    eventually(lambda: orphans(tenant) == ["dev", "fork", "kept", "stopped"])
    assert any(each.startswith("FAIL orphans: 4 have data") for each in problems(tenant))

    plugin.run(tenant, "recover", "--all")
    tenant.set_state("stopped", "Running")
    assert [tenant.guest(name).recall("value") for name in ("dev", "fork")] == ["kept"] * 2
    assert tenant.guest("stopped").read("value") == "kept"
    assert tenant.sandbox("child", {"checkpoint": "kept"}).recall("value") == "kept"
    assert tenant.get("fork")["status"]["network"] == backup[1]["status"]["network"]
    eventually(lambda: orphans(tenant) == [])


@pytest.mark.long
def test_what_an_older_etcd_never_had_is_created_again_or_discarded(cluster, tenant):
    etcd.back_up(cluster)
    tenant.sandbox("dev", ttl={"duration": "5h"}).remember("value", "kept")
    tenant.sandbox("unwanted")
    spec = tenant.get("dev")["spec"]
    etcd.restore(cluster)
    eventually(lambda: orphans(tenant) == ["dev", "unwanted"])
    assert "nothing to recover under other" in plugin.attempt(tenant, "recover", "other").stderr
    assert "say what to discard" in plugin.attempt(tenant, "recover", "--discard").stderr
    assert plugin.run(tenant, "recover", "dev") == "sandbox/dev recovered\n"
    assert (tenant.get("dev")["spec"], tenant.guest("dev").recall("value")) == (spec, "kept")
    assert plugin.run(tenant, "recover", "sandbox/unwanted", "--discard") == "sandbox/unwanted discarded\n"


def test_a_name_stays_taken_while_its_node_is_away_and_recovery_takes_the_verb_fork(cluster, tenant):
    with cordoned(tenant, "node-2"):
        tenant.sandbox("dev").remember("value", "kept")
    uid = tenant.get("dev")["metadata"]["uid"]
    cluster.control_plane.operator.stop()
    lose_object(tenant, "dev")
    cluster.control_plane.start_operator()
    eventually(lambda: orphans(tenant) == ["dev"])
    with agent_away(cluster.nodes[0]):
        tenant.apply(manifest("Sandbox", "dev", source=BUSYBOX, resources=SMALL))
        eventually(
            lambda: "node-1 does not answer" in condition(tenant.get("dev"), "Stalled").get("message", "")
        )
    tenant.grant("ann", "sandboxes", "get", "patch")
    request = ("annotate", "--as=ann", "sandbox", "dev", f"emberbox.dev/recover={uid}")
    eventually(lambda: "takes the verb fork" in tenant.attempt(*request).stderr)
    fleet = sandbox_set("fleet", 1, source=BUSYBOX)
    fleet["spec"]["template"]["metadata"] = {"annotations": {"emberbox.dev/recover": uid}}
    assert "template cannot have" in tenant.attempt("apply", "-f-", input=json.dumps(fleet)).stderr
    tenant.grant("ann", "sandboxes", "fork", names=["dev"])
    eventually(lambda: tenant.attempt(*request).returncode == 0)
    tenant.wait("dev", "Running")
    assert tenant.guest("dev").recall("value") == "kept"
