"""Who holds a volume, and where its content is. `vm/test_undo.py` has the guest's side."""

import itertools
import json

import pytest

from emberbox import ApiError, EmberboxError, NotReadyError, Sandbox, Volume
from tests.cluster.test_recovery import lose_object, orphans
from tests.support import plugin
from tests.support.faults import fault
from tests.support.moves import cordoned, on
from tests.support.tenant import BUSYBOX, SMALL, condition, manifest
from tests.support.undo import DATA, READ_ONLY, volume
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::emberbox.CopiedCredentialsWarning")]


def apply(tenant, name, volumes=DATA, **spec):
    tenant.apply(manifest("Sandbox", name, source=BUSYBOX, resources=SMALL, volumes=volumes, **spec))


def status_of(tenant, name="data"):
    return tenant.get(name, "sandboxvolume")["status"]


def test_a_second_writer_waits_and_gets_what_the_first_has_written(tenant):
    apply(tenant, "first", **on("node-1"))
    tenant.wait("first", "SourceNotFound")
    tenant.apply(manifest("SandboxVolume", "data", size="64Mi"))
    tenant.wait("first", "Running")
    tenant.guest("first").write("data/value", "one")
    tenant.set_state("first", "Paused")
    apply(tenant, "second", **on("node-2"))
    assert "held by Sandbox first" in condition(tenant.wait("second", "VolumeInUse"), "Ready")["message"]
    with pytest.raises(ApiError, match="held by Sandbox first"):
        Volume("data", tenant.config).delete()
    tenant.sdk("first").delete()
    tenant.wait("second", "Running")
    assert tenant.guest("second").read("data/value") == "one"

    tenant.guest("second").write("data/value", "two")
    tenant.patch("second", nodeSelector=None)
    tenant.sdk("second").move()
    tenant.sdk("second").stop()
    assert (status_of(tenant)["version"], "writer" in status_of(tenant)) == (2, False)
    eventually(lambda: len(tenant.list("checkpoint")) == 1)
    # The volume's content stays although someone deletes its Checkpoint.
    tenant.kubectl("delete", "checkpoints", "--all", "--wait=false")
    readers = [tenant.sandbox(f"reader-{n}", volumes=READ_ONLY, **on(f"node-{n}")) for n in (1, 2)]
    assert [each.read("data/value") for each in readers] == ["two", "two"]
    tenant.patch("second", state="Running")
    assert "and 1 more" in condition(tenant.wait("second", "VolumeInUse"), "Ready")["message"]
    tenant.kubectl("delete", "sandboxvolume", "data", "--wait=false")
    tenant.wait("data", "VolumeInUse", kind="sandboxvolume")
    tenant.sdk("reader-1").delete()
    tenant.sdk("reader-2").stop()
    eventually(lambda: tenant.list("sandboxvolume") + tenant.list("checkpoint") == [])


def test_a_writer_that_stops_shows_no_warning(tenant):
    volume(tenant)
    tenant.sandbox("dev", volumes=DATA).write("data/value", "kept")
    since = tenant.get("dev")["metadata"]["resourceVersion"]
    tenant.set_state("dev", "Stopped")
    watch = f"{tenant.path(None)}?watch=1&timeoutSeconds=1&resourceVersion={since}"
    changes = map(json.loads, tenant.kubectl("get", "--raw", watch).splitlines())
    shown = [condition(each["object"], "Ready") for each in changes]
    assert {each["reason"] for each in shown} <= {"Running", "Updating", "Stopping", "Stopped"}
    assert "It is saving the volume data." in {each["message"] for each in shown}
    assert tenant.kubectl("get", "events", "--field-selector=type=Warning") == ""


def test_forks_and_clones_go_their_own_ways_and_count_against_the_cap(tenant):
    def start(volume):
        sandbox = Sandbox.create(volumes={"/data": volume}, config=tenant.config, **BUSYBOX, **SMALL)
        return sandbox, tenant.guest(sandbox.name)

    data = Volume.create("data", size="64Mi", config=tenant.config)
    dev, guest = start("data")
    guest.write("data/value", "shared")
    (fork,) = dev.fork()
    assert tenant.guest(fork.name).read("data/value") == "shared"
    tenant.guest(fork.name).write("data/value", "private")
    fork.stop()
    fork.move()
    fork.resume()
    assert (tenant.guest(fork.name).read("data/value"), data.status().writer.name) == ("private", dev.name)
    fork.delete()
    dev.delete()

    clone = Volume.create("clone", size="96Mi", source="data", config=tenant.config)
    data.delete()
    assert start("clone:ro")[1].read("data/value") == "shared"
    tenant.kubectl("annotate", "namespace", tenant.namespace, "emberbox.dev/max-disk=200Mi")
    tenant.patch("clone", "sandboxvolume", size="256Mi")
    assert tenant.wait("clone", "QuotaExceeded", kind="sandboxvolume")["status"]["size"] == "96Mi"
    tenant.kubectl("annotate", "namespace", tenant.namespace, "emberbox.dev/max-disk-")
    clone.grow("300Mi")
    with pytest.raises(ApiError, match="can only grow"):
        clone.grow("64Mi")


def test_a_clone_that_waits_keeps_its_source_from_going(tenant):
    volume(tenant)
    tenant.sandbox("dev", volumes=DATA).write("data/value", "kept")
    tenant.apply(manifest("SandboxVolume", "clone", size="64Mi", source={"volume": "data"}))
    tenant.wait("clone", "VolumeInUse", kind="sandboxvolume")
    tenant.kubectl("delete", "sandboxvolume", "data", "--wait=false")
    tenant.sdk("dev").delete()
    assert tenant.sandbox("heir", volumes=[{"name": "clone", "path": "/data"}]).read("data/value") == "kept"
    eventually(lambda: len(tenant.list("sandboxvolume")) == 1)


