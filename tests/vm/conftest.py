"""The local cluster as `emberbox up` makes it, with real Firecracker. If it cannot start, tests fail."""

from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import pytest

from emberbox_local import system
from emberbox_local.downloads import firecracker
from tests.support.clusters import running_cluster, second_node
from tests.support.moves import drain
from tests.support.nodes import leftovers, spares
from tests.support.tenant import BUSYBOX, Tenant
from tests.support.waiting import eventually
from tests.support.world import World

TIMEOUT = 300


@pytest.fixture(scope="package", autouse=True)
def _refuse_emulation_if_asked(request):
    if request.config.getoption("--require-kvm"):
        if why := system.why_not_native():
            pytest.exit(f"refusing to emulate: {why}", returncode=1)
        if not firecracker.find().may_run_natively:
            pytest.exit(f"refusing any Firecracker but {firecracker.PINNED}", returncode=1)
        request.getfixturevalue("cluster")


@pytest.fixture(scope="package")
def cluster(workspace, request):
    with running_cluster(workspace / "real") as cluster:
        version = cluster.nodes[0].run(f"{firecracker.find().directory}/firecracker --version").split()[1]
        cluster.description = (
            f"Firecracker {version}, on {'native' if cluster.config.native else 'emulated'} KVM"
        )
        if request.config.getoption("--require-kvm") and version != f"v{firecracker.PINNED}":
            pytest.exit(f"refusing Firecracker {version}: the pin is {firecracker.PINNED}", returncode=1)
        yield cluster


@pytest.fixture
def node(cluster, record_property):
    record_property("VM tests ran on", cluster.description)
    return cluster.nodes[0]


@pytest.fixture(scope="package")
def new_tenant(cluster):
    return lambda: Tenant(cluster.dir, cluster.control_plane, TIMEOUT)


@pytest.fixture(scope="package")
def home_tenant(new_tenant):
    """One namespace for most tests, since a checkpoint cannot be used from another."""
    tenant = new_tenant()
    tenant.sandbox("template")
    tenant.checkpoint("template", "template")
    tenant.kubectl("delete", "sandbox", "template")
    return tenant


@pytest.fixture(scope="package")
def source(home_tenant):
    """A restore costs an emulated node a small part of what a cold boot does."""
    return {"checkpoint": "template"}


@pytest.fixture(scope="package")
def is_clean(cluster, home_tenant):
    """A function that asserts that the node holds the template and nothing else."""
    (node,) = cluster.nodes

    def look():
        names = node.run("ls /sys/class/net; cut -d' ' -f2 /proc/mounts").split()
        uplinks = [name for name in names if name.startswith("ebx")]
        # On a native node, other agents may have some.
        assert len(uplinks) == len(spares(node)) or cluster.config.native
        return leftovers(node), [name for name in names if name not in uplinks]

    # A spare may be half made.
    before = eventually(look)
    assert len(before[0]) == 2, "the template's pin and its checkpoint"

    def check():
        assert eventually(look) == before

    return check


def _cleared_afterwards(tenant, is_clean):
    yield tenant
    tenant.clear(keeping="template")
    tenant.request("DELETE", f"/api/v1/namespaces/{tenant.namespace}/events")
    is_clean()


@pytest.fixture
def tenant(node, home_tenant, is_clean, request):
    if request.node.get_closest_marker("shares_guest"):
        yield request.getfixturevalue("module_tenant")
    else:
        yield from _cleared_afterwards(home_tenant, is_clean)


@pytest.fixture(scope="module")
def module_tenant(home_tenant, is_clean):
    """In the place of `tenant`, for a module whose tests share their sandboxes."""
    yield from _cleared_afterwards(home_tenant, is_clean)


@pytest.fixture(scope="module")
def guest(module_tenant, source):
    """For a module that is marked `shares_guest`."""
    return module_tenant.sandbox("dev", source)


def _emulated(held, request, tenant_fixture):
    """The shared cluster, or one that ends with `held`: a native node is not ours to break."""
    if not (cluster := request.getfixturevalue("cluster")).config.native:
        return cluster, request.getfixturevalue(tenant_fixture)
    held.enter_context(mock.patch.object(system, "why_not_native", return_value="the test changes its node"))
    cluster = held.enter_context(running_cluster(request.getfixturevalue("workspace") / "emulated"))
    return cluster, Tenant(cluster.dir, cluster.control_plane, TIMEOUT)


@pytest.fixture
def scene(cluster, request):
    with ExitStack() as held:
        own, tenant = _emulated(held, request, "tenant")
        held.callback((world := World(own.nodes[0])).close)
        yield tenant, request.getfixturevalue("source") if own is cluster else BUSYBOX, world


@pytest.fixture(scope="module")
def two_nodes(cluster, request):
    """The second joins for one file's tests only."""
    with ExitStack() as held:
        own, tenant = _emulated(held, request, "module_tenant")
        second = held.enter_context(second_node(own))
        yield SimpleNamespace(cluster=own, tenant=tenant, nodes=(own.nodes[0], second))
        tenant.clear(keeping="template")
        # The shared cluster's own template must be where it was.
        if leftovers(second):
            drain(tenant, second)
