"""What real checkpoints cost a node, and what they and their VMs survive there."""

import shlex
import sys
from pathlib import Path

import pytest

from emberbox_api.sizes import MIB
from emberbox_local.nodes.node import python_path
from tests.support import nodes
from tests.support.tenant import BUSYBOX, SMALL
from tests.support.waiting import eventually


def test_a_pause_stores_what_changed_and_shares_the_rest(node, tenant, source):
    guest = tenant.sandbox("dev", source)
    guest.sh("head -c 4m /dev/urandom > /dev/shm/fresh")
    digest = guest.sh("md5sum /dev/shm/fresh")
    checkpoint = tenant.set_state("dev", "Paused")["status"]["checkpoint"]
    memory = nodes.checkpoint_directory(node, checkpoint["id"]) / "memory"
    extents = [
        line.split(":") for line in node.run(f"filefrag -b1024 -v {memory}").splitlines() if ".." in line
    ]
    own = sum(int(extent[3]) for extent in extents if "shared" not in extent[-1]) * 1024
    assert 4 * MIB < own < 24 * MIB < checkpoint["bytes"] / 2
    tenant.set_state("dev", "Running")
    assert guest.sh("md5sum /dev/shm/fresh") == digest


def test_a_pause_keeps_the_interrupt_that_a_busy_node_has_yet_to_inject(cluster, node, tenant, source):
    if cluster.config.native:
        pytest.skip("it needs a node with one CPU")
    guest, read = tenant.sandbox("dev", source), "dd if=/dev/vdb of=/dev/null bs=4k iflag=direct"
    guest.sh(f"(while :; do {read}; done) </dev/null >/dev/null 2>&1 &")
    (vmm,), agent = node.vmm_pids(), nodes.agent_pid(node)
    # So the agent runs only while the guest waits for its disk, and the kernel's workers only after both.
    node.run(f"chrt --reset-on-fork --fifo -p 1 {agent}; chrt --all-tasks --fifo -p 2 {vmm}")
    try:
        tenant.set_state("dev", "Paused")
    finally:
        node.run(f"chrt --other -p 0 {agent}")
    tenant.set_state("dev", "Running")
    # A read that waits for ever cannot be killed.
    script = f"{read} count=1 && echo done > /dev/shm/read &"
    guest.sh(f"({script}) </dev/null >/dev/null 2>&1")
    assert eventually(lambda: guest.recall("read"), 30) == "done"


def test_the_console_goes_on_after_a_pause_in_the_middle_of_a_write(tenant, source):
    guest = tenant.sandbox("dev", source)
    guest.sh("cat /dev/zero </dev/null >/dev/console 2>&1 & sleep 1")
    # Not every pause falls into a write.
    for _ in range(4):
        tenant.set_state("dev", "Paused")
        tenant.set_state("dev", "Running")
        guest.sh("sleep 1")
    # More than the driver's buffer holds.
    guest.sh("killall cat; timeout 60 head -c 5000 /dev/zero >/dev/console")


@pytest.mark.long
def test_what_a_guest_frees_goes_back_to_the_node_and_is_not_stored(cluster, node, tenant):
    """1.12.1 cannot report free pages. There it shows that the test can tell."""
    guest = tenant.sandbox("dev", BUSYBOX, resources=SMALL | {"memory": "256Mi"})
    can_report = "v1.12" not in cluster.description
    guest.sh("cd /dev/shm; head -c 1m /dev/urandom > kept")
    digest, before = guest.sh("md5sum /dev/shm/kept"), tenant.set_state("dev", "Paused")
    tenant.set_state("dev", "Running")
    guest.sh(f"cd /dev/shm; cat {'kept ' * 40} > freed")

    def resident_mib():
        used = node.run(f"grep -h RssAnon {' '.join(f'/proc/{pid}/status' for pid in node.vmm_pids())}")
        return int(used.split()[1]) / 1024

    full = resident_mib()
    guest.sh("rm /dev/shm/freed; sleep 10")
    assert (full - resident_mib() > 20) == can_report
    sizes = [each["status"]["checkpoint"]["bytes"] for each in (before, tenant.set_state("dev", "Paused"))]
    assert (sizes[1] - sizes[0] < 10 * MIB) == can_report, sizes
    tenant.set_state("dev", "Running")
    assert guest.sh(f"cd /dev/shm; cat {'kept ' * 40} > again; tail -c 1m again | md5sum")[:32] == digest[:32]


def test_a_pause_onto_a_full_volume_leaves_it_running_and_a_later_one_is_right(node, tenant, source):
    guest = tenant.sandbox("dev", source)
    guest.sh("head -c 16m /dev/urandom > /dev/shm/fresh")
    digest, filler = guest.sh("md5sum /dev/shm/fresh"), node.store / "filler"
    node.run(
        f"sync; fallocate -l $(($(df -B1 --output=avail {node.store} | tail -n 1) - (8 << 20))) {filler}"
    )
    try:
        # A node that is going down ignores quotas, so here Firecracker itself runs out of room.
        (failure,) = node.suspend()
        node.unsuspend()
        assert "No space left on device" in failure
        tenant.patch("dev", state="Paused")
        assert tenant.wait("dev", "StoreFull")["status"]["phase"] == "Running"
        node.run(f"truncate -s -3G {filler}")
        assert tenant.wait("dev", "QuotaExceeded")["status"]["phase"] == "Running"
        guest.remember("later", "kept")
    finally:
        node.run(f"rm {filler}")
    tenant.wait("dev", "Paused")
    tenant.set_state("dev", "Running")
    assert (guest.sh("md5sum /dev/shm/fresh"), guest.recall("later")) == (digest, "kept")


@pytest.mark.long
def test_a_paused_sandbox_outlasts_its_template_and_a_collection(node, tenant, source):
    tenant.sandbox("origin", source).remember("value", "kept")
    tenant.checkpoint("own-template", "origin")
    guest = tenant.sandbox("dev", {"checkpoint": "own-template"}, state="Paused")
    tenant.kubectl("delete", "sandbox/origin", "checkpoint/own-template")
    node.run(f"cd {node.store}; touch -d '2 hours ago' checkpoints/* images/* blobs/*")
    assert "Removed" in tenant.kubectl("sandbox", "gc")
    tenant.set_state("dev", "Running")
    assert (
        guest.sh("echo 3 > /proc/sys/vm/drop_caches; md5sum /bin/busybox > /dev/null; cat /dev/shm/value")
        == "kept"
    )


def test_shared_blocks_are_charged_once(node):
    script = f"""
import sys
from pathlib import Path
sys.path[:0] = {[str(path) for path in python_path()]}
from emberbox_agent.store import usage
print(usage.occupied([Path("a")]), usage.occupied([Path("a"), Path("b")]))"""
    answer = node.run(f"""
        mkdir {node.store}/trial; cd {node.store}/trial; mkdir a b
        head -c 8M /dev/urandom > a/file; cp --reflink a/file b/file; cp --reflink a/file b/again
        head -c 1M /dev/urandom | dd of=b/file bs=1M seek=3 conv=notrunc iflag=fullblock 2>/dev/null; sync
        {Path(sys.executable).resolve()} -SB -c {shlex.quote(script)}; rm -r {node.store}/trial""")
    assert list(map(int, answer.split())) == [8 * MIB, 9 * MIB]
