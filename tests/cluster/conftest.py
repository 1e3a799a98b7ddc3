"""A real API server, operator, gateway and agents, with the Firecracker double: one node of each version."""

import json
import shutil

import pytest

from tests.doubles.node import DoubleNode
from tests.support.clusters import cluster_of_doubles, drop_lease
from tests.support.nodes import agent_away, leftovers
from tests.support.release import RELEASES
from tests.support.tenant import BUSYBOX, Tenant


@pytest.fixture(scope="package")
def cluster(workspace, request):
    with cluster_of_doubles(workspace / "doubles", request.config.getoption("--with-bucket")) as parts:
        yield parts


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
