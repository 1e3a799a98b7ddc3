"""The watched objects, by name and by owner.

kopf's own index wakes every waiting object for each one that it adds, so 10,000 take it minutes.
"""

from collections import defaultdict
from collections.abc import Iterable

from emberbox_api.kube import Json
from emberbox_operator.runtime.keys import Key, key_of_body


def owner_of(body: Json) -> str | None:
    """Return the UID of the object's controller."""
    return controller["uid"] if (controller := controller_of(body)) else None


def controller_of(body: Json) -> Json | None:
    return next(
        (each for each in body["metadata"].get("ownerReferences", ()) if each.get("controller")), None
    )


class Index:
    """Events come in order only for each UID, so a name can stand for several objects."""

    def __init__(self) -> None:
        self._bodies: defaultdict[Key, dict[str, Json]] = defaultdict(dict)
        self._owned: defaultdict[str | None, dict[str, Key]] = defaultdict(dict)

    def put(self, body: Json) -> None:
        self.remove(body)
        key, uid = key_of_body(body), body["metadata"]["uid"]
        self._bodies[key][uid] = body
        self._owned[owner_of(body)][uid] = key

    def remove(self, body: Json) -> None:
        key, uid = key_of_body(body), body["metadata"]["uid"]
        if known := self._bodies[key].pop(uid, None):
            del self._owned[owner := owner_of(known)][uid]
            if not self._owned[owner]:
                del self._owned[owner]
        if not self._bodies[key]:
            del self._bodies[key]

    def names(self) -> list[Key]:
        return list(self._bodies)

    def uids(self) -> set[str]:
        return {uid for bodies in self._bodies.values() for uid in bodies}

    def of_kind(self, kind: str) -> dict[str, Json]:
        """Return the objects of that kind, by UID."""
        return {
            uid: body for key, each in self._bodies.items() if key.kind == kind for uid, body in each.items()
        }

    def named(self, key: Key) -> Iterable[Json]:
        return self._bodies.get(key, {}).values()

    def owned_by(self, uid: str) -> set[Key]:
        return set(self._owned.get(uid, {}).values())
