"""What real VMs look like from the node: their jails, and what their checkpoints cost."""

import shlex
import sys
from pathlib import Path

from emberbox_api.sizes import MIB
from emberbox_local.downloads import firecracker
from emberbox_local.nodes.node import python_path
from tests.support import nodes
from tests.support.nodes import restart_agent
from tests.support.tenant import manifest
from tests.support.waiting import eventually


def test_each_vmm_has_its_own_user_namespaces_and_limits(node, tenant, source):
    spares = eventually(lambda: len(found := nodes.spares(node)) == 2 and found)
    for name in ("one", "two"):
        tenant.sandbox(name, source)
    assert any(
        name in node.run(f"ls {node.store}/jails/firecracker")
        for name in set(spares) - set(nodes.spares(node))
    )
    pids = node.vmm_pids()
    statuses = [
        dict(line.split(":\t", 1) for line in node.run(f"cat /proc/{pid}/status").splitlines())
        for pid in pids
    ]
    uids = {int(status["Uid"].split()[1]) for status in statuses}
    assert len(uids) == 2
    assert 0 not in uids
    assert {int(status["CapEff"], 16) for status in statuses} == {0}
    for kind in ("net", "pid", "mnt"):
        assert (
            len(
                set(
                    node.run(
                        f"readlink /proc/self/ns/{kind} /proc/{pids[0]}/ns/{kind} /proc/{pids[1]}/ns/{kind}"
                    ).split()
                )
            )
            == 3
        )
    for pid in pids:
        interfaces = [
            line.split(":")[0].strip() for line in node.run(f"cat /proc/{pid}/net/dev").splitlines()[2:]
        ]
        assert sorted(interfaces) == ["eth0", "lo", "tap0"]
        limits = node.run(
            f"cd /sys/fs/cgroup$(cut -d: -f3 /proc/{pid}/cgroup); cat cpu.max memory.max pids.max"
        )
        assert limits.splitlines() == ["150000 100000", str(258 * MIB), "33"]
        visible = set(node.run(f"ls /proc/{pid}/root/").split())
        assert visible == {
            "api.sock",
            "dev",
            "disk.ext4",
            "firecracker",
            "firecracker.pid",
            "run",
            "vsock.sock",
        }
    # A build against glibc has no filter to install.
    if firecracker.find().origin != "from EMBERBOX_FIRECRACKER_DIR":
        assert {status["Seccomp"] for status in statuses} == {"2"}


def test_a_guest_reaches_its_own_tap(tenant, source):
    assert tenant.sandbox("dev", source).run("ping", "-c", "1", "-W", "20", "169.254.0.1").exit_code == 0


def test_forks_map_one_memory_file_lazily_and_cannot_change_it(node, tenant, source):
    stored = tenant.get("template", "checkpoint")["status"]
    (directory,) = node.run(f"ls -d {node.store}/checkpoints/*").split()
    digests = node.run(f"cd {directory}; md5sum state disk.sums memory.sums; stat -c '%y %U %a' memory disk")
    tenant.apply(*(manifest("Sandbox", name, source=source) for name in ("left", "right")))
    for name in ("left", "right"):
        tenant.wait(name, "Running")
    inode = node.run(f"stat -c %i {directory}/memory").strip()
    for pid in node.vmm_pids():
        mapping = node.run(f"grep -A 4 ' {inode} .*memory' /proc/{pid}/smaps").splitlines()
        sizes = {line.split(":")[0]: int(line.split()[1]) for line in mapping[1:5]}
        assert mapping[0].split()[1] == "rw-p"
        assert sizes["Rss"] < sizes["Size"] / 2

    for name in ("left", "right"):
        tenant.guest(name).sh(f"echo {name} > /same; sync")
    for name in ("left", "right"):
        assert tenant.guest(name).sh("echo 3 > /proc/sys/vm/drop_caches; cat /same") == name
    assert (
        node.run(f"cd {directory}; md5sum state disk.sums memory.sums; stat -c '%y %U %a' memory disk")
        == digests
    )
    assert digests.count(" root 444\n") == 2
    assert tenant.get("template", "checkpoint")["status"] == stored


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


def test_a_flood_on_the_console_is_bounded_and_harmless(node, tenant, source):
    guest = tenant.sandbox("dev", source)
    (pid,) = node.vmm_pids()
    # Skip the first 255 KiB, which an emulated serial port would take minutes to carry. 438 is pidfd_getfd.
    node.run(f"""{Path(sys.executable).resolve()} -S -c '
import ctypes, os
fd = ctypes.CDLL(None).syscall(438, os.pidfd_open({pid}), 1, 0)
os.lseek(fd, 255 << 10, os.SEEK_SET)'""")
    guest.sh("head -c 3000 /dev/zero | tr '\\0' x > /dev/ttyS0")
    assert node.run(f"stat -L -c %s /proc/{pid}/fd/1").strip() == str(256 << 10)
    assert node.run(f"tail -c 900 /proc/{pid}/fd/1") == "x" * 900
    assert guest.sh("echo alive") == "alive"


def test_vms_outlive_a_killed_agent_with_their_network(node, tenant, source):
    guests = [tenant.sandbox(name, source) for name in ("one", "two", "three")]
    for guest in guests:
        guest.remember("value", "kept")
    pids = node.vmm_pids()
    restart_agent(node)
    assert node.vmm_pids() == pids
    for guest in guests:
        assert guest.recall("value") == "kept"
        assert guest.run("ping", "-c", "1", "-W", "20", "169.254.0.1").exit_code == 0
    # A new agent trusts nothing, so this also checks every digest that was inherited and not computed.
    guests[0].sh("head -c 1m /dev/urandom > /file; sync")
    tenant.set_state("one", "Paused")
    restart_agent(node)
    tenant.set_state("one", "Running")
    assert guests[0].recall("value") == "kept"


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
