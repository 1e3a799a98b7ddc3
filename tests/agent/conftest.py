"""The real agent, called directly, on the Firecracker double."""

import shutil

import pytest

from emberbox_api.sandbox import State
from emberbox_local.cluster_dir import ClusterDir
from emberbox_local.registry import Registry
from tests.doubles.node import DoubleNode
from tests.support.agent import Agent
from tests.support.nodes import leftovers
from tests.support.registry import start_with_busybox
from tests.support.waiting import eventually


@pytest.fixture(scope="package")
def cluster_dir(workspace):
    cluster_dir = ClusterDir(workspace / "agents")
    cluster_dir.create()
    return cluster_dir


@pytest.fixture(scope="package")
def registry(cluster_dir):
    return Registry(cluster_dir)


@pytest.fixture(scope="package")
def image(registry):
    try:
        yield start_with_busybox(registry)
    finally:
        registry.daemon.stop()


@pytest.fixture(scope="package")
def _supervised(cluster_dir, image):
    node = DoubleNode(cluster_dir, 1)
    node.start()
    agent = Agent(cluster_dir, node, image, memory_mib=2, timeout=30)
    yield agent
    agent.close()
    node.stop()


@pytest.fixture
def agent(_supervised):
    """With an empty store. What the test leaves must be deletable, and must then leave nothing."""
    agent, node = _supervised, _supervised.node
    eventually(lambda: (node.control / "pid").exists())
    with agent.stopped():
        node.kill_vmms()
        node.reset()
    agent.desired.clear()
    yield agent
    agent.delete(*agent.desired)
    assert leftovers(node) == []


@pytest.fixture(scope="package")
def _image_files(workspace):
    return workspace / "pulled-image"


@pytest.fixture
def pulled_image(agent, _image_files):
    """Puts the image into the store, for tests that are not about pulls. Only the first test pulls it."""
    if _image_files.exists():
        _copy_images(_image_files, agent.node.store)
    else:
        agent.delete(agent.sandbox(State.STOPPED))
        _copy_images(agent.node.store, _image_files)


def _copy_images(source, target):
    for file in (*source.glob("images/*"), *source.glob("blobs/*/rootfs")):
        (copy := target / file.relative_to(source)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        shutil.copy(file, copy)


@pytest.fixture
def node(agent):
    return agent.node


@pytest.fixture(params=["1.12.1", "1.16.1"])
def each_version(request, agent):
    with agent.stopped():
        agent.node.install_firecracker(request.param)
    return request.param
