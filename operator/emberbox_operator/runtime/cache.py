"""The operator's copy of the API server's objects, and who is reconciled when one of them changes."""

from collections import defaultdict
from collections.abc import Callable

from emberbox_api.kube import Json
from emberbox_api.names import Kind
from emberbox_operator.runtime.index import Index, controller_of, owner_of, version_of
from emberbox_operator.runtime.keys import Key, key_of_body


class Cache:
    """Reads the index, and adds our own writes and deletions until the watch has caught up with them."""

    def __init__(self, index: Index, enqueue: Callable[[Key], None]) -> None:
        self.index = index
        self._enqueue = enqueue
        self._written: dict[Key, Json] = {}
        self._deleted: dict[Key, int] = {}
        self._subscribers: defaultdict[Key, set[Key]] = defaultdict(set)
        self._subscriptions: defaultdict[Key, set[Key]] = defaultdict(set)

    def get(self, key: Key) -> Json | None:
        indexed = max(self.index.named(key), key=version_of, default=None)
        if indexed and version_of(indexed) <= self._deleted.get(key, -1):
            return None
        self._deleted.pop(key, None)
        written = self._written.get(key)
        if indexed and written and version_of(written) > version_of(indexed):
            return written
        self._written.pop(key, None)
        return indexed

    def all_of(self, kind: Kind, namespace: str | None = None) -> list[Json]:
        keys = (key for key in self.index.names() if key.kind == kind and namespace in (None, key.namespace))
        return [body for key in keys if (body := self.get(key))]

    def owned_by(self, uid: str, kind: str) -> dict[str, Json]:
        """Return the objects of that kind whose controller has the UID, by name."""
        keys = (key for key in self.index.owned_by(uid) if key.kind == kind)
        return {key.name: body for key in keys if (body := self.get(key)) and owner_of(body) == uid}

    def record_write(self, key: Key, body: Json) -> None:
        self._written[key] = body

    def record_deletion(self, key: Key, version: int) -> None:
        body = self.get(key)
        self._deleted[key] = version
        if body:
            self.enqueue_affected(body)

    def enqueue_affected(self, body: Json) -> None:
        """Enqueue an object that has changed, its subscribers and its controller."""
        key = key_of_body(body)
        self._enqueue(key)
        self.notify(key)
        if (controller := controller_of(body)) and controller["kind"] in list(Kind):
            self._enqueue(Key(controller["kind"], key.namespace, controller["name"]))

    def subscribe(self, subscriber: Key, to: Key) -> None:
        """Enqueue `subscriber` when `to` changes. This lasts until its next reconcile begins."""
        self._subscribers[to].add(subscriber)
        self._subscriptions[subscriber].add(to)

    def unsubscribe(self, subscriber: Key) -> None:
        for key in self._subscriptions.pop(subscriber, ()):
            self._subscribers[key].remove(subscriber)
            if not self._subscribers[key]:
                del self._subscribers[key]

    def has_subscribers(self, key: Key) -> bool:
        return key in self._subscribers

    def notify(self, key: Key) -> None:
        for subscriber in self._subscribers.get(key, ()):
            self._enqueue(subscriber)
