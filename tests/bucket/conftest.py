"""The cluster of `tests/cluster`, with a real S3 server."""

import json
import math
from contextlib import contextmanager

import pytest

from emberbox_node.bucket.client import Bucket, BucketSettings
from tests.cluster.conftest import is_clean, new_tenant, operators, reconfigure, tenant  # noqa: F401
from tests.doubles.middleboxes import Unsteady, running
from tests.support.clusters import cluster_of_doubles, drop_lease


@pytest.fixture(scope="package")
def cluster(workspace):
    with cluster_of_doubles(workspace / "with-bucket", with_bucket=True) as parts:
        yield parts


@pytest.fixture
def bucket(cluster):
    return Bucket(BucketSettings(**cluster.bucket.settings()))


@pytest.fixture
def restart_operator(cluster):
    """A function that takes more flags and changes to the bucket's settings, which last for the test."""
    plane, restarts = cluster.control_plane, []

    def restart(*flags, **changes):
        restarts.append(flags)
        plane.operator.stop()
        drop_lease(plane)
        plane.start_operator(f"--bucket={json.dumps(cluster.bucket.settings() | changes)}", *flags)

    yield restart
    if restarts:
        restart()


@pytest.fixture
def front(cluster):
    with running(Unsteady(cluster.dir.ports["bucket"])) as box:
        box.changes = {"endpoint": box.url, "patience": 0.5}
        yield box


@pytest.fixture
def outage(cluster, front, reconfigure, restart_operator):  # noqa: F811
    """A context manager within which the bucket answers every program with 503."""
    for node in cluster.nodes:
        reconfigure(node, bucket=cluster.bucket.settings() | front.changes)
    restart_operator(**front.changes)

    @contextmanager
    def down():
        front.busy = math.inf
        try:
            yield
        finally:
            front.busy = 0

    return down
