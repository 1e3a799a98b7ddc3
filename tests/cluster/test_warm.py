"""When a node has warm guests, and how many."""

import os
import shutil
import signal

import pytest

from tests.doubles.node import TIMEOUTS
from tests.support.moves import on
from tests.support.nodes import restart_agent
from tests.support.tenant import BUSYBOX, SMALL, manifest
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def nodes(cluster, tenant):
    for node in cluster.nodes:
        node.configure(
            spares={"count": 0, "delay": 0}, capacity={"cpu": 4, "cpuOvercommit": 1, "memory": "8Gi"}
        )
        restart_agent(node)
    yield cluster.nodes
    tenant.clear()
    eventually(lambda: warm(cluster.nodes) == [0, 0])
    for node in cluster.nodes:
        node.configure()
        restart_agent(node)


def warm(nodes):
    return [len(list(node.store.glob("scratch/warm-*"))) for node in nodes]


def hung_checkpoint(tenant, node):
    node.configure(spares={"count": 0, "delay": 0}, timeouts=TIMEOUTS | {"boot": 300, "quiet": 0.5})
    restart_agent(node)
    tenant.sandbox("hung", **on("node-1")).run("hang")
    tenant.apply(manifest("Checkpoint", "hung", source={"sandbox": "hung"}, warm=2))
    eventually(lambda: warm([node]) == [1] and len(node.vmm_pids()) == 2)


def template(tenant, **spec):
    tenant.apply(
        manifest(
            "Checkpoint", "base", source={"template": BUSYBOX | {"resources": SMALL} | on("node-1")}, **spec
        )
    )
    tenant.wait("base", "Ready", kind="checkpoint")


def test_each_node_with_a_copy_has_them_and_they_give_way(tenant, nodes):
    template(tenant, warm=3, prefetch={})
    eventually(lambda: warm(nodes) == [3, 3])
    tenant.sandbox("large", BUSYBOX, resources=SMALL | {"cpu": 3}, **on("node-2"))
    eventually(lambda: warm(nodes) == [3, 1])
    tenant.sdk("large").delete()
    tenant.patch("base", kind="checkpoint", warm=2)
    eventually(lambda: warm(nodes) == [2, 2])


def test_a_template_in_steady_use_gets_some(tenant, nodes):
    template(tenant)
    for number in range(5):
        name, expected = f"copy-{number}", [2 if number >= 3 else 0, 0]
        eventually(lambda: warm(nodes) == expected)  # noqa: B023
        assert tenant.sandbox(name, {"checkpoint": "base"}, **on("node-1")).hostname() == name
        tenant.sdk(name).delete()


def test_a_guest_that_hangs_holds_up_no_other_namespace(tenant, new_tenant, nodes):
    hung_checkpoint(other := new_tenant(), nodes[0])
    template(tenant, warm=2)
    eventually(lambda: warm(nodes) == [3, 0])
    other.clear()
    restart_agent(nodes[0])


def test_an_agent_that_is_told_to_end_leaves_none_that_was_warming_up(tenant, nodes):
    hung_checkpoint(tenant, node := nodes[0])
    (node.control / "hold").touch()
    try:
        os.kill(int((node.control / "pid").read_text()), signal.SIGTERM)
        eventually(lambda: warm(nodes) == [0, 0] and len(node.vmm_pids()) == 1)
    finally:
        tenant.patch("hung", kind="checkpoint", warm=0)
        (node.control / "hold").unlink()
        node.wait_for_agent()
    tenant.clear()
    restart_agent(node)


def test_all_end_when_the_store_runs_short(tenant, new_tenant, nodes):
    hung_checkpoint(other := new_tenant(), node := nodes[0])
    template(tenant, warm=2)
    eventually(lambda: warm(nodes) == [3, 0])
    (node.control / "free").symlink_to(str(1500 << 20))
    try:
        eventually(lambda: warm(nodes) == [0, 0])
    finally:
        other.patch("hung", kind="checkpoint", warm=0)
        (node.control / "free").unlink()
    other.clear()
    restart_agent(node)


