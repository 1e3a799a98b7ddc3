"""A large image that one node has converted, and that real guests on another read before it is whole.

It is one story, told in order."""

import hashlib
import random
import tarfile

import pytest

from emberbox_local.downloads import debian
from tests.support.images import Repository, entry, layer, registry_stopped
from tests.support.moves import node_of, on
from tests.support.nodes import agent_away, flip_byte, reconfigure_emulated
from tests.support.tenant import condition
from tests.support.waiting import eventually
from tests.vm.conftest import TIMEOUT

pytestmark = pytest.mark.timeout(1200)

FILES = [b"file %d begins here" % number + random.Random(number).randbytes(2 << 20) for number in range(18)]
_APPLETS = ("sh", "md5sum", "cat", "sleep", "mv", "dmesg")
READERS = "cat /sys/fs/cgroup/*-readers/cgroup.procs"


def sums(*numbers):
    return [hashlib.md5(FILES[each]).hexdigest() for each in numbers]


def read(guest, *numbers):
    return guest.sh(f"cd /data; md5sum {' '.join(map(str, numbers))}").split()[::2]


def chunks_on(node):
    return int(node.run(f"cat {node.store}/shared/*/present | tr -d '\\0' | wc -c"))


def push(cluster):
    busybox = entry("bin/busybox", (debian.files() / "busybox").read_bytes(), mode=0o755)
    applets = (entry(f"bin/{name}", type=tarfile.SYMTYPE, linkname="busybox") for name in _APPLETS)
    files = (entry(f"data/{number}", content) for number, content in enumerate(FILES))
    pushed = (repository := Repository(cluster.dir, "large")).image(layer(busybox, *applets, *files))
    return {"image": f"{repository.reference}@{pushed['digest']}"}


@pytest.fixture(scope="module")
def story(two_nodes):
    tenant, cluster, (first, second) = two_nodes.tenant, two_nodes.cluster, two_nodes.nodes
    source = push(cluster)
    reconfigure_emulated(second, images={"fillAfter": 3600})
    tenant.sandbox("converter", source, state="Stopped", **on("node-1"))
    with registry_stopped(cluster):
        yield tenant, tenant.sandbox("dev", source, **on("node-2")), first, second


def test_it_starts_with_the_registry_stopped_and_fetches_only_what_it_reads(story):
    _, guest, _, second = story
    assert read(guest, 0) == sums(0)
    assert 32 < chunks_on(second) < 32 * len(FILES) / 4


@pytest.mark.long
def test_a_read_waits_for_a_source_that_is_away_or_wrong(story):
    tenant, guest, first, _ = story

    def begin_reading(number):
        """In a moment, since its VMM answers nothing while it waits."""
        tenant.sdk("dev").spawn(f"sleep 2; md5sum < /data/{number} > /sum{number}")

    with agent_away(first):
        begin_reading(1)
        tenant.wait("dev", "ImageUnavailable")
        rootfs = first.run(f"find {first.store}/blobs -name rootfs -size +30M -size -50M").strip()
        offset = int(first.run(f"grep -abo -m1 'file 1 begins here' {rootfs}").split(":")[0]) + (1 << 20)
        flip_byte(first, rootfs, offset)
    eventually(lambda: "does not match" in condition(tenant.get("dev"), "Ready")["message"], TIMEOUT)
    flip_byte(first, rootfs, offset)
    tenant.wait("dev", "Running")
    assert eventually(lambda: guest.cat("/sum1")).split()[:1] == sums(1)


@pytest.mark.long
def test_a_read_outlasts_the_reader_and_the_agent(story):
    tenant, guest, _, second = story
    tenant.sdk("dev").spawn(
        "cd /data; for each in 2 3 4 5 6; do md5sum $each; sleep 1; done > /part; mv /part /sums"
    )
    second.run(f"kill -STOP $({READERS}); sleep 3; kill -KILL $({READERS})")
    eventually(lambda: second.run(READERS))
    with agent_away(second):
        second.run(f"sleep 3; kill -KILL $({READERS}) || true")
    tenant.wait("dev", "Running")
    assert eventually(lambda: guest.cat("/sums"), TIMEOUT).split()[::2] == sums(2, 3, 4, 5, 6)
    assert "I/O error" not in guest.sh("dmesg")


@pytest.mark.long
def test_it_pauses_forks_and_moves_before_its_image_is_whole(story):
    tenant, guest, _, second = story
    tenant.set_state("dev", "Paused")
    tenant.set_state("dev", "Running")
    assert read(tenant.sandbox("fork", {"sandbox": "dev"}, **on("node-2")), 7) == sums(7)
    traveller = tenant.sandbox("traveller", {"sandbox": "dev"})
    for number in (8, 9):
        before = node_of(tenant, "traveller")
        tenant.sdk("traveller").move()
        assert (read(traveller, number), node_of(tenant, "traveller") != before) == (sums(number), True)
    tenant.sdk("traveller").delete()
    assert (read(guest, 10), chunks_on(second) < 32 * len(FILES)) == (sums(10), True)


@pytest.mark.long
def test_once_it_is_whole_the_reader_leaves_the_path(story):
    tenant, guest, first, second = story
    assert first.run(f"cat {first.store}/shared/*/loan-*") == "node-2"
    reconfigure_emulated(second, images={"fillAfter": 0})
    eventually(lambda: not second.run(f"{READERS}; cat /sys/block/nbd*/backend 2>/dev/null; true"), TIMEOUT)
    eventually(lambda: "loan" not in first.run(f"ls {first.store}/shared/*"))
    guest.sh("echo 3 > /proc/sys/vm/drop_caches")
    assert read(guest, *range(len(FILES))) == sums(*range(len(FILES)))
    tenant.set_state("fork", "Paused")
    tenant.set_state("fork", "Running")
    assert read(tenant.guest("fork"), 11) == sums(11)
