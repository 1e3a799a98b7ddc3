"""A local cluster with a bucket, on real Firecracker. The first test makes it, as the guide does."""

import json
import math
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from emberbox_local import system
from emberbox_local.cluster import Cluster
from emberbox_local.downloads.cache import location
from emberbox_local.nodes import emulated
from emberbox_node.bucket.client import Bucket, BucketSettings
from tests.doubles.middleboxes import Unsteady, running
from tests.support.buckets import durable, objects_of, parked, values
from tests.support.clusters import boot, drop_lease, running_cluster
from tests.support.faults import fault
from tests.support.moves import drain, set_cordon
from tests.support.nodes import EMULATED_CONTROL, agent_pid
from tests.support.supervised import under_supervisor
from tests.support.tenant import Tenant, condition
from tests.support.undo import HISTORY, mark, marks, point_after_now
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("recovery")

GUIDE = Path(__file__).parents[2] / "docs/guides/recovery.md"


def lines_in(language):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", GUIDE.read_text(), re.MULTILINE | re.DOTALL)
    return "".join(blocks).splitlines()


@pytest.fixture(scope="module")
def local(workspace):
    (home := workspace / "recovery").mkdir()
    location("").mkdir(parents=True, exist_ok=True)
    (home / "downloads").symlink_to(location(""))
    yield (cluster := Cluster(home / "cluster"))
    cluster.down(purge=True)


@pytest.fixture
def owner(local):
    if not local.control_plane.operator.pid:
        local.up(offline=True, bucket=True)
    yield (tenant := Tenant(local.dir, local.control_plane, 300))
    tenant.clear()


@pytest.fixture
def bucket(local, owner):
    return Bucket(BucketSettings(**local.bucket.settings()))


def park(tenant, node):
    try:
        drain(tenant, node)
    finally:
        set_cordon(tenant, node.name, False)
    parked(tenant, "dev")


def test_the_drill_brings_a_process_back(local, tmp_path):
    environment = {
        **{name: value for name, value in os.environ.items() if name.startswith("EMBERBOX_")},
        "HOME": str(tmp_path),
        "EMBERBOX_HOME": str(local.dir.path.parent),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    script = "\n".join(lines_in("sh")).replace("emberbox up", "emberbox up --offline")
    script = script.replace(
        "rm -r", "rm -r" if os.geteuid() == 0 or system.why_not_native() else "sudo rm -r"
    )
    printed = subprocess.check_output(["bash", "-exc", script], env=environment, cwd=tmp_path, text=True)
    assert printed.splitlines() == lines_in("text")


def test_the_bucket_shows_no_marker(owner, bucket):
    marker = secrets.token_hex(16)
    guest = owner.sandbox("dev", env=[{"name": "TOKEN", "value": marker}])
    guest.sh("for place in /dev/shm/value /value; do yes $TOKEN | head -n 9999 > $place; done; sync")
    owner.sdk("dev").pause(durable=True)
    assert marker in owner.kubectl("get", "sandbox", "dev", "-o=json")
    stored = objects_of(bucket, owner)
    assert sum(each.size for each in stored) > 10 << 20
    assert [each.path for each in stored if marker.encode() in bucket.get(each.path)] == []


@pytest.mark.long
def test_down_uploads_what_it_has_paused(local, owner):
    owner.sandbox("dev")
    local.down()
    local.up(offline=True)
    assert "durableAt" in owner.wait("dev", "Running")["status"]


@pytest.mark.long
def test_each_fault_of_the_bucket_is_named_and_damages_nothing(local, owner, bucket, tmp_path):
    plane, guest = local.control_plane, owner.sandbox("dev")
    guest.remember("value", "kept")
    guest.write("value", "kept")
    owner.sdk("dev").pause(durable=True)
    park(owner, local.nodes[0])

    def restart_operator(*flags, **changes):
        plane.operator.stop()
        drop_lease(plane)
        plane.start_operator(f"--bucket={json.dumps(local.bucket.settings() | changes)}", *flags)

    def assert_says(reason, words):
        eventually(lambda: words in condition(owner.wait("dev", reason), "Ready")["message"], 300)

    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "root.key"):
        (tmp_path / name).write_text("wrong" * 10)
    restart_operator(credentials=str(tmp_path))
    owner.patch("dev", state="Running")
    assert_says("BucketUnavailable", "403 Forbidden")
    restart_operator(url="s3://missing")
    assert_says("BucketUnavailable", "does not exist")
    with running(Unsteady(local.dir.ports["bucket"])) as front:
        front.busy = math.inf
        restart_operator(endpoint=front.url, patience=1)
        assert_says("BucketUnavailable", "503")
    restart_operator(f"--root-key={tmp_path / 'root.key'}")
    assert_says("WrongRootKey", "does not open")

    # The last of them is the checkpoint's own, and not a program's.
    path = max(objects_of(bucket, owner, "packs"), key=lambda each: each.written_at).path
    whole = bucket.get(path)
    bucket.put(path, whole[:-100])
    restart_operator()
    assert_says("BucketCorrupt", "is truncated")
    bucket.put(path, whole[:-1] + bytes([whole[-1] ^ 1]))
    assert_says("BucketCorrupt", "does not decrypt")
    bucket.put(path, whole)
    owner.wait("dev", "Running")
    assert values(owner, "dev") == ("kept", "kept")


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_the_agent_is_killed_on_the_way_to_the_bucket_and_back(local):
    local.down()
    with under_supervisor(emulated, EMULATED_CONTROL):
        local.up(offline=True, bucket=True)
    tenant, node = Tenant(local.dir, local.control_plane, 300), local.nodes[0]
    guest = tenant.sandbox("dev")
    steps = (
        "^answer.to.put.*packs",
        "^answer.to.put.*indexes",
        "^shutil.rmtree.*remove",
        "^fsync.*chunked",
        "replace_with_clone",
    )
    for number, step in enumerate(steps):
        guest.remember("value", number)
        guest.write("value", number)
        before = agent_pid(node)
        with fault(node, "kill", step):
            tenant.set_state("dev", "Paused")
            durable(tenant, "dev")
            park(tenant, node)
            tenant.set_state("dev", "Running")
        assert (values(tenant, "dev"), agent_pid(node) != before) == ((str(number),) * 2, True), step
    tenant.clear()


@pytest.mark.long
def test_history_mends_a_power_cut_and_a_lost_disk(workspace):
    with (
        mock.patch.object(system, "why_not_native", return_value="the test cuts the power"),
        running_cluster(workspace / "history", bucket=True) as cluster,
    ):
        tenant, node = Tenant(cluster.dir, cluster.control_plane, 600), cluster.nodes[0]
        guest, moment = tenant.sandbox("dev", history=HISTORY | {"every": "20s"}, onMemoryLoss="Rewind"), None
        for loses_disk in (False, True):
            mark(guest, loses_disk)
            point_after_now(tenant, "dev", durable=True)
            node.daemon.stop(signal.SIGKILL)
            if loses_disk:
                shutil.rmtree(node.directory)
            boot(node)
            eventually(lambda: tenant.get("dev")["status"].get("wentBackTo") != moment, 600)  # noqa: B023
            moment = tenant.wait("dev", "Running")["status"]["wentBackTo"]
            assert marks(guest) == [str(loses_disk)] * 2
