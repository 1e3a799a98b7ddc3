"""The operator's picture of the API server, and of who must look again when a part of it changes."""

from collections import defaultdict
from collections.abc import Callable

from emberbox_api.kube import Json
from emberbox_api.names import Kind
from emberbox_operator.runtime.index import Index, Key, controller_of, key_of_body, owner_of


def node_key(name: str) -> Key:
    return Key("Node", "", name)


def namespace_key(name: str) -> Key:
    return Key("Namespace", "", name)


ANY_NODE = node_key("*")
HELD = "Held"
"""The kind of a key that names a node and a UID on it, for which there may be no object."""


def _version(body: Json) -> int:
    return int(body["metadata"]["resourceVersion"])


class View:
    """The index, corrected: it can lag our own writes and deletions."""

    def __init__(self, enqueue: Callable[[Key], None]) -> None:
        self.index = Index()
        self._enqueue = enqueue
        self._written: dict[Key, Json] = {}
        self._gone: dict[Key, int] = {}
        self._readers: defaultdict[Key, set[Key]] = defaultdict(set)
        self._reads: defaultdict[Key, set[Key]] = defaultdict(set)

    def get(self, key: Key) -> Json | None:
        indexed = max(self.index.named(key), key=_version, default=None)
        if indexed and _version(indexed) <= self._gone.get(key, -1):
            return None
        self._gone.pop(key, None)
        written = self._written.get(key)
        if indexed and written and _version(written) > _version(indexed):
            return written
        self._written.pop(key, None)
        return indexed

    def all_of(self, kind: Kind) -> list[Json]:
        return [body for key in self.index.names() if key.kind == kind and (body := self.get(key))]

    def owned_by(self, uid: str, kind: str) -> dict[str, Json]:
        """By name."""
        keys = (key for key in self.index.owned_by(uid) if key.kind == kind)
        return {key.name: body for key in keys if (body := self.get(key)) and owner_of(body) == uid}

    def wrote(self, key: Key, body: Json) -> None:
        self._written[key] = body

    def found_gone(self, key: Key, version: int) -> None:
        body = self.get(key)
        self._gone[key] = version
        if body:
            self.touched(body)

    def touched(self, body: Json) -> None:
        """Have the object reconciled, and its controller, and all that depend on it."""
        key = key_of_body(body)
        self._enqueue(key)
        self.changed(key)
        if (controller := controller_of(body)) and controller["kind"] in list(Kind):
            self._enqueue(Key(controller["kind"], key.namespace, controller["name"]))

    def depend(self, reader: Key, on: Key) -> None:
        """Have `reader` reconciled when `on` changes, until its next reconcile begins."""
        self._readers[on].add(reader)
        self._reads[reader].add(on)

    def forget_dependencies(self, reader: Key) -> None:
        for key in self._reads.pop(reader, ()):
            self._readers[key].remove(reader)
            if not self._readers[key]:
                del self._readers[key]

    def changed(self, key: Key) -> None:
        for reader in self._readers.get(key, ()):
            self._enqueue(reader)
