"""Uploads, downloads and the collector, on the real server with no cluster. Only the clock is not real."""

import os
import random
import secrets
import tracemalloc
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from emberbox_agent.errors import CorruptError
from emberbox_agent.store import durable, records
from emberbox_agent.store.checkpoint import DISK, MANIFEST, table_name
from emberbox_agent.store.chunks import CHUNK
from emberbox_agent.store.manifest import Manifest
from emberbox_agent.store.store import Store
from emberbox_agent.transfer.bucket_index import PACK_LIMIT, Area
from emberbox_agent.transfer.bucket_reader import BucketReader
from emberbox_agent.transfer.bucket_writer import BucketWriter
from emberbox_agent.transfer.download import Download
from emberbox_node.bucket.client import Bucket, BucketSettings, DamageError
from emberbox_node.bucket.sealing import Sealer
from emberbox_node.tickets import BucketCopy
from emberbox_operator.bucket import heads
from emberbox_operator.bucket.collector import Collector
from emberbox_operator.bucket.heads import Head, Tombstone
from emberbox_operator.bucket.images import LIFETIME, Images, StoredImage
from emberbox_operator.bucket.keys import Keyring, RootKeyError
from tests.unit.test_transfer import publish

pytestmark = pytest.mark.slow

GRACE = timedelta(hours=24)
SAMPLE = Path(__file__).parents[1] / "formats/bucket-1"


class Killed(Exception):  # noqa: N818
    pass


class Clocked(Bucket):
    """It dates each object by `now`, and calls `before_request` before each that a collector makes."""

    def __init__(self, settings):
        super().__init__(settings)
        self.now, self.dates, self.before_request = datetime(2030, 1, 1, tzinfo=UTC), {}, lambda: None

    def put(self, path, content):
        super().put(path, content)
        self.dates[path] = self.now

    def probe(self):
        return self.now

    def entries(self, prefix):
        self.before_request()
        return [each._replace(written_at=self.dates[each.path]) for each in super().entries(prefix)]

    def delete(self, paths):
        for path in paths:
            self.before_request()
            super().delete([path])


class Rig:
    def __init__(self, cluster, directory):
        settings = cluster.bucket.settings() | {"url": f"s3://emberbox/{secrets.token_hex(4)}"}
        self.bucket, self.store = Clocked(BucketSettings(**settings)), Store(directory / "store")
        (root_key := directory / "root.key").write_text("r" * 32)
        self.keyring = Keyring(self.bucket, root_key)
        self.keyring.read_roots()
        self.collector, self.sequence, self.latest = Collector(self.bucket, self.keyring, GRACE), 0, {}

    @property
    def area(self):
        key = self.keyring.for_data("ns", self.keyring.create("ns"))
        return Area(self.bucket, "ns", key, self.store.layout.scratch)

    def upload(self, content, *bases, length=None):
        """Return a head that has yet to be committed."""
        durable.remove(self.store.layout.checkpoints)
        self.store.layout.checkpoints.mkdir()
        checkpoint = publish(self.store, content, length)
        writer = BucketWriter(self.area, lambda _: None)
        index = writer.write_checkpoint(checkpoint, None, [each.stored.index for each in bases])
        stored = BucketCopy(checkpoint=checkpoint.directory.name, index=index, blobs={})
        return Head(
            **dict.fromkeys(("uid", "name", "namespace"), "ns"),
            kind="Sandbox",
            rested_at=self.bucket.now,
            key_id=self.keyring.create("ns"),
            stored=stored,
            summary={"id": stored.checkpoint, "bytes": 0, "digests": {"disk": ""}},
            status={},
            original={"spec": {}},
            epoch=0,
            revision=0,
            stamp={"generation": 1, "spec": "", "request": ""},
        )

    def commit(self, uid, head):
        self.sequence += 1
        path = heads.path("ns", uid, self.sequence)
        heads.write(self.bucket, self.keyring, "ns", path, head or Tombstone(deleted=True))
        self.latest.pop(uid, None)
        self.latest |= {uid: (path, head)} if head else {}

    def download(self, head):
        durable.remove(staged := self.store.layout.scratch / "download")
        staged.mkdir()
        with closing(BucketReader(self.area, head.stored)) as reader:
            manifest = records.decode(Manifest, reader.small_file(MANIFEST), Path(MANIFEST))
            download = Download(reader, staged, lambda _: None)
            download.whole(table_name(DISK), manifest.disk.table)
            download.chunked(DISK, manifest.disk.length, [])
        return staged / DISK

    def collect(self):
        return self.collector.collect("ns", [path for path, _ in self.latest.values()])

    def pass_time(self):
        """Until all that is garbage now has gone."""
        for _ in range(2):
            self.bucket.now += GRACE + timedelta(seconds=1)
            outcome = self.collect()
        return outcome

    def paths(self, kind):
        return [each.path for each in Bucket.entries(self.bucket, f"v1/ns/{kind}")]

    def size(self):
        return sum(each.size for each in Bucket.entries(self.bucket, "v1/ns"))


