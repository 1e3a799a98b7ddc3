"""Real guests on a store that runs out of room, and a capture under the VMM's memory limit."""

from contextlib import contextmanager

import pytest

from tests.support.faults import fault
from tests.support.nodes import agent_away, agent_pid, cgroup_of
from tests.support.tenant import BUSYBOX, SMALL, condition
from tests.support.waiting import eventually

RESERVE_MIB = 2048
KEEP_WRITING = "while :; do date > /tick; sync; sleep 0.2; done"


def free_mib(node):
    return int(node.run(f"df -BM --output=avail {node.store} | tail -n 1").strip(" M\n"))


@contextmanager
def filler(node):
    """Yield a function that takes all but that many MiB of the store. XFS needs a few to do that."""
    directory = node.store / "filler"
    node.run(f"mkdir {directory}")

    def leave(mib):
        node.run(f"sync; fallocate -l {free_mib(node) - mib}M $(mktemp -p {directory})")

    try:
        yield leave
    finally:
        node.run(f"rm -r {directory}")


def vms_are_frozen(node):
    return node.run(f"cat /sys/fs/cgroup/{node.cgroup}/cgroup.freeze").strip() == "1"


def test_a_guest_that_fills_the_store_is_held_and_nobody_loses_a_write(node, tenant, source):
    neighbour = tenant.sandbox("neighbour", source)
    tenant.sandbox("late", source, state="Paused")
    tenant.sandbox("hog", BUSYBOX, resources=SMALL | {"disk": "4Gi"})
    with filler(node) as leave:
        leave(RESERVE_MIB + 16)
        # Its share of the reserve is 256 MiB.
        filling = tenant.sdk("hog").spawn("dd if=/dev/zero of=/big bs=4M count=90 oflag=direct && sync")
        held = tenant.wait("hog", "StoreFull")
        assert condition(held, "Running")["status"] == "False"
        neighbour.sh("echo during > /during; sync")
        tenant.patch("late", state="Running")
        assert "starts when there is room" in condition(tenant.wait("late", "StoreFull"), "Ready")["message"]
        tenant.wait("neighbour", "Running")

        # Another program takes the rest.
        writing = tenant.sdk("neighbour").spawn(KEEP_WRITING)
        leave(RESERVE_MIB // 4)
        tenant.wait("neighbour", "StoreFull")
        leave(8)
        tenant.kubectl("delete", "sandbox", "late")
    for name in ("hog", "neighbour"):
        tenant.wait(name, "Running")
    assert filling.wait().exit_code == 0
    writing.kill()
    assert neighbour.sh(
        "echo 3 > /proc/sys/vm/drop_caches; cat /during; dmesg | grep -c 'error.*vdb' || true"
    ) == ("during\n0")


@pytest.mark.long
def test_the_store_is_guarded_while_no_agent_runs(node, tenant, source):
    guest = tenant.sandbox("dev", source)
    tenant.sdk("dev").spawn(KEEP_WRITING)
    with filler(node) as leave:
        # Stopped, so that only the stand-in can see the store fill.
        node.run(f"kill -STOP {agent_pid(node)}")
        leave(RESERVE_MIB // 4)
        assert not vms_are_frozen(node)
        with agent_away(node):
            eventually(lambda: vms_are_frozen(node))
        tenant.wait("dev", "StoreFull")
        eventually(lambda: not vms_are_frozen(node))
    tenant.wait("dev", "Running")
    assert guest.sh("dmesg | grep -c 'error.*vdb' || true") == "0"


@pytest.mark.long
def test_a_guest_s_disk_errors_show_until_its_next_cold_boot(node, tenant, source):
    tenant.sandbox("dev", source)
    tenant.sdk("dev").spawn(
        "while :; do dd if=/dev/zero of=/file$((n=n+1)) bs=1M count=2 conv=fsync; sleep 1; done"
    )
    (vmm,) = node.vmm_pids()
    # With both guards out of the way.
    node.run(f"kill -STOP {(agent := agent_pid(node))}")
    try:
        with filler(node) as leave:
            leave(8)
            eventually(lambda: node.run(f"grep -a 'block request' /proc/{vmm}/fd/1 || true"), 120)
    finally:
        node.run(f"kill -CONT {agent}")
    assert condition(tenant.wait("dev", "DiskError"), "Running")["status"] == "True"
    tenant.set_state("dev", "Paused")
    tenant.patch("dev", state="Running")
    tenant.wait("dev", "DiskError")
    tenant.set_state("dev", "Stopped")
    tenant.set_state("dev", "Running")


@pytest.mark.long
def test_a_full_capture_of_a_guest_that_has_dirtied_all_its_memory(cluster, node, tenant):
    guest = tenant.sandbox("dev", BUSYBOX, resources={"memory": "384Mi", "disk": "256Mi"})
    # The page cache takes what the first file leaves.
    guest.sh("mount -o remount,size=100% /dev/shm; dd if=/dev/zero of=/dev/shm/most bs=4M count=56")
    guest.sh("dd if=/dev/zero of=/rest bs=4M count=32")
    guest.remember("value", "kept")
    id = tenant.get("dev")["status"]["id"]
    vmm = node.run(f"cat {node.store}/jails/firecracker/{id}-*/root/firecracker.pid").strip()
    cgroup = cgroup_of(node, vmm)
    assert int(node.run(f"sed -n 's/^anon //p' {cgroup}/memory.stat")) > 345 << 20
    if not cluster.config.native:
        # With a slow disk, what the VMM has written piles up in its cgroup.
        node.run(f"""
            echo +io | tee /sys/fs/cgroup/cgroup.subtree_control {cgroup}/../cgroup.subtree_control
            echo "$(cat /sys/block/vda/dev) wbps=8000000" > {cgroup}/io.max""")
    # A capture that fails makes the next one a Full.
    with fault(node, "kill", "answer.to.PUT..snapshot.create"):
        tenant.checkpoint("kept", "dev")
    assert len(node.run(f"grep -l '\"Full\"' {node.store}/checkpoints/*/manifest.json").split()) == 1
    events = dict(line.split() for line in node.run(f"cat {cgroup}/memory.events").splitlines())
    assert (int(events["high"]) > 0, events["oom"]) == (True, "0"), (
        "the limit was met, and nothing was killed"
    )
    assert guest.recall("value") == "kept"
