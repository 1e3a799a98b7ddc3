"""The watched objects, by name and by owner.

kopf's own index wakes every waiting object for each one that it adds, so 10,000 take it minutes.
"""

from collections import defaultdict

from emberbox_api.kube import Json
from emberbox_operator.runtime.keys import Key, key_of_body


def owner_of(body: Json) -> str | None:
    """Return the UID of the object's controller."""
    return controller["uid"] if (controller := controller_of(body)) else None


def controller_of(body: Json) -> Json | None:
    return next(
        (each for each in body["metadata"].get("ownerReferences", ()) if each.get("controller")), None
    )


def version_of(body: Json) -> int:
    return int(body["metadata"]["resourceVersion"])


class Index:
    """Events come in order only for each UID, so a name can stand for several objects."""

    def __init__(self) -> None:
        self._bodies: dict[str, Json] = {}
        self._named: dict[Key, tuple[str, ...]] = {}
        self._owned: defaultdict[str, dict[str, Key]] = defaultdict(dict)

    def put(self, body: Json) -> None:
        self.remove(body)
        key, uid = key_of_body(body), body["metadata"]["uid"]
        self._bodies[uid], self._named[key] = body, (*self._named.get(key, ()), uid)
        if owner := owner_of(body):
            self._owned[owner][uid] = key

    def remove(self, body: Json) -> None:
        if not (known := self._bodies.pop(uid := body["metadata"]["uid"], None)):
            return
        key = key_of_body(known)
        if others := tuple(each for each in self._named.pop(key) if each != uid):
            self._named[key] = others
        if owner := owner_of(known):
            del self._owned[owner][uid]
            if not self._owned[owner]:
                del self._owned[owner]

    def get(self, uid: str) -> Json | None:
        return self._bodies.get(uid)

    def version(self, uid: str) -> int:
        return version_of(body) if (body := self._bodies.get(uid)) else -1

    def names(self) -> list[Key]:
        return list(self._named)

    def uids(self, kind: str) -> set[str]:
        return {uid for key, uids in self._named.items() if key.kind == kind for uid in uids}

    def named(self, key: Key) -> list[Json]:
        return [self._bodies[uid] for uid in self._named.get(key, ())]

    def owned_by(self, uid: str) -> set[Key]:
        return set(self._owned.get(uid, {}).values())
