"""Heads. Writing one is the commit: a UID's latest says what the bucket can bring back of its object."""

from collections import defaultdict
from datetime import datetime
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from emberbox_api.checkpoint import CheckpointPhase
from emberbox_api.kube import Json
from emberbox_api.names import Kind
from emberbox_api.orphan import Original
from emberbox_api.sandbox import Phase
from emberbox_api.schema import Model
from emberbox_api.stored import StoredCheckpoint
from emberbox_node.bucket import layout
from emberbox_node.bucket.client import Bucket, DamageError, Entry
from emberbox_node.tickets import BucketCopy
from emberbox_node.wire import Stamp
from emberbox_operator.bucket.keys import Keyring
from emberbox_operator.runtime.keys import Key

_SIZE_LIMIT = 8 << 20


class Tombstone(Model):
    """The object has been deleted, or no longer wants its data in the bucket."""

    format: Literal[1] = 1
    deleted: Literal[True]


class Head(Model):
    format: Literal[1] = 1
    uid: str
    kind: Literal[Kind.SANDBOX, Kind.CHECKPOINT]
    namespace: str
    name: str

    rested_at: datetime
    key_id: str
    stored: BucketCopy
    summary: StoredCheckpoint
    status: Json
    """The fields of its status that describe this data."""

    original: Original
    node: str | None = None
    """The node that was last given the object."""
    epoch: int
    revision: int
    stamp: Stamp

    @property
    def key(self) -> Key:
        return Key(self.kind, self.namespace, self.name)

    @property
    def phase(self) -> str:
        if self.kind is Kind.CHECKPOINT:
            return CheckpointPhase.READY
        return Phase.PAUSED if self.summary.digests.memory else Phase.STOPPED

    @property
    def indexes(self) -> list[str]:
        return [self.stored.index, *self.stored.blobs.values()]


_CONTENT: TypeAdapter[Head | Tombstone] = TypeAdapter(Head | Tombstone)


def path(namespace: str, uid: str, sequence: int) -> str:
    return layout.path(namespace, layout.HEADS, uid, f"{sequence:016}")


def sequence_of(path: str) -> int:
    return int(name) if (name := path.rpartition("/")[2]).isdecimal() else 0


def listing(bucket: Bucket, namespace: str) -> dict[str, list[Entry]]:
    """Return each UID's heads, the oldest first."""
    found = defaultdict(list)
    for entry in sorted(bucket.entries(layout.path(namespace, layout.HEADS))):
        found[entry.path.split("/")[3]].append(entry)
    return found


def read(keyring: Keyring, namespace: str, path: str) -> Head | Tombstone:
    try:
        return _CONTENT.validate_json(keyring.open(namespace, path, _SIZE_LIMIT))
    except ValidationError as error:
        raise DamageError(path, "is of a later release") from error


def write(bucket: Bucket, keyring: Keyring, namespace: str, path: str, content: Head | Tombstone) -> None:
    bucket.put(path, keyring.seal(namespace, path, content.model_dump_json(exclude_none=True).encode()))
