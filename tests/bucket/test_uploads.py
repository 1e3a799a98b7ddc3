"""What goes to the bucket, and what happens while it cannot be used."""

import secrets

import pytest

from emberbox import NotReadyError
from tests.support import plugin
from tests.support.buckets import durable, no_nodes, objects_of, on_first_node, parked, size_of, values
from tests.support.doctor import problems
from tests.support.tenant import BUSYBOX, SMALL, condition, manifest
from tests.support.undo import DATA, volume
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

MIB = 1 << 20


def test_pauses_stops_and_checkpoints_are_uploaded_and_only_what_changed(tenant, bucket):
    guest = on_first_node(tenant, "dev")
    guest.sh("fill 24")
    assert "durableAt" not in durable(tenant, "dev", reason="Changing")
    tenant.sdk("dev").pause(durable=True)
    first, size = tenant.get("dev")["status"]["durableAt"], size_of(bucket, tenant)
    assert size > 10 * MIB

    tenant.set_state("dev", "Running")
    assert durable(tenant, "dev", reason="Changing")["durableAt"] == first
    guest.remember("value", "later")
    plugin.run(tenant, "checkpoint", "dev", "--name=kept", "--durable")
    assert condition(tenant.get("kept", "checkpoint"), "Durable")["status"] == "True"
    tenant.sandbox("child", {"checkpoint": "kept"})
    plugin.run(tenant, "pause", "dev", "child", "--durable")
    second = tenant.get("dev")["status"]["durableAt"]
    plugin.run(tenant, "stop", "dev", "--durable")
    assert first < second < tenant.get("dev")["status"]["durableAt"]
    assert size_of(bucket, tenant) - size < MIB


def test_the_bucket_shows_no_data_and_no_name(tenant, bucket):
    marker = secrets.token_hex(16)
    on_first_node(tenant, f"name-{marker}", marker, env=[{"name": "TOKEN", "value": marker}])
    tenant.sdk(f"name-{marker}").pause(durable=True)
    stored = objects_of(bucket, tenant)
    assert {each.path.split("/")[2] for each in stored} == {"keys", "heads", "indexes", "packs"}
    for each in stored:
        assert marker.encode() not in each.path.encode() + bucket.get(each.path)


def test_what_opts_out_stays_out_and_so_do_its_copies(tenant, bucket):
    on_first_node(tenant, "private", durability="Node")
    tenant.checkpoint("kept", "private")
    tenant.sandbox("child", {"checkpoint": "kept"})
    for name in ("private", "child"):
        with pytest.raises(NotReadyError, match="only on its node"):
            tenant.sdk(name).pause(durable=True)
    assert objects_of(bucket, tenant) == []
    tenant.patch("child", durability="Bucket")
    durable(tenant, "child")
    tenant.patch("child", durability="Node")
    eventually(lambda: "durableAt" not in tenant.get("child")["status"])


def test_a_volume_s_own_durability_decides_whoever_holds_it(tenant, bucket):
    volume(tenant, durability="Node")
    on_first_node(tenant, "dev", volumes=DATA)
    tenant.checkpoint("kept", "dev")
    with pytest.raises(NotReadyError, match="only on its node"):
        tenant.sdk("dev").pause(durable=True)
    tenant.sdk("dev").stop()
    tenant.apply(manifest("SandboxVolume", "clone", size="64Mi", source={"volume": "data"}))
    tenant.wait("clone", "VolumeUnusable", kind="sandboxvolume")
    assert objects_of(bucket, tenant) == []
    volume(tenant, "usual")
    on_first_node(tenant, "private", durability="Node", volumes=[{"name": "usual", "path": "/data"}])
    tenant.sdk("private").stop()
    durable(tenant, "usual", "sandboxvolume")


def test_an_outage_blocks_nothing_that_has_its_data_and_shows(tenant, outage, restart_operator, front):
    on_first_node(tenant, "dev")
    tenant.sdk("dev").pause(durable=True)
    with outage():
        for restarts in (False, True):
            if restarts:
                restart_operator(**front.changes)
            tenant.set_state("dev", "Running")
            assert tenant.sandbox(f"fork-{restarts:d}", {"sandbox": "dev"}).recall("value") == "dev"
            tenant.set_state("dev", "Paused")
            durable(tenant, "dev", reason="BucketUnavailable")
        assert "503 Service Unavailable: SlowDown" in condition(tenant.get("dev"), "Durable")["message"]
        eventually(lambda: len([each for each in problems(tenant) if "503" in each]) == 4)
        tenant.kubectl("delete", "sandbox", "fork-0")
    durable(tenant, "dev")
    eventually(lambda: problems(tenant) == [])


def test_a_few_503s_are_not_noticed(cluster, tenant, front, reconfigure):
    reconfigure(cluster.nodes[0], bucket=cluster.bucket.settings() | {"endpoint": front.url})
    on_first_node(tenant, "dev")
    front.busy = 3
    tenant.sdk("dev").pause(durable=True)
    assert (front.busy, "503" in cluster.nodes[0].daemon.log.read_text()[-500:]) == (0, False)


