"""Large images in the bucket. The double has no nbd devices, so each is fetched whole before a start."""

import pytest

from tests.doubles.node import TIMEOUTS
from tests.support import plugin
from tests.support.buckets import no_nodes, objects_of, size_of, values
from tests.support.images import LOGIN, behind_a_password, conversions, large_image, registry_stopped, tables
from tests.support.moves import cordoned, on
from tests.support.tenant import SMALL, manifest
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def image(cluster, tenant, reconfigure):
    for node in cluster.nodes:
        settings = {"upkeep": {"grace": 0}, "timeouts": TIMEOUTS | {"quiet": 1}}
        reconfigure(node, images={"shareFrom": "1Mi", "fillAfter": 0}, **settings)
    yield large_image(cluster)
    clear_nodes(cluster, tenant)


def clear_nodes(cluster, tenant):
    tenant.clear()
    eventually(lambda: plugin.run(tenant, "gc") and not tables(cluster.nodes))


def put_in_bucket(cluster, tenant, bucket, image, **spec):
    tenant.sandbox("first", image, **on("node-1"), **spec)
    eventually(lambda: objects_of(bucket, tenant, "images"))
    clear_nodes(cluster, tenant)


def test_an_image_that_no_node_has_any_more_comes_from_the_bucket(
    cluster, tenant, bucket, image, restart_operator
):
    put_in_bucket(cluster, tenant, bucket, image)
    before = size_of(bucket, tenant)
    restart_operator()
    with registry_stopped(cluster), cordoned(tenant, "node-1"):
        guest = tenant.sandbox("dev", image)
    guest.remember("value", "kept")
    guest.write("value", "kept")
    tenant.sdk("dev").pause(durable=True)
    assert (conversions(cluster.nodes, image), len(objects_of(bucket, tenant, "images"))) == (1, 1)
    assert size_of(bucket, tenant) - before < 3 << 20 < before
    tenant.sdk("dev").move()
    tenant.set_state("dev", "Running")
    assert values(tenant, "dev") == ("kept", "kept")


def test_it_serves_neither_a_stranger_nor_a_dedicated_node(cluster, tenant, new_tenant, bucket, image):
    login = {"imagePullSecrets": [{"name": "login"}]}
    tenant.apply(LOGIN)
    with behind_a_password(cluster.dir, cluster.registry):
        put_in_bucket(cluster, tenant, bucket, image, **login)
        tenant.apply(manifest("Sandbox", "stranger", source=image, resources=SMALL))
        tenant.wait("stranger", "ImagePullFailed")
        tenant.sdk("stranger").delete()
        tenant.sandbox("owner", image, **login)
    assert conversions(cluster.nodes, image) == 1

    clear_nodes(cluster, tenant)
    (other := new_tenant()).sandbox("other", image, durability="Node")
    clear_nodes(cluster, other)
    assert (conversions(cluster.nodes, image), objects_of(bucket, other)) == (2, [])

    tenant.merge("/api/v1/nodes/node-2", {"spec": {"taints": [{"key": "team", "effect": "NoSchedule"}]}})
    try:
        tenant.sandbox("apart", image, **on("node-2"), tolerations=[{"key": "team", "operator": "Exists"}])
    finally:
        tenant.merge("/api/v1/nodes/node-2", {"spec": {"taints": None}})
    assert conversions(cluster.nodes, image) == 3


def test_an_image_that_was_public_serves_no_other_namespace_from_the_bucket(
    cluster, tenant, new_tenant, bucket, image
):
    put_in_bucket(cluster, tenant, bucket, image)
    with behind_a_password(cluster.dir, cluster.registry):
        # The first node still remembers the registry's last answer.
        tenant.sandbox("dev", image, **on("node-2"))
        (other := new_tenant()).apply(manifest("Sandbox", "stranger", source=image, **on("node-2")))
        other.wait("stranger", "ImagePullFailed")
        other.clear()


@pytest.mark.long
@pytest.mark.parametrize("kind", ["packs", "indexes"])
def test_a_damaged_copy_is_replaced_and_nothing_is_durable_on_it(
    cluster, tenant, bucket, image, restart_operator, kind
):
    """All on the node that has uploaded it, and so remembers its index."""
    put_in_bucket(cluster, tenant, bucket, image)
    ((stored,), (index,)) = objects_of(bucket, tenant, kind), objects_of(bucket, tenant, "indexes")
    bucket.put(stored.path, bucket.get(stored.path)[:-16] + bytes(16))
    tenant.sandbox("dev", image, **on("node-1"))
    (mark,) = eventually(lambda: objects_of(bucket, tenant, "damaged"))
    assert mark.path.replace("damaged", "indexes") == index.path
    restart_operator()
    tenant.sdk("dev").pause(durable=True)
    with registry_stopped(cluster):
        with no_nodes(cluster, tenant):
            eventually(lambda: plugin.run(tenant, "gc") and not tables(cluster.nodes))
        tenant.set_state("dev", "Running")
    assert conversions(cluster.nodes, image) == 2
