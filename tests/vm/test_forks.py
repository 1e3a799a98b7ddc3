"""Three forks of one checkpoint, which these tests share: what is their own, and what they cannot change."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from emberbox_api.sizes import MIB
from emberbox_local.downloads import firecracker
from tests.support import nodes
from tests.support.tenant import manifest
from tests.support.waiting import eventually

NAMES = ["one", "two", "three"]


@pytest.fixture(scope="module")
def tenant(module_tenant):
    return module_tenant


def describe_checkpoint(node):
    return node.run(
        f"cd {node.store}/checkpoints/*; md5sum state disk.sums memory.sums; stat -c '%y %U %a' memory disk"
    )


@pytest.fixture(scope="module", autouse=True)
def before(cluster, tenant, source):
    """Start the forks, and return how things were until then."""
    (node,) = cluster.nodes
    found = SimpleNamespace(
        spares=eventually(lambda: len(spares := nodes.spares(node)) == 2 and spares),
        files=describe_checkpoint(node),
        status=tenant.get("template", "checkpoint")["status"],
    )
    tenant.apply(*(manifest("Sandbox", name, source=source) for name in NAMES))
    for name in NAMES:
        tenant.wait(name, "Running")
    return found


def test_forks_differ_in_randomness_name_and_identity(tenant):
    guests = [tenant.guest(name) for name in NAMES]
    ids = [tenant.get(name)["status"]["id"] for name in NAMES]
    randoms = [guest.run("head", "-c", "16", "/dev/urandom").stdout_bytes for guest in guests]
    assert len(set(randoms)) == len(set(ids)) == len(NAMES)
    for name, id, guest in zip(NAMES, ids, guests, strict=True):
        told = guest.sh("hostname; cat /etc/hostname; hostname -i; cat /run/emberbox/identity")
        assert told.split() == [name, name, "127.0.1.1", f"name={name}", f"id={id}", "index=0"]


def test_forks_map_one_memory_file_lazily_and_cannot_change_it(node, tenant, before):
    inode = node.run(f"stat -c %i {node.store}/checkpoints/*/memory").strip()
    for pid in node.vmm_pids():
        # Each block that the guest reports as free splits the mapping.
        found = node.run(f"grep -A 4 ' {inode} .*memory' /proc/{pid}/smaps")
        size, resident = (
            sum(map(int, re.findall(rf"^{field}: +(\d+)", found, re.MULTILINE))) for field in ("Size", "Rss")
        )
        assert set(re.findall(r"^\w+-\w+ (\S+)", found, re.MULTILINE)) == {"rw-p"}
        assert resident < size / 2

    for name in NAMES[:2]:
        tenant.guest(name).sh(f"echo {name} > /same; sync")
    for name in NAMES[:2]:
        assert tenant.guest(name).sh("echo 3 > /proc/sys/vm/drop_caches; cat /same") == name
    assert describe_checkpoint(node) == before.files
    assert before.files.count(" root 444\n") == 2
    assert tenant.get("template", "checkpoint")["status"] == before.status


def test_a_start_takes_a_spare_vmm(node, before):
    jails = node.run(f"ls {node.store}/jails/firecracker")
    assert any(name in jails for name in set(before.spares) - set(nodes.spares(node)))


def test_each_vmm_has_its_own_user_namespaces_and_limits(node):
    pids = node.vmm_pids()
    statuses = [
        dict(line.split(":\t", 1) for line in node.run(f"cat /proc/{pid}/status").splitlines())
        for pid in pids
    ]
    uids = {int(status["Uid"].split()[1]) for status in statuses}
    assert len(uids) == len(NAMES)
    assert 0 not in uids
    assert {int(status["CapEff"], 16) for status in statuses} == {0}
    for kind in ("net", "pid", "mnt"):
        links = " ".join(f"/proc/{pid}/ns/{kind}" for pid in ("self", *pids))
        assert len(set(node.run(f"readlink {links}").split())) == len(NAMES) + 1
    for pid in pids:
        interfaces = [
            line.split(":")[0].strip() for line in node.run(f"cat /proc/{pid}/net/dev").splitlines()[2:]
        ]
        assert sorted(interfaces) == ["eth0", "lo", "tap0"]
        limits = node.run(f"cd {nodes.cgroup_of(node, pid)}; cat cpu.max memory.high memory.max pids.max")
        assert limits.splitlines() == ["150000 100000", str(258 * MIB), str(258 * MIB * 5 // 4), "33"]
        assert node.run(f"grep ^AnonHugePages: /proc/{pid}/smaps_rollup").split()[1] == "0"
        visible = set(node.run(f"ls /proc/{pid}/root/").split())
        assert visible == {
            "api.sock",
            "dev",
            "disk.ext4",
            "firecracker",
            "firecracker.pid",
            "no-volume",
            "run",
            "vsock.sock",
        }
    # A build against glibc has no filter to install.
    if firecracker.find().origin != "from EMBERBOX_FIRECRACKER_DIR":
        assert {status["Seccomp"] for status in statuses} == {"2"}


def test_a_flood_on_the_console_is_bounded_and_harmless(node, tenant):
    guest, id = tenant.guest("one"), tenant.get("one")["status"]["id"]
    pid = node.run(f"cat {node.store}/jails/firecracker/{id}-*/root/firecracker.pid").strip()
    # Skip the first 255 KiB, which an emulated serial port would take minutes to carry. 438 is pidfd_getfd.
    node.run(f"""{Path(sys.executable).resolve()} -S -c '
import ctypes, os
fd = ctypes.CDLL(None).syscall(438, os.pidfd_open({pid}), 1, 0)
os.lseek(fd, 255 << 10, os.SEEK_SET)'""")
    guest.sh("head -c 3000 /dev/zero | tr '\\0' x > /dev/ttyS0")
    assert node.run(f"stat -L -c %s /proc/{pid}/fd/1").strip() == str(256 << 10)
    assert node.run(f"tail -c 900 /proc/{pid}/fd/1") == "x" * 900
    assert guest.sh("echo alive") == "alive"