def test_they_end_when_a_pause_lacks_room(tenant, nodes):
    nodes[0].configure(spares={"count": 0, "delay": 0}, quotas={"keepFree": "3Gi"})
    restart_agent(nodes[0])
    template(tenant, warm=2)
    tenant.sandbox("dev", **on("node-1"))
    eventually(lambda: warm(nodes) == [2, 0])
    (nodes[0].control / "free").symlink_to(str(2800 << 20))
    try:
        tenant.patch("dev", state="Paused")
        eventually(lambda: warm(nodes) == [0, 0])
    finally:
        (nodes[0].control / "free").unlink()


def test_namespaces_share_the_room(tenant, new_tenant, nodes):
    template(tenant, warm=4)
    eventually(lambda: warm(nodes) == [4, 0])
    first = set(nodes[0].store.glob("scratch/warm-*"))
    template(other := new_tenant(), warm=4)
    eventually(lambda: warm(nodes) == [4, 0] and sum(each.exists() for each in first) == 2)
    other.clear()


def test_none_is_given_out_that_was_made_from_a_file_since_replaced(tenant, nodes):
    template(tenant, warm=2)
    node = nodes[0]
    # They are made one at a time, so the first is ready once the second is there.
    eventually(lambda: len(list(node.store.glob("scratch/warm-*/disk"))) == 2)
    # The links keep their inodes from being used again.
    for number, each in enumerate(node.store.glob("scratch/warm-*/disk")):
        (node.store / f"scratch/stale-{number}").hardlink_to(each)
    (memory,) = node.store.glob("checkpoints/*/memory")
    shutil.copy(memory, node.store / "scratch/backup").replace(memory)
    tenant.sandbox("copy", {"checkpoint": "base"}, **on("node-1"))
    disk = node.store / "sandboxes" / tenant.get("copy")["metadata"]["uid"] / "disk.ext4"
    stale = list(node.store.glob("scratch/stale-*"))
    is_stale = [disk.samefile(each) for each in stale]
    for each in stale:
        each.unlink()
    assert is_stale == [False, False]


def test_a_guest_that_writes_much_is_not_kept(tenant, nodes):
    tenant.sandbox("busy", **on("node-1")).run("churn")
    tenant.apply(manifest("Checkpoint", "busy", source={"sandbox": "busy"}, warm=1))
    eventually(lambda: "no warm guest: it wrote more than 64 MiB" in nodes[0].daemon.log.read_text())
    assert warm(nodes) == [0, 0]


def test_a_checkpoint_that_wants_none_takes_none_of_another_with_its_content(tenant, nodes):
    template(tenant, warm=2)
    node = nodes[0]
    tenant.apply(manifest("Checkpoint", "cold", source={"checkpoint": "base"}, warm=0))
    tenant.wait("cold", "Ready", kind="checkpoint")
    eventually(lambda: len(list(node.store.glob("scratch/warm-*/disk"))) == 2)
    waiting = set(node.store.glob("scratch/warm-*/disk"))
    tenant.sandbox("of-cold", {"checkpoint": "cold"}, **on("node-1"))
    assert sum(each.exists() for each in waiting) == 2
    tenant.sandbox("of-base", {"checkpoint": "base"}, **on("node-1"))
    assert sum(each.exists() for each in waiting) == 1


def test_a_claim_that_fails_is_reported_as_a_start_and_tried_again(tenant, nodes):
    node = nodes[0]
    node.configure(spares={"count": 0, "delay": 0}, timeouts=TIMEOUTS | {"vmm": 3})
    restart_agent(node)
    template(tenant, warm=2)
    eventually(lambda: len(list(node.store.glob("scratch/warm-*/disk"))) == 2)
    for pid in node.vmm_pids():
        os.kill(pid, signal.SIGSTOP)
    tenant.sandbox("copy", {"checkpoint": "base"}, **on("node-1"))
    assert "/copy: The VM did not start: Firecracker did not answer" in node.daemon.log.read_text()
