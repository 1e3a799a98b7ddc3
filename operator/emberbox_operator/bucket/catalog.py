"""What the bucket has, in memory. A reconcile never waits for it, but asks for a write and is woken."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import TypeVar

from emberbox_node.bucket import layout
from emberbox_node.bucket.client import Bucket, BucketError, DamageError
from emberbox_node.tickets import BlobTerms, BucketCopy
from emberbox_node.wire import Problem
from emberbox_operator.bucket import heads, programs
from emberbox_operator.bucket.collector import Collector
from emberbox_operator.bucket.heads import Head, Tombstone
from emberbox_operator.bucket.images import Images, StoredImage
from emberbox_operator.bucket.keys import Keyring
from emberbox_operator.options import BucketOptions
from emberbox_operator.runtime.cache import Cache
from emberbox_operator.runtime.keys import BUCKET, Key, data_key, orphan_key

log = logging.getLogger(__name__)

T = TypeVar("T")

_THREADS = 32
_VERIFIED_SECONDS = 60


@dataclass
class Latest:
    """The latest head of a UID."""

    namespace: str
    path: str
    head: Head | None = None
    """None if it is a tombstone, or cannot be read."""
    damage: str | None = None
    verified_at: float = float("-inf")


class Catalog:
    def __init__(self, options: BucketOptions, cache: Cache, enqueue: Callable[[Key], None]) -> None:
        self.bucket = Bucket(options.settings)
        self.keyring = Keyring(self.bucket, options.root_key)
        self.collector = Collector(self.bucket, self.keyring, options.grace)
        self.images = Images(self.bucket, self.keyring, options.grace)
        self.upload_limit: timedelta = options.grace / 4
        self.is_loaded = False
        self.was_loaded_before = False
        """Whether an earlier operator of this cluster has listed the bucket's orphans."""
        self.problem: Problem | None = None
        self.latest: dict[str, Latest] = {}
        self.damaged: set[str] = set()
        self.programs = programs.released_in(options.programs)
        self._cache, self._enqueue = cache, enqueue
        self._threads = ThreadPoolExecutor(_THREADS)
        self._by_name: defaultdict[Key, dict[str, Head]] = defaultdict(dict)
        self._by_blob: defaultdict[tuple[str, str], dict[str, Head]] = defaultdict(dict)
        self._sequences: dict[str, int] = {}
        """Of the last write that was tried, which may have succeeded even if it seemed to fail."""
        self._jobs: dict[str, asyncio.Task[None]] = {}

    @property
    def is_usable(self) -> bool:
        return self.is_loaded and not self.problem

    def head(self, uid: str) -> Head | None:
        return latest.head if (latest := self.latest.get(uid)) else None

    def damage(self, uid: str) -> str | None:
        return latest.damage if (latest := self.latest.get(uid)) else None

    def sound_head(self, uid: str) -> Head | None:
        return None if self.damage(uid) else self.head(uid)

    def names(self) -> list[Key]:
        return list(self._by_name)

    def uids_named(self, key: Key) -> set[str]:
        return set(self._by_name.get(key, ()))

    def newest_with(self, namespace: str, blob: str) -> Head | None:
        return next(reversed(self._by_blob.get((namespace, blob), {}).values()), None)

    def index_of(self, namespace: str, blob: str) -> tuple[str, str] | None:
        """The id of a key, and a sound index that has the blob under that key."""
        damaged = self.images.damaged[namespace]
        return next((each for each in self._indexes_of(namespace, blob) if each[1] not in damaged), None)

    def blob_terms(self, namespace: str, key_id: str, blobs: list[str]) -> BlobTerms:
        known = {blob: self.index_of(namespace, blob) for blob in blobs}
        return BlobTerms(
            key=self.keyring.for_data(namespace, key_id),
            key_id=key_id,
            lifetime=self.upload_limit.total_seconds(),
            blobs={blob: each[1] for blob, each in known.items() if each and each[0] == key_id},
            damaged=sorted(self.images.damaged[namespace]),
        )

    def has_damaged_image(self, namespace: str, stored: BucketCopy) -> bool:
        """Such a copy can still be brought back, if a node or the registry has the image."""
        return not self.images.damaged[namespace].isdisjoint(stored.blobs.values())

    def note_damaged_image(self, namespace: str, blob: str, index: str) -> None:
        damaged = self.images.damaged[namespace]
        if index not in damaged and any(each == index for _, each in self._indexes_of(namespace, blob)):
            log.warning("%s in the bucket is damaged", layout.path(namespace, layout.INDEXES, index))
            self.images.note_damage(namespace, index)
            self._start(index, partial(self.in_thread, self.images.write_damage), lambda: None)
            for head in self._by_blob.get((namespace, blob), {}).values():
                self._wake(head.key, head.uid)

    def keep_image(self, namespace: str, image: StoredImage) -> None:
        write = partial(self.in_thread, partial(self.images.write, namespace, image))
        self._start(f"{namespace} {image.repository} {image.index}", write, lambda: None)

    def commit(self, head: Head) -> None:
        self._write(head.key, head.uid, head)

    def forget(self, key: Key, uid: str) -> bool:
        """Give the UID's data up to the collector. Return whether that is done."""
        if not (self.head(uid) or self.damage(uid) or uid in self._sequences):
            return self.is_loaded
        self._write(key, uid, Tombstone(deleted=True))
        return False

    def key_id(self, key: Key, uid: str) -> str | None:
        """Return that of the namespace's key. None while it is being made."""
        if not (id := self.keyring.current(key.namespace)):
            create = partial(self.in_thread, partial(self.keyring.create, key.namespace))
            self._start(uid, create, lambda: self._wake(key, uid))
        return id

    def is_verified(self, head: Head) -> bool:
        """Whether all of it has just been seen in the bucket, so that a node may drop its own copy."""
        latest = self.latest[head.uid]

        async def verify() -> None:
            try:
                await self.in_thread(lambda: self.collector.verify(head))
                latest.verified_at = time.monotonic()
            except DamageError as error:
                self.note_damage(head.uid, str(error))

        if not (is_fresh := time.monotonic() - latest.verified_at < _VERIFIED_SECONDS):
            self._start(head.uid, verify, lambda: self._wake(head.key, head.uid))
        return is_fresh and self.is_usable

    async def load(self) -> None:
        """Take in the heads that are new to us, and look again at those that were damaged."""

        def open_areas() -> list[str]:
            self.keyring.load(layout.CLUSTER)
            self.keyring.create(layout.CLUSTER)
            self.programs = programs.register(self.bucket, self.keyring, self.programs)
            return self.namespaces()

        namespaces = await self.in_thread(open_areas)
        await _all([self._load_namespace(each) for each in namespaces])
        if not self.is_loaded:
            self.is_loaded = True
            self._cache.notify(BUCKET)
        # Last, since nothing waits for a cache.
        await _all([self._load_images(each) for each in namespaces])

    def namespaces(self) -> list[str]:
        """This blocks."""
        return [each for each in self.bucket.directories(layout.ROOT) if each != layout.CLUSTER]

    def note_damage(self, uid: str, damage: str | None) -> None:
        if (latest := self.latest[uid]).damage != damage:
            latest.damage = damage
            self._announce(uid)

    def note_problem(self, error: BucketError | None) -> None:
        problem = Problem(reason=error.reason, message=str(error)) if error else None
        if problem != self.problem:
            log.warning("%s", error or "the bucket works again")
            self.problem = problem
            self._cache.notify(BUCKET)

    async def in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    def _indexes_of(self, namespace: str, blob: str) -> Iterator[tuple[str, str]]:
        for head in reversed(self._by_blob.get((namespace, blob), {}).values()):
            yield head.key_id, head.stored.blobs[blob]
        yield from ((each.key_id, each.index) for each in self.images.of(namespace) if each.blob == blob)

    async def _load_images(self, namespace: str) -> None:
        paths = await self.in_thread(lambda: self.images.list_new(namespace))
        await _all([self.in_thread(partial(self.images.load, namespace, each)) for each in paths])

    async def _load_namespace(self, namespace: str) -> None:
        known = {uid: each for uid, each in self.latest.items() if each.namespace == namespace}
        await self.in_thread(lambda: self.keyring.load(namespace))
        await self.in_thread(lambda: self.images.load_damage(namespace))
        listing = await self.in_thread(lambda: heads.listing(self.bucket, namespace))
        await _all([self._load_head(namespace, uid, entries[-1].path) for uid, entries in listing.items()])
        for uid, latest in known.items():
            if not latest.head and uid not in listing and self.latest.get(uid) is latest:
                self.note_damage(uid, None)
                del self.latest[uid]

    async def _load_head(self, namespace: str, uid: str, path: str) -> None:
        before = self.latest.get(uid)
        is_unreadable = before and before.damage and not before.head
        if before and before.path >= path and not is_unreadable:
            return
        try:
            content = await self.in_thread(lambda: heads.read(self.keyring, namespace, path))
            found = Latest(namespace, path, content if isinstance(content, Head) else None)
        except DamageError as error:
            found = Latest(namespace, path, damage=str(error))
        if self.latest.get(uid) is before and found != before:
            self._put(uid, found)

    def _write(self, key: Key, uid: str, content: Head | Tombstone) -> None:
        async def write() -> None:
            last = heads.sequence_of(self.latest[uid].path) if uid in self.latest else 0
            sequence = max(last, self._sequences.get(uid, 0), time.time_ns() // 1_000_000) + 1
            self._sequences[uid], path = sequence, heads.path(key.namespace, uid, sequence)
            await self.in_thread(lambda: heads.write(self.bucket, self.keyring, key.namespace, path, content))
            del self._sequences[uid]
            written, before = Latest(key.namespace, path), self.latest.get(uid)
            if isinstance(content, Head):
                written.head = content
                if before and before.head and before.head.stored == content.stored:
                    written.damage, written.verified_at = before.damage, before.verified_at
            self._put(uid, written)

        self._start(uid, write, lambda: self._wake(key, uid))

    def _start(self, subject: str, job: Callable[[], Awaitable[object]], wake: Callable[[], None]) -> None:
        """One job runs for a subject at a time. The reconcile that its end wakes asks again if it must."""

        async def run() -> None:
            try:
                await job()
            except BucketError as error:
                self.note_problem(error)
            finally:
                del self._jobs[subject]
                wake()

        if self.is_usable and subject not in self._jobs:
            self._jobs[subject] = asyncio.create_task(run())

    def _put(self, uid: str, latest: Latest) -> None:
        if before := self.head(uid):
            _remove(self._by_name, before.key, uid)
            for blob in before.stored.blobs:
                _remove(self._by_blob, (before.namespace, blob), uid)
            self._wake(before.key, uid)
        self.latest[uid] = latest
        if head := latest.head:
            self._by_name[head.key][uid] = head
            for blob in head.stored.blobs:
                self._by_blob[head.namespace, blob][uid] = head
        self._announce(uid)

    def _announce(self, uid: str) -> None:
        latest = self.latest[uid]
        was_damaged = uid in self.damaged
        (self.damaged.add if latest.damage else self.damaged.discard)(uid)
        if latest.head:
            self._wake(latest.head.key, uid)
        if was_damaged or latest.damage:
            self._cache.notify(BUCKET)

    def _wake(self, key: Key, uid: str) -> None:
        self._enqueue(key)
        self._enqueue(orphan_key(key.namespace, uid))
        self._cache.notify(data_key(key))


def _remove(index: dict[T, dict[str, Head]], key: T, uid: str) -> None:
    del index[key][uid]
    if not index[key]:
        del index[key]


async def _all(jobs: list[Awaitable[None]]) -> None:
    """Unlike `gather`, this leaves none of them running when it raises."""
    for outcome in await asyncio.gather(*jobs, return_exceptions=True):
        if outcome:
            raise outcome