@pytest.fixture
def rig(cluster, tmp_path):
    return Rig(cluster, tmp_path)


def changed(content, *chunks):
    new = bytearray(content)
    for chunk in chunks:
        new[chunk * CHUNK : (chunk + 1) * CHUNK] = os.urandom(CHUNK)
    return bytes(new)


def test_only_changed_chunks_go_and_a_pack_that_is_mostly_dead_is_let_go(rig):
    rig.commit("a", first := rig.upload(old := os.urandom(64 * CHUNK)))
    size = rig.size()
    rig.commit("a", second := rig.upload(new := changed(old, *range(0, 64, 4)), first))
    assert (rig.size() - size < 1.05 * 16 * CHUNK, rig.download(second).read_bytes()) == (True, new)
    rig.commit("a", third := rig.upload(newest := changed(new, *range(60)), second))
    rig.pass_time()
    assert (rig.size() < 1.05 * len(newest), rig.download(third).read_bytes()) == (True, newest)


def test_memory_does_not_grow_with_size(rig):
    content = os.urandom(CHUNK) * 1536
    tracemalloc.start()
    try:
        rig.download(rig.upload(content, length=1 << 30))
        assert tracemalloc.get_traced_memory()[1] < 3.5 * PACK_LIMIT
    finally:
        tracemalloc.stop()


def test_a_root_key_that_is_replaced_by_mistake_does_not_take_over(rig, tmp_path):
    rig.keyring.create("_cluster")
    before = list(Bucket.entries(rig.bucket, "v1"))
    (tmp_path / "root.key").write_text("w" * 32)
    with pytest.raises(RootKeyError, match="does not open the bucket"):
        rig.keyring.read_roots()
    rig.keyring.load("_cluster")
    assert list(Bucket.entries(rig.bucket, "v1")) == before


def test_damage_on_the_node_is_not_uploaded(rig):
    checkpoint = publish(rig.store, os.urandom(4 * CHUNK))
    (checkpoint.directory / DISK).chmod(0o600)
    with (checkpoint.directory / DISK).open("r+b") as disk:
        disk.write(b"rot")
    with pytest.raises(CorruptError, match="does not match its digest at byte 0"):
        BucketWriter(rig.area, lambda _: None).write_checkpoint(checkpoint, None, [])
    assert rig.paths("indexes") == []


def test_a_node_s_key_opens_no_head_and_no_object_passes_for_another(rig):
    rig.commit("a", rig.upload(os.urandom(CHUNK)))
    path = rig.latest["a"][0]
    with pytest.raises(DamageError, match="does not decrypt"):
        Sealer(rig.area.key, path).open(rig.bucket.get(path)[16:], 1 << 20)
    rig.bucket.put(copy := heads.path("ns", "b", 1), rig.bucket.get(path))
    with pytest.raises(DamageError, match="does not decrypt"):
        heads.read(rig.keyring, "ns", copy)


@pytest.mark.parametrize("kind", ["heads", "indexes"])
@pytest.mark.parametrize("how", ["missing", "damaged"])
def test_the_collector_stops_when_in_doubt(rig, kind, how):
    rig.commit("kept", rig.upload(os.urandom(CHUNK)))
    (path,) = rig.paths(kind)
    rig.upload(os.urandom(CHUNK))
    rig.bucket.delete([path]) if how == "missing" else rig.bucket.put(path, b"\x10\0\0\0" + bytes(100))
    outcome = rig.pass_time()
    assert (path in outcome.refusal, list(outcome.damage), len(rig.paths("packs"))) == (
        True,
        [rig.latest["kept"][0]],
        2,
    )


def test_nothing_goes_within_the_grace_or_at_the_first_look(rig):
    rig.commit("a", rig.upload(os.urandom(CHUNK)))
    rig.bucket.now += 10 * GRACE
    rig.commit("a", None)
    rig.bucket.now += GRACE
    assert [rig.collect().freed for _ in range(2)] == [0, 0]
    rig.bucket.now += timedelta(seconds=1)
    assert (rig.collect().freed, rig.collect().freed > CHUNK) == (0, True)
    assert [rig.paths(each) for each in ("heads", "indexes", "packs")] == [[]] * 3