def test_a_volume_that_is_attached_anew_has_its_content(cluster, tenant):
    volume(tenant)
    tenant.sandbox("plain")
    tenant.checkpoint("plain", "plain")
    with cordoned(tenant, "node-2"):
        (guest := tenant.sandbox("dev", volumes=DATA)).write("data/value", "kept")
    tenant.patch("dev", state="Stopped")
    eventually(lambda: status_of(tenant)["version"] or "savingTo" in status_of(tenant)["writer"])
    tenant.set_state("dev", "Running")
    assert guest.read("data/value") == "kept"
    tenant.sdk("dev").delete()
    reader = tenant.sandbox("reader", volumes=READ_ONLY)
    tenant.sdk("reader").rewind("plain")
    assert reader.read("data/value") == "kept"


def test_a_deleted_volume_s_content_does_not_come_back_under_its_name(tenant):
    volume(tenant)
    (guest := tenant.sandbox("dev", volumes=DATA)).write("data/value", "deleted")
    tenant.kubectl("delete", "sandboxvolume", "data", "--wait=false")
    tenant.set_state("dev", "Stopped")
    eventually(lambda: tenant.list("sandboxvolume") == [])
    volume(tenant)
    tenant.set_state("dev", "Running")
    assert guest.read("data/value") is None


def test_a_rewind_never_undoes_what_was_given_back(tenant, tmp_path):
    volume(tenant)
    guest, dev = tenant.sandbox("dev", volumes=DATA), tenant.sdk("dev")
    guest.write("data/value", "old")
    guest.write("value", "old")
    dev.checkpoint("full")
    dev.checkpoint("disk", disk_only=True)
    guest.write("data/value", "saved")
    guest.write("value", "new")
    dev.stop()
    dev.resume()
    with pytest.raises(NotReadyError, match="has been given back since"):
        dev.rewind("full")
    with pytest.raises(NotReadyError, match="Stop the sandbox first"):
        dev.rewind("disk")
    dev.stop()
    with pytest.raises(EmberboxError, match="/data is the volume data, which the sandbox has given back"):
        dev.read_file("/data/value")
    with pytest.raises(EmberboxError, match="/data is the volume data"):
        dev.download("/", tmp_path / "all")
    with pytest.raises(NotReadyError, match="has been given back since"):
        dev.rewind("full")
    dev.rewind("disk")
    dev.resume()
    assert (guest.read("value"), guest.read("data/value")) == ("old", "saved")


def test_a_volume_whose_objects_are_lost_does_not_come_up_empty(cluster, tenant):
    volume(tenant)
    tenant.sandbox("dev", volumes=DATA).write("data/value", "kept")
    tenant.sdk("dev").delete()
    content = status_of(tenant)["checkpoint"]
    cluster.control_plane.operator.stop()
    lose_object(tenant, content, "checkpoint")
    lose_object(tenant, "data", "sandboxvolume")
    cluster.control_plane.start_operator()
    tenant.apply(manifest("SandboxVolume", "data", size="64Mi"))
    tenant.wait("data", "PredecessorFound", kind="sandboxvolume")
    eventually(lambda: orphans(tenant))
    plugin.run(tenant, "recover", "--all")
    assert tenant.sandbox("dev", volumes=DATA).read("data/value") == "kept"


@pytest.mark.parametrize(
    ("spec", "advice"),
    [
        ({"volumes": [{"name": "a", "path": "/proc/a"}]}, "plain absolute path"),
        ({"volumes": [{"name": "a", "path": "/a"}, {"name": "b", "path": "/a"}]}, "its own path"),
        ({"onMemoryLoss": "Rewind"}, "needs spec.history"),
        ({"history": {"every": "1s"}}, "5s or more"),
    ],
)
def test_mistakes_are_refused(tenant, spec, advice):
    body = manifest("Sandbox", "dev", source=BUSYBOX, **spec)
    assert advice in tenant.attempt("apply", "-f-", input=json.dumps(body)).stderr


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("mode", "stride"),
    [("kill", 23), *(pytest.param(each, 1, marks=pytest.mark.long) for each in ("kill", "EIO"))],
)
def test_the_agent_is_broken_at_each_step_of_a_handover(cluster, tenant, mode, stride, record_property):
    volume(tenant)
    with cordoned(tenant, "node-2"):
        tenant.sandbox("one", volumes=DATA, state="Stopped")
        tenant.sandbox("other", volumes=DATA)
    for number, (holder, heir) in zip(
        itertools.count(1, stride), itertools.cycle([("other", "one"), ("one", "other")])
    ):
        tenant.guest(holder).write("data/value", number)
        tenant.patch(heir, state="Running")
        tenant.wait(heir, "VolumeInUse")
        with fault(cluster.nodes[0], mode, number) as steps:
            tenant.set_state(holder, "Stopped")
            tenant.wait(heir, "Running")
        # A kill can come after the sandbox is Ready, as the node tidies up.
        cluster.nodes[0].wait_for_agent()
        assert (tenant.guest(heir).read("data/value"), len(cluster.nodes[0].vmm_pids())) == (str(number), 1)
        if len(steps) < number:
            break
    assert number > 40
    record_property(f"Steps of a volume's handover broken ({mode}):", number // stride)
