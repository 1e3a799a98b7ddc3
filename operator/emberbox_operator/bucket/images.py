"""The large images that each namespace has in the bucket. They are a cache: no head needs their entries."""

import secrets
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Literal

from pydantic import ValidationError

from emberbox_node.bucket import layout
from emberbox_node.bucket.client import Bucket, DamageError, Entry
from emberbox_node.images import RECORD_LIMIT, Offer
from emberbox_node.tickets import RandomName
from emberbox_operator.bucket.keys import Keyring

LIFETIME = 7
"""In grace periods. An entry is handed out for that long, and the collector spares it for one more."""

_SIZE_LIMIT = 8 * RECORD_LIMIT


class StoredImage(Offer):
    format: Literal[1] = 1
    isolation: list[tuple[str, str]]
    """The taints of the node that has vouched for it."""
    key_id: RandomName
    index: RandomName
    written_at: datetime


class Images:
    """Its methods that use the bucket block."""

    def __init__(self, bucket: Bucket, keyring: Keyring, grace: timedelta) -> None:
        self.damaged: defaultdict[str, set[str]] = defaultdict(set)
        """By namespace, the indexes from which a node has got wrong bytes, or none."""
        self._unwritten: set[str] = set()
        """The paths of the marks that the bucket has yet to get."""
        self._bucket, self._keyring, self._lifetime = bucket, keyring, LIFETIME * grace
        self._entries: defaultdict[str, dict[str, StoredImage]] = defaultdict(dict)

    def of(self, namespace: str) -> list[StoredImage]:
        """Those that can be used, the newest first."""
        since, damaged = datetime.now(UTC) - self._lifetime, self.damaged[namespace]
        entries = list(self._entries[namespace].values())
        usable = (each for each in entries if each.written_at > since and each.index not in damaged)
        return sorted(usable, key=lambda each: each.written_at, reverse=True)

    def is_aging(self, image: StoredImage) -> bool:
        return datetime.now(UTC) - image.written_at > self._lifetime / 2

    def load_damage(self, namespace: str) -> None:
        self.damaged[namespace].update(marks(self._bucket, namespace))

    def note_damage(self, namespace: str, index: str) -> None:
        self.damaged[namespace].add(index)
        self._unwritten.add(layout.path(namespace, layout.DAMAGED, index))

    def write_damage(self) -> None:
        for path in list(self._unwritten):
            self._bucket.put(path, b"damaged")
            self._unwritten.discard(path)

    def list_new(self, namespace: str) -> set[str]:
        """Forget the entries that are gone, and return the paths of those that have yet to be loaded."""
        entries = self._entries[namespace]
        known, listed = set(entries), {each.path for each in listing(self._bucket, namespace)}
        for path in known - listed:
            del entries[path]
        return listed - known

    def load(self, namespace: str, path: str) -> None:
        with suppress(DamageError):
            self._entries[namespace][path] = read(self._keyring, namespace, path)

    def write(self, namespace: str, image: StoredImage) -> None:
        """Each entry is a new object. A use renews an image by writing another."""
        image = image.model_copy(update={"written_at": datetime.now(UTC)})
        path = layout.path(namespace, layout.IMAGES, secrets.token_hex(16))
        self._bucket.put(path, self._keyring.seal(namespace, path, image.model_dump_json().encode()))
        self._entries[namespace][path] = image


def listing(bucket: Bucket, namespace: str) -> Iterator[Entry]:
    return bucket.entries(layout.path(namespace, layout.IMAGES))


def marks(bucket: Bucket, namespace: str) -> dict[str, Entry]:
    """By the index that each marks as damaged."""
    return {
        each.path.rpartition("/")[2]: each for each in bucket.entries(layout.path(namespace, layout.DAMAGED))
    }


def read(keyring: Keyring, namespace: str, path: str) -> StoredImage:
    try:
        return StoredImage.model_validate_json(keyring.open(namespace, path, _SIZE_LIMIT))
    except ValidationError as error:
        raise DamageError(path, "is of a later release") from error
