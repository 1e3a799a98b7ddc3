"""The Firecrackers and jailers that the operators of this bucket were released with.

A node runs these for memory from the bucket, even if its own release has others. No node can add to the list.
"""

import hashlib
from contextlib import suppress
from pathlib import Path

from emberbox_node.bucket import layout
from emberbox_node.bucket.client import Bucket, DamageError
from emberbox_operator.bucket.keys import Keyring


def released_in(directory: Path | None) -> list[str]:
    def entry(path: Path) -> str:
        with path.open("rb") as file:
            return f"{path.name}@sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"

    return [entry(directory / name) for name in ("firecracker", "jailer")] if directory else []


def register(bucket: Bucket, keyring: Keyring, own: list[str]) -> list[str]:
    """Add this release's to the list, and return all of it."""
    listed = []
    for entry in bucket.entries(layout.path(layout.CLUSTER, layout.PROGRAMS)):
        with suppress(DamageError):
            listed.append(keyring.open(layout.CLUSTER, entry.path, 1024).decode())
    for program in set(own).difference(listed):
        path = layout.path(layout.CLUSTER, layout.PROGRAMS, program.rpartition(":")[2])
        bucket.put(path, keyring.seal(layout.CLUSTER, path, program.encode()))
    return sorted({*listed, *own})
