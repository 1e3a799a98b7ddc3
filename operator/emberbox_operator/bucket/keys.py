"""The keys. Each area has a random one, which the bucket keeps wrapped by each of the root keys.

A node is given only what is derived from it for packs and indexes, so it can neither read nor forge a head.
"""

import secrets
import threading
from collections import defaultdict
from pathlib import Path

from emberbox_api.status import Reason
from emberbox_node.bucket import layout
from emberbox_node.bucket.client import Bucket, BucketError, DamageError
from emberbox_node.bucket.sealing import KEY_BYTES, Sealer, derive

_SHORTEST_ROOT_KEY = 32


class RootKeyError(BucketError):
    reason = Reason.WRONG_ROOT_KEY


class Keyring:
    """Its methods that use the bucket block."""

    def __init__(self, bucket: Bucket, root_key_file: Path) -> None:
        self._bucket = bucket
        self._file = root_key_file
        self.roots: dict[str, bytes] = {}
        self._keys: defaultdict[str, dict[str, bytes]] = defaultdict(dict)
        self._creating = threading.Lock()

    def read_roots(self) -> None:
        try:
            lines = self._file.read_bytes().split()
        except OSError as error:
            raise RootKeyError(f"Cannot read the root key from {self._file}: {error.strerror}.") from error
        if not lines or min(map(len, lines)) < _SHORTEST_ROOT_KEY:
            raise RootKeyError(
                f"Each root key must be a line of {_SHORTEST_ROOT_KEY} characters or more, with no spaces."
                " Make one with `openssl rand -hex 32`."
            )
        roots = {derive(line, "id").hex()[:16]: derive(line, "root") for line in lines}
        if roots != self.roots:
            # Or a key that was replaced by mistake would take the place of the one in the backup.
            known = {root for paths in self._wrapped(layout.CLUSTER).values() for root in paths}
            if known and known.isdisjoint(roots):
                raise self._wrong_key()
            self.roots = roots

    def load(self, area: str) -> None:
        """Open the area's keys, and leave each wrapped by exactly the present root keys."""
        wrapped = self._wrapped(area)
        for id, paths in wrapped.items():
            if id not in self._keys[area] and (key := self._unwrap(paths)):
                self._keys[area][id] = key
        for id, key in list(self._keys[area].items()):
            self._wrap(area, id, key, [each for each in self.roots if each not in wrapped[id]])
            self._bucket.delete([path for root, path in wrapped[id].items() if root not in self.roots])
        if area == layout.CLUSTER and wrapped and not self._keys[area]:
            raise self._wrong_key()

    def create(self, area: str) -> str:
        """Return the id of the area's key, which is made if there is none."""
        with self._creating:
            if not (id := self.current(area)):
                id, key = secrets.token_hex(16), secrets.token_bytes(KEY_BYTES)
                self._wrap(area, id, key, list(self.roots))
                self._keys[area][id] = key
            return id

    def current(self, area: str) -> str | None:
        return min(list(self._keys[area]), default=None)

    def has(self, area: str, id: str) -> bool:
        return id in self._keys[area]

    def for_data(self, area: str, id: str) -> bytes:
        return derive(self._keys[area][id], "data")

    def seal(self, area: str, path: str, content: bytes) -> bytes:
        """For an object that only the operator reads. It begins with the id of its key."""
        id = self.create(area)
        return bytes.fromhex(id) + Sealer(derive(self._keys[area][id], "operator"), path).seal(content)

    def open(self, area: str, path: str, limit: int) -> bytes:
        content = self._bucket.get(path)
        if not (key := self._keys[area].get(content[:16].hex())):
            raise DamageError(path, "is damaged, or its key is missing or does not open")
        return Sealer(derive(key, "operator"), path).open(content[16:], limit)

    def _wrong_key(self) -> RootKeyError:
        return RootKeyError(
            f"The root key does not open the bucket {self._bucket.url}. Give the operator the one that the"
            " bucket was written with. Nothing there is changed meanwhile."
        )

    def _wrapped(self, area: str) -> defaultdict[str, dict[str, str]]:
        """Return the paths, by the id of the key and then of the root key."""
        wrapped: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for entry in self._bucket.entries(layout.path(area, layout.KEYS)):
            id, _, root = entry.path.rpartition("/")[2].partition("-")
            wrapped[id][root] = entry.path
        return wrapped

    def _wrap(self, area: str, id: str, key: bytes, roots: list[str]) -> None:
        for root in roots:
            path = layout.path(area, layout.KEYS, f"{id}-{root}")
            self._bucket.put(path, Sealer(self.roots[root], path).seal(key))

    def _unwrap(self, paths: dict[str, str]) -> bytes | None:
        """None if any copy that should open does not, so that no good one is then removed."""
        try:
            keys = [
                Sealer(self.roots[root], path).open(self._bucket.get(path), KEY_BYTES)
                for root, path in paths.items()
                if root in self.roots
            ]
        except DamageError:
            return None
        return next(iter(keys), None)
