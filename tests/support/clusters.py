import json
from contextlib import contextmanager

from emberbox_local.cluster import Cluster
from tests.doubles import internet

NETWORK = {"network": {"resolvers": [internet.RESOLVER], "alsoDeny": [internet.DENIED_BY_NODE]}}


@contextmanager
def running_cluster(directory):
    """As `emberbox up` makes it, but with the resolver and the forbidden range that a test can host."""
    cluster = Cluster(directory)
    cluster.dir.create()
    (directory / "agent-settings.json").write_text(json.dumps(NETWORK))
    try:
        cluster.up(offline=True)
        yield cluster
    finally:
        cluster.down(purge=True)