def test_the_collector_is_killed_at_each_step(cluster, tmp_path):
    for number in range(1, 100):
        (directory := tmp_path / str(number)).mkdir()
        rig = Rig(cluster, directory)
        rig.commit("gone", first := rig.upload(old := os.urandom(4 * CHUNK)))
        rig.commit("kept", rig.upload(changed(old, 0), first))
        rig.commit("kept", head := rig.upload(content := changed(old, 1), first))
        rig.commit("gone", None)
        rig.bucket.now += 2 * GRACE
        rig.collect()
        steps = iter(range(1, number))

        def count_down(steps=steps):
            if not next(steps, None):
                raise Killed

        rig.bucket.before_request, outcome = count_down, None
        with suppress(Killed):
            outcome = rig.collect()
        rig.bucket.before_request = lambda: None
        rig.collector = Collector(rig.bucket, rig.keyring, GRACE)
        for entry in heads.listing(rig.bucket, "ns").get("gone", [])[-1:]:
            assert isinstance(heads.read(rig.keyring, "ns", entry.path), Tombstone)
        assert (rig.pass_time().refusal, rig.download(head).read_bytes()) == (None, content)
        assert [len(rig.paths(each)) for each in ("heads", "indexes", "packs")] == [1, 1, 2]
        if outcome:
            break
    assert number > 8


@pytest.mark.parametrize("seed", [1, *(pytest.param(each, marks=pytest.mark.long) for each in range(2, 20))])
def test_the_collector_runs_against_uploads_and_deletions(rig, seed):
    """Objects change between any two of its requests. Each commit comes within its time limit."""
    chance, contents, under_way, freed = random.Random(seed), {}, [], 0

    def act():
        rig.bucket.now += GRACE * chance.choice([0, 0, 0.02, 0.1, 0.2, 0.6])
        uid, action = chance.choice("abcd"), chance.random()
        if action < 0.4:
            parent = chance.choice(sorted(contents)) if contents and chance.random() < 0.9 else None
            content = changed(contents[parent], chance.randrange(4)) if parent else os.urandom(4 * CHUNK)
            under_way.append(
                (uid, content, rig.upload(content, *([rig.latest[parent][1]] if parent else [])))
            )
        elif action < 0.8 and under_way:
            uid, content, head = under_way.pop()
            if rig.bucket.now - head.rested_at < GRACE / 4:
                rig.commit(uid, head)
                contents[uid] = content
        elif contents.pop(uid, None):
            rig.commit(uid, None)

    for _ in range(25):
        rig.bucket.before_request = act
        outcome = rig.collect()
        rig.bucket.before_request = lambda: None
        freed += outcome.freed
        assert (outcome.refusal, outcome.damage) == (None, {})
        assert {uid: rig.download(head).read_bytes() for uid, (_, head) in rig.latest.items()} == contents
    for uid in contents:
        rig.commit(uid, None)
    rig.pass_time()
    assert (freed > 20 * CHUNK, rig.paths("heads") + rig.paths("indexes") + rig.paths("packs")) == (True, [])


@pytest.mark.parametrize("is_damaged", [False, True])
def test_an_image_stays_for_a_grace_period_after_it_was_last_handed_out(rig, is_damaged):
    head, images = rig.upload(os.urandom(4 * CHUNK)), Images(rig.bucket, rig.keyring, GRACE)
    names = dict.fromkeys(("digest", "repository", "table", "blob", "record"), "a" * 64)
    images.write(
        "ns",
        StoredImage(
            **names, isolation=[], key_id=head.key_id, index=head.stored.index, written_at=rig.bucket.now
        ),
    )
    if is_damaged:
        rig.bucket.delete(rig.paths("packs"))
    rig.bucket.now += (LIFETIME + 1) * GRACE
    assert [rig.collect().refusal for _ in range(4)] == [None] * 4
    assert images.list_new("ns") == set()
    assert [len(images.of("ns")), len(rig.paths("indexes")), len(rig.paths("packs"))] == [not is_damaged] * 3
    rig.pass_time()
    assert rig.paths("images") + rig.paths("indexes") + rig.paths("packs") == []


def test_a_bucket_of_format_1_opens_whole(rig):
    """The sample is never edited."""
    for file in filter(Path.is_file, SAMPLE.rglob("*")):
        rig.bucket.put(str(file.relative_to(SAMPLE)), file.read_bytes())
    rig.keyring.load("ns")
    (path,) = rig.paths("heads")
    head = heads.read(rig.keyring, "ns", path)
    assert rig.download(head).read_bytes() == b"a" * CHUNK + bytes(CHUNK) + b"b" * CHUNK
