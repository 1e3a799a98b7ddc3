"""A whole local cluster, with real Firecracker."""

import json
from contextlib import contextmanager

from emberbox_local.cluster import Cluster
from emberbox_local.nodes import emulated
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
    try:
        with under_supervisor(emulated, EMULATED_CONTROL):
            cluster.up(offline=True)
        yield cluster
    finally:
        cluster.down(purge=True)
