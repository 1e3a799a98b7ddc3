"""Whole clusters: the local one with real Firecracker, and one on its double."""

import json
import os
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from emberbox_local import manifests
from emberbox_local.bucket import LocalBucket
from emberbox_local.cluster import Cluster
from emberbox_local.cluster_dir import ClusterDir
from emberbox_local.control_plane import ControlPlane
from emberbox_local.downloads import control_plane, debian, firecracker, seaweedfs
from emberbox_local.nodes import emulated
from emberbox_local.nodes.node import peer_port_name
from emberbox_local.registry import Registry
from tests.doubles import internet
from tests.doubles.node import DoubleNode
from tests.support import provider
from tests.support.nodes import EMULATED_CONTROL
from tests.support.registry import start_with_busybox
from tests.support.supervised import under_supervisor

NETWORK = {
    "network": {"resolvers": [internet.RESOLVER], "alsoDeny": [internet.DENIED_BY_NODE]},
    "broker": provider.BROKER_SETTINGS | {"logRequests": True},
    # On one emulated CPU, warming up would slow every test that follows a start.
    "spares": {"delay": 3, "warmByUse": 0},
}


@contextmanager
def running_cluster(directory, bucket=False):
    """As `emberbox up` makes it, but with the resolver and the forbidden range that a test can host.

    An emulated node's agent runs under the supervisor, which restarts it without importing it again."""
    cluster = Cluster(directory)
    cluster.dir.create()
    (directory / "agent-settings.json").write_text(json.dumps(NETWORK))
    leave_room_for_a_second_node(cluster)
    try:
        with under_supervisor(emulated, EMULATED_CONTROL):
            cluster.up(offline=True, bucket=bucket)
        yield cluster
    finally:
        cluster.down(purge=True)


@contextmanager
def cluster_of_doubles(directory, with_bucket=False):
    """A real API server, operator, gateway and agents, on one Firecracker double of each version."""
    cluster_dir = ClusterDir(directory)
    cluster_dir.create()
    nodes = [DoubleNode(cluster_dir, 1, "1.12.1"), DoubleNode(cluster_dir, 2, "1.16.1")]
    plane, registry, bucket = ControlPlane(cluster_dir), Registry(cluster_dir), LocalBucket(cluster_dir)
    try:
        if with_bucket:
            bucket.start(seaweedfs.program())
        start_with_busybox(registry)
        for node in nodes:
            node.start()
        plane.start(control_plane.programs())
        for node in nodes:
            node.wait_for_agent()
        plane.apply(node.manifest() for node in nodes)
        if with_bucket:
            bucket.wait_until_ready()
        plane.start_operator()
        # kubectl renews its cache of resources for an unknown kind, and not for an unknown category.
        plane.kubectl("get", "sandboxes")
        yield SimpleNamespace(
            dir=cluster_dir, nodes=nodes, control_plane=plane, registry=registry, bucket=bucket
        )
    finally:
        plane.stop()
        for node in nodes:
            node.stop()
        registry.daemon.stop()
        bucket.stop()


def leave_room_for_a_second_node(cluster):
    """Before the first one starts, which must know where to find it."""
    for number in (1, 2):
        cluster.dir.ports.claim(peer_port_name(number))


@contextmanager
def second_node(cluster, programs=None):
    """Another emulated node, which is gone after the block."""
    node = emulated.EmulatedNode(cluster.dir, 2, offline=True)
    try:
        boot(node, programs)
        cluster.control_plane.apply([node.manifest()])
        yield node
    finally:
        cluster.control_plane.kubectl("delete", "node", node.name, "--ignore-not-found")
        node.stop()


def boot(node, programs=None):
    with under_supervisor(emulated, EMULATED_CONTROL):
        node.start(programs or firecracker.find().directory, debian.files())
    node.wait_for_agent()


def drop_lease(plane):
    plane.kubectl("delete", "leases", "--all", f"--namespace={manifests.NAMESPACE}")


def start_dying_operator(plane, daemon):
    drop_lease(plane)
    with mock.patch.dict(
        os.environ, {"PYTHONPATH": str(Path(__file__).parents[1] / "doubles/dying_operator")}
    ):
        plane.start_operator(daemon=daemon)
