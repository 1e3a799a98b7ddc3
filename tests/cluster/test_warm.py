"""When a node has warm guests, and how many."""

import pytest

from tests.doubles.node import TIMEOUTS
from tests.support.moves import on
from tests.support.nodes import restart_agent
from tests.support.tenant import BUSYBOX, SMALL, manifest
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def nodes(cluster, tenant):
    for node in cluster.nodes:
        node.configure(
            spares={"count": 0, "delay": 0}, capacity={"cpu": 4, "cpuOvercommit": 1, "memory": "8Gi"}
        )
        restart_agent(node)
    yield cluster.nodes
    tenant.clear()
    eventually(lambda: warm(cluster.nodes) == [0, 0])
    for node in cluster.nodes:
        node.configure()
        restart_agent(node)


def warm(nodes):
    return [len(list(node.store.glob("scratch/warm-*"))) for node in nodes]


def template(tenant, **spec):
    tenant.apply(
        manifest(
            "Checkpoint", "base", source={"template": BUSYBOX | {"resources": SMALL} | on("node-1")}, **spec
        )
    )
    tenant.wait("base", "Ready", kind="checkpoint")


def test_each_node_with_a_copy_has_them_and_they_give_way(tenant, nodes):
    template(tenant, warm=3, prefetch={})
    eventually(lambda: warm(nodes) == [3, 3])
    tenant.sandbox("large", BUSYBOX, resources=SMALL | {"cpu": 3}, **on("node-2"))
    eventually(lambda: warm(nodes) == [3, 1])
    tenant.sdk("large").delete()
    tenant.patch("base", kind="checkpoint", warm=2)
    eventually(lambda: warm(nodes) == [2, 2])


def test_a_template_in_steady_use_gets_some(tenant, nodes):
    template(tenant)
    for number in range(5):
        name, expected = f"copy-{number}", [2 if number >= 3 else 0, 0]
        eventually(lambda: warm(nodes) == expected)  # noqa: B023
        assert tenant.sandbox(name, {"checkpoint": "base"}, **on("node-1")).hostname() == name
        tenant.sdk(name).delete()


def test_a_guest_that_hangs_holds_up_no_other_namespace(tenant, new_tenant, nodes):
    nodes[0].configure(spares={"count": 0, "delay": 0}, timeouts=TIMEOUTS | {"boot": 300, "quiet": 0.5})
    restart_agent(nodes[0])
    (other := new_tenant()).sandbox("hung", **on("node-1")).run("hang")
    other.apply(manifest("Checkpoint", "hung", source={"sandbox": "hung"}, warm=2))
    eventually(lambda: warm(nodes) == [1, 0])
    template(tenant, warm=2)
    eventually(lambda: warm(nodes) == [3, 0])
    other.clear()
    restart_agent(nodes[0])
