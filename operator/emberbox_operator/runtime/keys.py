"""Keys name what can be reconciled, and what a reconcile can subscribe to."""

from typing import NamedTuple

from emberbox_api.checkpoint import Checkpoint
from emberbox_api.kube import Json
from emberbox_api.names import ORPHAN_KIND, Kind
from emberbox_api.sandbox import Sandbox
from emberbox_api.sandbox_set import SandboxSet
from emberbox_api.volume import SandboxVolume
from emberbox_node.wire import Observed, ObservedSandbox

NODE = "Node"
NAMESPACE = "Namespace"
UNCLAIMED = "Unclaimed"
IMAGES = "Images"

Resource = Sandbox | Checkpoint | SandboxSet | SandboxVolume


class Key(NamedTuple):
    kind: str
    namespace: str
    name: str

    def __str__(self) -> str:
        return "/".join(part for part in self if part)


def key_of(obj: Resource) -> Key:
    return Key(obj.kind, obj.metadata.namespace, obj.metadata.name)


def key_of_body(body: Json) -> Key:
    return Key(body["kind"], body["metadata"].get("namespace", ""), body["metadata"]["name"])


def key_of_report(observed: Observed) -> Key:
    kind = Kind.SANDBOX if isinstance(observed, ObservedSandbox) else Kind.CHECKPOINT
    return Key(kind, observed.namespace, observed.name)


def node_key(name: str) -> Key:
    return Key(NODE, "", name)


def images_key(node: str) -> Key:
    return Key(IMAGES, "", node)


def namespace_key(name: str) -> Key:
    return Key(NAMESPACE, "", name)


def unclaimed_key(node: str, uid: str) -> Key:
    """Something that a node has reported, and that may have no object."""
    return Key(UNCLAIMED, node, uid)


def orphan_key(namespace: str, uid: str) -> Key:
    return Key(ORPHAN_KIND, namespace, uid)


def data_key(key: Key) -> Key:
    """Notified when a node or the bucket gains, changes or loses data under this object's name."""
    return key._replace(kind=f"DataOf{key.kind}")


def quota_key(namespace: str) -> Key:
    """Notified when some of the namespace's quota is freed."""
    return Key("Quota", namespace, "")


ANY_NODE = node_key("*")
"""Notified when any node changes or gains room."""
BUCKET = Key("Bucket", "", "")
"""Notified when the bucket has been read, or its health changes."""
