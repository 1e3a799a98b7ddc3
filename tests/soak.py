"""`make soak`: the two models on real Firecracker. The nodes are emulated, so that their power can be cut.

The operations come in stories, so that two run at once and a failure is soon repeated. SOAK_SEED is the
first story's seed, and SOAK_OPERATIONS the length of each."""

import os
import random
import signal
from collections import Counter
from unittest import mock

import pytest

from emberbox_local import system
from tests.cluster_model import ClusterModel
from tests.model import FAULTS, OPERATIONS, Model
from tests.support.clusters import boot, running_cluster, second_node
from tests.support.supervised import real_agent
from tests.support.tenant import Tenant

SEED = int(os.environ.get("SOAK_SEED", "1"))
COUNT = int(os.environ.get("SOAK_OPERATIONS", "250"))


def cut_power(node):
    node.daemon.stop(signal.SIGKILL)
    boot(node)


@pytest.fixture
def two_nodes(workspace, seed):
    """As a fixture, so that the cluster's logs are still there when a failure is reported."""
    with (
        mock.patch.object(system, "why_not_native", return_value="the test cuts the power"),
        running_cluster(workspace / f"cluster-{seed}", bucket=True) as cluster,
        second_node(cluster) as second,
    ):
        tenant = Tenant(cluster.dir, cluster.control_plane, 600)
        yield ClusterModel(tenant, [*cluster.nodes, second], cut_power, seed)


@pytest.mark.parametrize("seed", range(SEED, SEED + 4))
def test_two_nodes_with_a_bucket(two_nodes, seed, record_property):
    record_property(f"Two nodes, seed {seed}:", two_nodes.play(COUNT))


@pytest.mark.parametrize("seed", range(SEED, SEED + 2))
def test_one_node_agent_with_failing_writes(workspace, seed, record_property):
    dice, done = random.Random(seed), Counter()
    with real_agent(workspace / f"agent-{seed}", emulate=True) as agent:
        model = Model(agent)
        while done.total() < COUNT * 0.6:
            (operation,) = dice.choices(OPERATIONS, weights=(1, 6, 6, 8, 1, 3, 2, 2, 3))
            (fault,) = dice.choices(FAULTS, weights=(60, 15, 10, 10, 5))
            move = operation, dice.randrange(6), fault, dice.randint(1, 45)
            if model.apply(*move):
                done[operation] += 1
                print(done.total(), *move)
        model.finish()
    record_property(f"One node agent, seed {seed}:", f"{dict(done)}; faults: {dict(model.injected)}")
    assert model.injected["power"] > 0
