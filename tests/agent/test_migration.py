"""Today's agent on a store that release 0.1.0 wrote, which named each checkpoint after its sandbox."""

import hashlib
from contextlib import closing

import pytest

from emberbox_api.sandbox import State
from tests.doubles.node import DoubleNode
from tests.support.agent import Agent
from tests.support.nodes import leftovers
from tests.support.release import RELEASES

pytestmark = pytest.mark.slow


@pytest.fixture
def old_agent(cluster_dir, image):
    node = DoubleNode(cluster_dir, 2, release=RELEASES[0])
    node.start()
    try:
        with closing(Agent(cluster_dir, node, image, memory_mib=2, timeout=30)) as agent:
            yield agent
    finally:
        node.stop()


def test_checkpoints_get_their_ids_even_if_the_migration_is_cut_short(old_agent):
    agent, node = old_agent, old_agent.node
    running, paused = agent.sandbox(), agent.sandbox()
    for uid in (running, paused):
        agent.guest(uid).remember("value", uid)
    fork, checkpoint = agent.sandbox(sandbox=running), agent.pin(running)
    old_id = agent.change(paused, State.PAUSED).checkpoint.id
    directories = node.store / "checkpoints"
    ids = {
        each.name: hashlib.sha256((each / "manifest.json").read_bytes()).hexdigest()
        for each in directories.iterdir()
    }
    assert (len(ids), old_id.endswith("-1")) == (3, True)

    # As a crash would leave it between the directory's rename and the record's save.
    (directories / old_id).rename(directories / ids[old_id])
    node.upgrade()
    assert {each.name for each in directories.iterdir()} == set(ids.values())
    assert agent.settle(paused).checkpoint.id == ids[old_id]
    for record in node.store.glob("*/*/record.json"):
        # In quotes, since a jail's name can start with an old id.
        assert not any(f'"{name}"' in record.read_text() for name in ids)

    restored = agent.sandbox(checkpoint=checkpoint)
    for uid, value in {running: running, paused: paused, fork: running, restored: running}.items():
        agent.change(uid, State.PAUSED)
        agent.change(uid, State.RUNNING)
        assert agent.guest(uid).recall("value") == value
    agent.delete(*agent.desired)
    assert leftovers(node) == []
