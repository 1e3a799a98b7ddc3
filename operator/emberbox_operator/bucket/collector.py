"""Removes from the bucket what no head and no image needs. It blocks, and knows nothing of Kubernetes.

A head stays for the grace period after the next one, and so does any object after it was written. An upload
builds only on what was the latest head when it began, and must be committed within a quarter of that period.
So whatever an upload will need is either young, or needed by a head that is still there.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from emberbox_node.bucket import index, layout
from emberbox_node.bucket.client import Bucket, DamageError, Entry
from emberbox_operator.bucket import heads, images
from emberbox_operator.bucket.heads import Head
from emberbox_operator.bucket.keys import Keyring


@dataclass
class Outcome:
    freed: int = 0
    damage: dict[str, str] = field(default_factory=dict)
    """Why a head could not be brought back, by its path."""
    refusal: str | None = None
    """Why nothing was removed."""


class Collector:
    def __init__(self, bucket: Bucket, keyring: Keyring, grace: timedelta) -> None:
        self._bucket = bucket
        self._keyring = keyring
        self._grace = grace
        self._suspects: dict[str, set[str]] = {}

    def collect(self, namespace: str, expected: list[str]) -> Outcome:
        """`expected` has the paths of heads that must be there, or else the listing cannot be believed."""
        outcome, suspects = Outcome(), self._suspects.pop(namespace, set())
        cutoff = self._bucket.probe() - self._grace
        listing = heads.listing(self._bucket, namespace)
        data = {
            each.path: each
            for kind in (layout.INDEXES, layout.PACKS)
            for each in self._bucket.entries(layout.path(namespace, kind))
        }
        for path in set(expected).difference(each.path for entries in listing.values() for each in entries):
            outcome.refusal = outcome.damage[path] = str(DamageError(path, "is missing"))

        spent: list[Entry] = []
        tombstones: list[Entry] = []
        needed: dict[str, dict[str, int]] = {}
        for entries in listing.values():
            replaced = _count_replaced(entries, cutoff)
            spent += entries[:replaced]
            for entry in entries[replaced:]:
                try:
                    content = heads.read(self._keyring, namespace, entry.path)
                    if isinstance(content, Head):
                        self._mark(content, entry.path, needed, data, outcome)
                    elif entries[replaced:] == [entry] and entry.written_at < cutoff:
                        tombstones.append(entry)
                except DamageError as error:
                    outcome.refusal = outcome.damage[entry.path] = str(error)
        if outcome.refusal:
            return outcome

        spent += self._mark_images(namespace, cutoff, needed, data)
        live = {*needed, *(pack for packs in needed.values() for pack in packs)}
        garbage = [each for each in data.values() if each.path not in live and each.written_at < cutoff]
        # In this order, a crash leaves no head without its data, and brings no deleted object back.
        for entries in (spent, tombstones, garbage):
            # Only what the last pass found too, so that one bad listing removes nothing.
            doomed = [each for each in entries if each.path in suspects]
            self._bucket.delete([each.path for each in doomed])
            outcome.freed += sum(each.size for each in doomed)
        self._suspects[namespace] = {each.path for each in (*spent, *tombstones, *garbage)}
        return outcome

    def verify(self, head: Head) -> None:
        """Raise unless all that the head needs is there, at its full length."""
        for name in head.indexes:
            _require_whole(self._packs_of(head.namespace, head.key_id, name), self._bucket.stat)

    def _mark(
        self,
        head: Head,
        path: str,
        needed: dict[str, dict[str, int]],
        data: Mapping[str, Entry],
        outcome: Outcome,
    ) -> None:
        for name in head.indexes:
            packs = self._need(head.namespace, head.key_id, name, needed)
            try:
                _require_whole(packs, lambda each: data.get(each) or self._bucket.stat(each))
            except DamageError as error:
                outcome.damage[path] = str(error)

    def _mark_images(
        self, namespace: str, cutoff: datetime, needed: dict[str, dict[str, int]], data: Mapping[str, Entry]
    ) -> list[Entry]:
        """Return the entries that have expired or are damaged, and the marks whose index is gone."""
        marks = images.marks(self._bucket, namespace)
        spent = [
            each for name, each in marks.items() if layout.path(namespace, layout.INDEXES, name) not in data
        ]
        for entry in images.listing(self._bucket, namespace):
            with suppress(DamageError):
                if entry.written_at >= cutoff - images.LIFETIME * self._grace:
                    image = images.read(self._keyring, namespace, entry.path)
                    packs = self._need(namespace, image.key_id, image.index, needed)
                    _require_whole(packs, lambda each: data.get(each) or self._bucket.stat(each))
                    if image.index not in marks:
                        continue
            spent.append(entry)
        return spent

    def _need(
        self, namespace: str, key_id: str, name: str, needed: dict[str, dict[str, int]]
    ) -> dict[str, int]:
        if (path := layout.path(namespace, layout.INDEXES, name)) not in needed:
            needed[path] = self._packs_of(namespace, key_id, name)
        return needed[path]

    def _packs_of(self, namespace: str, key_id: str, name: str) -> dict[str, int]:
        """Return their lengths, by path."""
        if not self._keyring.has(namespace, key_id):
            raise DamageError(layout.path(namespace, layout.KEYS, key_id), "is missing")
        key = self._keyring.for_data(namespace, key_id)
        packs = index.read_header(self._bucket, key, namespace, name).packs
        return {layout.path(namespace, layout.PACKS, each.name): each.length for each in packs}


def _count_replaced(entries: list[Entry], cutoff: datetime) -> int:
    """How many of a UID's heads had been replaced before the cutoff."""
    return max((number for number, each in enumerate(entries) if each.written_at < cutoff), default=0)


def _require_whole(packs: Mapping[str, int], stat: Callable[[str], Entry]) -> None:
    for path, length in packs.items():
        if stat(path).size != length:
            raise DamageError(path, "is truncated")
