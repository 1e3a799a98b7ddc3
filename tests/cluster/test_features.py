"""During an upgrade the operator is newer than some agents."""

import json

import pytest

from tests.support.tenant import BUSYBOX, SMALL, condition, manifest
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

CLOSED = {"allowInternetAccess": False}
ELSEWHERE = {
    "apiVersion": "v1",
    "kind": "Node",
    "metadata": {"name": "elsewhere"},
    "spec": {"podCIDR": "203.0.113.128/25"},
    "status": {
        "addresses": [
            {"type": "ExternalIP", "address": "203.0.113.7"},
            {"type": "ExternalIP", "address": "2001:db8::7"},
            {"type": "Hostname", "address": "elsewhere"},
        ]
    },
}
API_SERVER = {
    "apiVersion": "discovery.k8s.io/v1",
    "kind": "EndpointSlice",
    "metadata": {"name": "kubernetes"},
    "addressType": "IPv4",
    "endpoints": [{"addresses": ["198.51.100.1"]}, {"addresses": ["10.1.2.3"]}],
}


@pytest.fixture
def go_public(tenant):
    """Nothing is sent to these addresses: the Node has no label, and so no agent."""

    def add():
        tenant.request("POST", "/api/v1/nodes", ELSEWHERE)
        tenant.request("POST", "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices", API_SERVER)

    yield add
    tenant.kubectl(
        "delete", "--ignore-not-found", "-n", "default", "node/elsewhere", "endpointslice/kubernetes"
    )


def denied_by(node):
    path = node.store / "cluster-addresses.json"
    return json.loads(path.read_text())["ranges"] if path.exists() else []


def test_nodes_are_told_the_cluster_s_public_addresses(cluster, tenant, go_public):
    go_public()
    for node in cluster.nodes:
        eventually(
            lambda node=node: denied_by(node) == ["198.51.100.1/32", "203.0.113.7/32", "203.0.113.128/25"]
        )
    tenant.kubectl("delete", "node", "elsewhere")
    for node in cluster.nodes:
        eventually(lambda node=node: denied_by(node) == ["198.51.100.1/32"])


def test_a_sandbox_that_needs_what_an_agent_lacks_says_so_and_is_not_placed_there(
    tenant, old_node, go_public
):
    there = {"kubernetes.io/hostname": old_node.name}
    tenant.sandbox("early", nodeSelector=there)
    assert tenant.get("early")["status"]["network"]["egress"] == {"allowInternetAccess": True}
    go_public()
    assert (
        "too old to keep sandboxes from"
        in condition(tenant.wait("early", "NodeOutdated"), "Ready")["message"]
    )
    tenant.apply(
        manifest("Sandbox", "late", source=BUSYBOX, resources=SMALL, nodeSelector=there),
        manifest("Sandbox", "fork", source={"sandbox": "early"}),
    )
    for name in ("late", "fork"):
        assert "too old" in condition(tenant.wait(name, "Unschedulable"), "Ready")["message"]
    tenant.sandbox("closed", nodeSelector=there, network={"egress": CLOSED})
    tenant.set_state("early", "Paused")
    tenant.patch("early", state="Running")

    old_node.upgrade()
    for name in ("early", "late", "fork", "closed"):
        tenant.wait(name, "Running")
    assert "203.0.113.7/32" in denied_by(old_node)
