"""Large images between nodes. The double has no nbd devices, so each is fetched whole before a start."""

import json

import pytest

from tests.support import plugin
from tests.support.images import LOGIN, behind_a_password, conversions, large_image, registry_stopped, tables
from tests.support.moves import cordoned, drain, fail_to_drain, guards, on
from tests.support.nodes import flip_byte, restart_agent
from tests.support.tenant import SMALL, manifest
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

LATE = 3 << 20
"""A byte that takes seconds to reach."""


@pytest.fixture
def nodes(cluster, tenant):
    for node in cluster.nodes:
        node.configure(images={"shareFrom": "1Mi"}, upkeep={"grace": 0}, transfers={"sendRate": "512Ki"})
        restart_agent(node)
    yield cluster.nodes
    tenant.clear()
    eventually(lambda: plugin.run(tenant, "gc") and not tables(cluster.nodes))
    for node in cluster.nodes:
        node.configure()
        restart_agent(node)


@pytest.fixture
def image(cluster):
    return large_image(cluster)


def rootfs_on(node):
    (about,) = node.store.glob("shared/*/image.json")
    return node.store / "blobs" / json.loads(about.read_text())["rootfs"]["sha256"] / "rootfs"


def apply(tenant, name, image, node, **spec):
    tenant.apply(manifest("Sandbox", name, source=image, resources=SMALL, **on(node), **spec))


def test_nodes_that_want_it_at_once_convert_it_once(tenant, nodes, image):
    for node in nodes:
        apply(tenant, node.name, image, node.name)
    for node in nodes:
        tenant.wait(node.name, "Running")
    assert conversions(nodes, image) == 1


def test_a_copy_brings_it_along(tenant, nodes, image):
    tenant.sandbox("first", image, **on("node-1"))
    tenant.sandbox("fork", {"sandbox": "first"}, **on("node-2"))
    assert (tables(nodes[:1]), conversions(nodes, image)) == (tables(nodes[1:]), 1)


def test_a_dedicated_node_takes_no_conversion_from_an_open_one(tenant, nodes, image):
    tenant.sandbox("open", image, **on("node-1"))
    tenant.merge("/api/v1/nodes/node-2", {"spec": {"taints": [{"key": "team", "effect": "NoSchedule"}]}})
    try:
        tenant.sandbox("apart", image, **on("node-2"), tolerations=[{"key": "team", "operator": "Exists"}])
    finally:
        tenant.merge("/api/v1/nodes/node-2", {"spec": {"taints": None}})
    assert conversions(nodes, image) == 2


def test_a_private_image_needs_its_login_on_each_node(cluster, tenant, nodes, image):
    tenant.apply(LOGIN)
    with behind_a_password(cluster.dir, cluster.registry):
        tenant.sandbox("owner", image, **on("node-1"), imagePullSecrets=[{"name": "login"}])
        apply(tenant, "stranger", image, "node-2")
        tenant.wait("stranger", "ImagePullFailed")
        assert not tables(nodes[1:])
        tenant.sandbox("second", image, **on("node-2"), imagePullSecrets=[{"name": "login"}])
    assert conversions(nodes, image) == 1


def test_a_lender_keeps_it_and_cannot_be_drained_until_it_has_arrived(cluster, tenant, nodes, image):
    first, _ = nodes
    tenant.sandbox("first", image, **on("node-1"))
    rootfs = rootfs_on(first)
    with registry_stopped(cluster):
        apply(tenant, "second", image, "node-2")
        eventually(lambda: list(first.store.glob("shared/*/loan-*")))
        flip_byte(first, rootfs, LATE)
        tenant.sdk("first").delete()
        plugin.run(tenant, "gc", "--node=node-1")
        with cordoned(tenant, "node-1"):
            fail_to_drain(tenant, first)
            flip_byte(first, rootfs, LATE)
            drain(tenant, first)
        tenant.wait("second", "Running")


def test_a_node_that_has_been_drained_or_has_a_damaged_copy_lends_nothing(tenant, nodes, image):
    second = nodes[1]
    tenant.sandbox("first", image, **on("node-1"))
    tenant.sdk("first").delete()
    with cordoned(tenant, "node-1"):
        eventually(lambda: "node-1" not in guards(tenant))
        tenant.sandbox("second", image, **on("node-2"))
    assert conversions(nodes, image) == 2

    plugin.run(tenant, "gc", "--node=node-1")
    flip_byte(second, rootfs_on(second), LATE)
    tenant.sandbox("third", image, **on("node-1"))
    assert (conversions(nodes, image), list(second.store.glob("shared/*/loan-*"))) == (3, [])
