"""A real API server, operator, gateway and agents, with the Firecracker double: one node of each version."""

import json
import shutil
from types import SimpleNamespace

import pytest

from emberbox_local.cluster_dir import ClusterDir
from emberbox_local.control_plane import ControlPlane
from emberbox_local.downloads import control_plane
from emberbox_local.registry import Registry
from tests.doubles.node import DoubleNode
from tests.support.clusters import drop_lease
from tests.support.nodes import agent_away, leftovers
from tests.support.registry import start_with_busybox
from tests.support.release import RELEASES
from tests.support.tenant import BUSYBOX, Tenant


@pytest.fixture(scope="package")
def cluster(workspace):
    cluster_dir = ClusterDir(workspace / "doubles")
    cluster_dir.create()
    nodes = [DoubleNode(cluster_dir, 1, "1.12.1"), DoubleNode(cluster_dir, 2, "1.16.1")]
    parts = SimpleNamespace(
        dir=cluster_dir, nodes=nodes, control_plane=ControlPlane(cluster_dir), registry=Registry(cluster_dir)
    )
    try:
        start_with_busybox(parts.registry)
        for node in nodes:
            node.start()
        parts.control_plane.start(control_plane.programs())
        for node in nodes:
            node.wait_for_agent()
        parts.control_plane.apply(node.manifest() for node in nodes)
        parts.control_plane.start_operator()
        # kubectl renews its cache of resources for an unknown kind, and not for an unknown category.
        parts.control_plane.kubectl("get", "sandboxes")
        yield parts
    finally:
        parts.control_plane.stop()
        for node in nodes:
            node.stop()
        parts.registry.daemon.stop()


@pytest.fixture
def is_clean(cluster):
    def check():
        assert [leftovers(node) for node in cluster.nodes] == [[], []]

    return check


@pytest.fixture
def new_tenant(cluster):
    return lambda: Tenant(cluster.dir, cluster.control_plane, timeout=60)


@pytest.fixture
def tenant(new_tenant, is_clean):
    tenant = new_tenant()
    yield tenant
    tenant.clear()
    is_clean()


@pytest.fixture(params=RELEASES, ids=str)
def old_node(request, cluster, tenant):
    """A third node, with an earlier release's agent."""
    node = DoubleNode(cluster.dir, 3, release=request.param)
    try:
        node.start()
        node.wait_for_agent()
        cluster.control_plane.apply([node.manifest()])
        yield node
        tenant.clear()
        assert leftovers(node) == []
    finally:
        cluster.control_plane.kubectl("delete", "node", node.name, "--ignore-not-found")
        node.stop()
        shutil.rmtree(node.directory)


@pytest.fixture
def source():
    return BUSYBOX


@pytest.fixture
def operators(cluster):
    """For starting operators of a test's own. The usual one is back afterwards."""
    plane = cluster.control_plane
    daemons = [cluster.dir.daemon(f"operator-{number}") for number in range(2)]
    plane.operator.stop()
    yield daemons
    for daemon in daemons:
        daemon.stop()
    drop_lease(plane)
    plane.start_operator()


@pytest.fixture
def reconfigure(cluster):
    """A function that restarts an agent with other settings, or as another host, until the test ends."""
    changed = set()

    def restart(node, host=None, **settings):
        changed.add(node)
        with agent_away(node):
            node.configure(**settings)
            (node.control / "host").write_text(json.dumps(host or {}))

    yield restart
    for node in changed:
        restart(node)
