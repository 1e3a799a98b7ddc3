"""A whole local cluster, with real Firecracker."""

import json
import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from emberbox_local import manifests
from emberbox_local.cluster import Cluster
from emberbox_local.downloads import debian, firecracker
from emberbox_local.nodes import emulated
from emberbox_local.nodes.node import peer_port_name
from tests.doubles import internet
from tests.support.nodes import EMULATED_CONTROL
from tests.support.supervised import under_supervisor

NETWORK = {"network": {"resolvers": [internet.RESOLVER], "alsoDeny": [internet.DENIED_BY_NODE]}}


@contextmanager
def running_cluster(directory):
    """As `emberbox up` makes it, but with the resolver and the forbidden range that a test can host.

    An emulated node's agent runs under the supervisor, which restarts it without importing it again."""
    cluster = Cluster(directory)
    cluster.dir.create()
    (directory / "agent-settings.json").write_text(json.dumps(NETWORK))
    leave_room_for_a_second_node(cluster)
    try:
        with under_supervisor(emulated, EMULATED_CONTROL):
            cluster.up(offline=True)
        yield cluster
    finally:
        cluster.down(purge=True)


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
