"""Run inside an emulated node by `test_native_node.py`. Usage: native_trial.py FIRECRACKER DEBIAN IMAGE"""

import signal
import sys
from contextlib import closing
from pathlib import Path

from emberbox_local.cluster_dir import ClusterDir
from emberbox_local.nodes.native import NativeNode
from tests.support.agent import Agent
from tests.support.waiting import eventually


def surroundings():
    cgroups = sorted(path.name for path in Path("/sys/fs/cgroup").iterdir() if path.is_dir())
    return Path("/proc/mounts").read_text(), cgroups, list(Path("/sys/block").glob("loop*/loop"))


def main(firecracker, debian, image):
    cluster_dir = ClusterDir(Path("/trial/native"))
    cluster_dir.create()
    (cluster_dir.path / "ports.json").write_text('{"registry": 5000}')
    node, before = NativeNode(cluster_dir, 1), surroundings()
    node.start(Path(firecracker), Path(debian))
    node.wait_for_agent()
    assert node.run(f"stat -f -c %T {node.store}") == "xfs\n", "tmpfs has no reflinks, so there is a pool"
    with closing(Agent(cluster_dir, node, image, memory_mib=128, timeout=300)) as agent:
        uid = agent.sandbox()
        agent.guest(uid).remember("value", "kept")

        node.daemon.stop(signal.SIGKILL)
        assert node.has_vms_without_agent()
        node.revive()
        node.wait_for_agent()
        assert node.suspend() == []
        node.stop()
        eventually(lambda: surroundings() == before)

        node.start(Path(firecracker), Path(debian))
        assert agent.guest(agent.settle(uid).uid).recall("value") == "kept"
    node.stop()
    node.purge()
    eventually(lambda: surroundings() == before)
    assert not (node.directory / "data").exists()
    print("the trial passed")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    finally:
        print(Path("/trial/native/logs/node-1.log").read_text(), file=sys.stderr)
