"""The pure parts of rewinds and volumes, in the node agent."""

import pytest

from emberbox_agent.errors import StalledError
from emberbox_agent.lifecycle.sandbox import plan, volume_plan
from emberbox_agent.lifecycle.sandbox.plan import Step
from emberbox_agent.lifecycle.sandbox.record import SandboxRecord, Stage
from emberbox_agent.store.blobs import Blob
from emberbox_agent.store.manifest import Image, Machine, Mount, Workload
from emberbox_node.wire import DesiredRewind, DesiredSandbox, DesiredVolume, Size, Source

UID = "00000000-0000-0000-0000-000000000000"
IMAGE = Image(digest="", rootfs=Blob(name="rootfs", length=1, sha256="0" * 64))
MACHINE = Machine(image=IMAGE, size=Size(cpu=1, memory_mib=128, disk_mib=64), workload=Workload())


def desired(state="Running", **fields):
    source = Source(image="busybox")
    return DesiredSandbox(
        uid=UID, namespace="a", name="dev", revision=1, source=source, state=state, **fields
    )


def wanted(lease, **fields):
    return [DesiredVolume(name="data", path="/data", lease=lease, **fields)]


def mount(lease, **fields):
    return Mount(name="data", path="/data", slot=0, size_mib=64, lease=lease, **fields)


def stopped(*mounts):
    return SandboxRecord(stage=Stage.STOPPED, machine=MACHINE.with_volumes(mounts))


@pytest.mark.parametrize(
    ("volumes", "record", "step"),
    [
        (wanted(None), stopped(), None),
        (wanted("1-a"), stopped(), Step.ATTACH),
        (wanted("1-a"), stopped(mount("1-a")), Step.BOOT),
        (wanted("1-a", is_releasing=True), stopped(mount("1-a", is_saved=True)), None),
        (wanted("2-b"), stopped(mount("1-a", is_saved=True)), Step.DETACH),
        (wanted(None), stopped(mount("1-a")), None),
        (None, stopped(mount(None)), Step.BOOT),
    ],
)
def test_a_guest_starts_only_with_its_volumes_and_unsaved_writes_are_never_dropped(volumes, record, step):
    assert plan.next_step(desired(volumes=volumes), record, node_suspended=False) is step


@pytest.mark.parametrize(("is_fenced", "step"), [(False, Step.REWIND), (True, None)])
def test_one_that_starts_from_a_point_never_pulls_its_image(is_fenced, step):
    asked = desired(rewind=DesiredRewind(request="1", target=UID))
    assert plan.next_step(asked, SandboxRecord(), False, is_fenced) is step


def test_a_target_s_other_volumes_become_private_clones():
    assert volume_plan.after_rewind(desired(), stopped(), [mount("1-a")], True) == [mount(None)]


def test_a_target_s_private_clone_cannot_take_the_place_of_a_volume():
    with pytest.raises(StalledError, match="a private clone at /data"):
        volume_plan.after_rewind(desired(volumes=wanted(None)), stopped(), [mount(None)], False)
