"""The soak test's operations, on the double."""

import pytest

from tests.cluster_model import ClusterModel
from tests.support.buckets import powered_off


def cut_power(node):
    with powered_off(node):
        pass


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_every_guest_matches_the_model(cluster, tenant, seed):
    ClusterModel(tenant, cluster.nodes, cut_power, seed).play(100)
