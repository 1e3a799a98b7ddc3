"""What tests of the bucket share."""

import shutil
from contextlib import contextmanager

from tests.support.moves import cordoned, drain, holdings, set_cordon
from tests.support.nodes import agent_away
from tests.support.tenant import condition
from tests.support.waiting import eventually

OUT_OF_SERVICE = {"key": "node.kubernetes.io/out-of-service", "value": "nodeshutdown", "effect": "NoExecute"}


def durable(tenant, name, kind="sandbox", reason="Uploaded"):
    """Wait until the condition Durable has this reason. Return the status."""

    def has_reason():
        body = tenant.get(name, kind)
        assert condition(body, "Durable").get("reason") == reason, body["status"]
        return body["status"]

    return eventually(has_reason, tenant.timeout)


def parked(tenant, name, kind="sandbox"):
    def has_no_node():
        status = tenant.get(name, kind)["status"]
        assert ("parked" in status, status.keys() & {"nodeName", "nodes"}) == (True, set()), status
        return status

    return eventually(has_no_node, tenant.timeout)


def on_first_node(tenant, name, value=None, **spec):
    """A sandbox that has the value, by default its name, in RAM and on its disk."""
    with cordoned(tenant, "node-2"):
        guest = tenant.sandbox(name, **spec)
    guest.remember("value", value or name)
    guest.write("value", value or name)
    return guest


def values(tenant, name):
    return tenant.guest(name).recall("value"), tenant.guest(name).read("value")


@contextmanager
def no_nodes(cluster, tenant):
    """Both nodes are drained before the block, and open again after it."""
    try:
        for node in cluster.nodes:
            set_cordon(tenant, node.name, True)
        for node in cluster.nodes:
            if holdings(node):
                drain(tenant, node)
        yield
    finally:
        for node in cluster.nodes:
            set_cordon(tenant, node.name, False)


@contextmanager
def powered_off(node):
    with agent_away(node):
        node.kill_vmms()
        yield


@contextmanager
def out_of_service(tenant, node):
    tenant.merge(f"/api/v1/nodes/{node.name}", {"spec": {"taints": [OUT_OF_SERVICE]}})
    try:
        yield
    finally:
        tenant.merge(f"/api/v1/nodes/{node.name}", {"spec": {"taints": None}})


def wipe_disk(node):
    with powered_off(node):
        shutil.rmtree(node.directory / "data")


def objects_of(bucket, tenant, kind=""):
    return list(bucket.entries(f"v1/{tenant.namespace}/{kind}".rstrip("/")))


def size_of(bucket, tenant):
    return sum(each.size for each in objects_of(bucket, tenant))