def test_an_agent_with_wrong_credentials_says_so_and_needs_no_restart(cluster, tenant, reconfigure, tmp_path):
    for each in cluster.bucket.credentials.iterdir():
        (tmp_path / each.name).write_text("wrong")
    reconfigure(cluster.nodes[0], bucket=cluster.bucket.settings() | {"credentials": str(tmp_path)})
    on_first_node(tenant, "dev")
    tenant.set_state("dev", "Paused")
    durable(tenant, "dev", reason="BucketUnavailable")
    assert "403 Forbidden: InvalidAccessKeyId" in condition(tenant.get("dev"), "Durable")["message"]
    assert any(each.startswith("FAIL node node-1: The bucket") for each in problems(tenant))
    for each in cluster.bucket.credentials.iterdir():
        (tmp_path / each.name).write_text(each.read_text())
    durable(tenant, "dev")


def test_a_missing_bucket_is_named_and_no_blank_sandbox_starts(tenant, restart_operator):
    restart_operator(url="s3://missing")
    tenant.apply(manifest("Sandbox", "dev", source=BUSYBOX, resources=SMALL))
    ready = condition(tenant.wait("dev", "BucketUnavailable"), "Ready")
    assert "The bucket s3://missing does not exist" in ready["message"]
    tenant.sandbox("local", durability="Node")
    restart_operator()
    tenant.wait("dev", "Running")


def test_a_wrong_root_key_changes_nothing_and_the_right_one_can_be_rotated(
    cluster, tenant, bucket, restart_operator, tmp_path
):
    on_first_node(tenant, "dev")
    with no_nodes(cluster, tenant):
        tenant.set_state("dev", "Paused")
    old, new, file = cluster.bucket.root_key.read_text(), f"{secrets.token_hex(32)}\n", tmp_path / "keys"

    def give(keys):
        file.write_text(keys)
        restart_operator(f"--root-key={file}", "--bucket-grace=24h")

    def wraps():
        return len(objects_of(bucket, tenant, "keys"))

    parked(tenant, "dev")
    before = objects_of(bucket, tenant)
    give(new)
    tenant.patch("dev", state="Running")
    assert "does not open the bucket" in condition(tenant.wait("dev", "WrongRootKey"), "Ready")["message"]
    assert objects_of(bucket, tenant) == before
    try:
        file.write_text(old + new)
        tenant.wait("dev", "Running")
        assert wraps() == 2
        with no_nodes(cluster, tenant):
            give(new)
            eventually(lambda: wraps() == 1)
        tenant.wait("dev", "Running")
        assert values(tenant, "dev") == ("dev", "dev")
    finally:
        cluster.bucket.root_key.write_text(old + new)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda content: content[: len(content) // 2], "is truncated"),
        (lambda content: content[:-20] + bytes([content[-20] ^ 1]) + content[-19:], "does not decrypt"),
    ],
    ids=["truncated", "flipped"],
)
@pytest.mark.parametrize("kind", ["packs", "indexes"])
def test_damage_in_the_bucket_is_named_and_never_runs(cluster, tenant, bucket, kind, damage, words):
    on_first_node(tenant, "dev").sh("fill 8")
    with no_nodes(cluster, tenant):
        tenant.set_state("dev", "Paused")
    path = max(objects_of(bucket, tenant, kind), key=lambda each: each.size).path
    bucket.put(path, damage(whole := bucket.get(path)))
    tenant.patch("dev", state="Running")
    message = condition(tenant.wait("dev", "BucketCorrupt"), "Stalled")["message"]
    assert (path in message, words in message) == (True, True), message
    assert [node.vmm_pids() for node in cluster.nodes] == [[], []]
    bucket.put(path, whole)
    tenant.wait("dev", "Running")
    assert values(tenant, "dev") == ("dev", "dev")


def test_what_the_bucket_has_lost_is_uploaded_again_before_a_node_drops_it(cluster, tenant, bucket):
    on_first_node(tenant, "dev").sh("fill 8")
    tenant.sdk("dev").pause(durable=True)
    bucket.delete([each.path for each in objects_of(bucket, tenant, "packs")])
    with no_nodes(cluster, tenant):
        parked(tenant, "dev")
    tenant.set_state("dev", "Running")
    assert values(tenant, "dev") == ("dev", "dev")


@pytest.mark.long
def test_deleting_frees_its_bytes_after_the_grace_and_shared_data_stays(
    cluster, tenant, bucket, restart_operator
):
    guest = on_first_node(tenant, "dev")
    guest.sh("fill 8")
    plugin.run(tenant, "checkpoint", "dev", "--name=kept", "--durable")
    shared = size_of(bucket, tenant)
    guest.sh("fill 16")
    tenant.sdk("dev").pause(durable=True)
    tenant.sdk("dev").delete()
    assert size_of(bucket, tenant) > 2 * shared
    restart_operator("--bucket-grace=6s")
    eventually(lambda: size_of(bucket, tenant) < shared + 10_000)
    with no_nodes(cluster, tenant):
        parked(tenant, "kept", "checkpoint")
    assert tenant.sandbox("child", {"checkpoint": "kept"}).recall("value") == "dev"
    tenant.clear()
    eventually(lambda: objects_of(bucket, tenant) == objects_of(bucket, tenant, "keys"))
