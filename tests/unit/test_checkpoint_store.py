"""The store's checkpoints, with no sandbox, no worker and no VM."""

import asyncio
import errno
import hashlib
import secrets
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from emberbox_agent.errors import CorruptError
from emberbox_agent.store import assembly, chunks, records
from emberbox_agent.store.gc import GcPlan, Roots
from emberbox_agent.store.manifest import Manifest, Provenance
from emberbox_agent.store.store import Store
from emberbox_node.wire import Size

SAMPLE = records.load(Manifest, Path(__file__).parents[1] / "formats/1/manifest.json")
MIB = 1 << 20


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


def publish(store, holder):
    """A checkpoint with a MiB of memory, whose image and programs are one blob."""
    scratch = store.layout.scratch
    (scratch / "file").write_bytes(b"a disk, and a blob")
    staged = scratch / secrets.token_hex(4)
    assembly.stage_drives(staged, {"disk": scratch / "file"})
    blob = store.blobs.add(scratch / "file", "rootfs")
    image = SAMPLE.machine.image.model_copy(update={"rootfs": blob})
    changes = {
        "machine": SAMPLE.machine.model_copy(
            update={"image": image, "size": Size(cpu=1, memory_mib=1, disk_mib=1)}
        ),
        "runtime": SAMPLE.runtime.model_copy(update=dict.fromkeys(("firecracker", "jailer", "kernel"), blob)),
    }
    provenance = Provenance(**{name: getattr(SAMPLE, name) for name in Provenance.model_fields} | changes)
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(secrets.token_bytes(MIB))
        snapshot = assembly.Snapshot(file.fileno(), file.fileno(), is_diff=False)
        ref = assembly.assemble(staged, snapshot, {}, provenance)
    asyncio.run(store.checkpoints.publish(staged, ref, holder))
    return ref


def release(store, holder, keep=None):
    return asyncio.run(store.checkpoints.release(holder, keep))


def test_the_id_is_the_digest_of_the_manifest_and_is_enough_to_verify_all(store):
    ref = publish(store, "maker")
    directory = store.checkpoints.directory(ref.id)
    assert ref.id == ref.summary.id == hashlib.sha256((directory / "manifest.json").read_bytes()).hexdigest()
    Store(store.layout.root).checkpoints.open(ref.id).verify()

    directory.rename(directory.with_name("0" * 64))
    with pytest.raises(CorruptError, match=r"manifest\.json does not match its digest"):
        store.checkpoints.open("0" * 64)


def test_it_goes_with_its_last_holder(store):
    first = publish(store, "maker")
    store.checkpoints.hold(first, "fork")
    second = publish(store, "maker")
    assert store.checkpoints.held_bytes() == first.summary.bytes + second.summary.bytes
    assert (release(store, "maker", keep=second), store.checkpoints.ids()) == (False, {first.id, second.id})
    assert (release(store, "fork"), store.checkpoints.ids()) == (True, {second.id})
    assert (release(store, "fork"), store.checkpoints.held()) == (False, {second.id: second})


def test_a_record_that_cannot_be_read_protects_what_was_there_and_no_more(store):
    earlier = publish(store, "maker")
    store.checkpoints.protect_all()
    publish(store, "maker")
    release(store, "maker")
    assert (store.checkpoints.ids(), store.checkpoints.unheld()) == ({earlier.id}, set())


@pytest.mark.parametrize(
    ("removed", "known", "is_garbage"),
    [
        ("nothing", [SAMPLE.sandbox_uid], True),
        ("nothing", ["another"], False),
        ("[sd]*", [SAMPLE.sandbox_uid], True),
        ("manifest.json", [SAMPLE.sandbox_uid], False),
        ("*", [], True),
    ],
)
def test_an_unheld_one_is_garbage_only_if_that_is_certain(store, removed, known, is_garbage):
    ref = publish(store, "maker")
    for path in store.checkpoints.directory(ref.id).glob(removed):
        path.unlink()
    assert store.checkpoints.is_garbage(ref.id, known) is is_garbage


def test_the_collector_takes_an_unheld_one_and_keeps_the_blobs_of_a_held_one(store):
    unheld, held = publish(store, "gone"), publish(store, "here")
    plan = GcPlan(
        store, Roots(held={held.id}, blobs=set(), removable={unheld.id}), grace_seconds=0, cache_bytes=0
    )
    assert [each.name for each in plan.garbage] == [unheld.id]
    plan.apply()
    assert store.checkpoints.ids() == {held.id}
    store.checkpoints.open(held.id).verify()


def test_removal_follows_no_symlink_and_copes_with_any_file(store, tmp_path):
    linked, odd = (store.checkpoints.directory(publish(store, holder).id) for holder in ("linked", "odd"))
    linked.symlink_to(elsewhere := linked.rename(tmp_path / "elsewhere"))
    with pytest.raises(OSError, match="symbolic link"):
        release(store, "linked")
    (odd / "state").unlink()
    (odd / "state/inside").mkdir(parents=True)
    release(store, "odd")
    assert (len(list(elsewhere.iterdir())), odd.exists()) == (6, False)


def test_a_migration_that_fails_or_finds_both_names_loses_nothing(store):
    ref = publish(store, "maker")
    old_ref = ref.model_copy(update={"summary": ref.summary.model_copy(update={"id": "maker-1"})})
    old = store.checkpoints.directory(ref.id).rename(store.checkpoints.directory("maker-1"))
    full = mock.patch.object(Path, "replace", side_effect=OSError(errno.ENOSPC, "No space"))
    with full, pytest.raises(records.UnreadableError, match="cannot be renamed"):
        store.checkpoints.migrate(old_ref)
    assert store.checkpoints.migrate(old_ref) == ref
    shutil.copytree(store.checkpoints.directory(ref.id), old)
    assert store.checkpoints.migrate(old_ref) == ref
    store.checkpoints.open(ref.id).verify()


class Peer:
    def __init__(self, content):
        self.content, self.requests = content, []

    def read(self, indexes):
        self.requests.append(list(indexes))
        return (self.content[index * chunks.CHUNK :][: chunks.CHUNK] for index in indexes)


def test_chunks_from_any_source_are_checked_against_the_table(store):
    checkpoint = store.checkpoints.open(publish(store, "maker").id)
    table, content = checkpoint.table("memory"), bytearray(checkpoint.verified_path("memory").read_bytes())
    peer = Peer(content)
    assert (chunks.first_wrong(table, peer, {9, 2}), peer.requests) == (None, [[2, 9]])
    content[9 * chunks.CHUNK] ^= 1
    assert chunks.first_wrong(table, peer, table) == 9 * chunks.CHUNK
