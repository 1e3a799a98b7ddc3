"""Reads Sandboxes and Checkpoints alike, where the two kinds keep the same fact in different fields."""

import uuid
from typing import TypeGuard

from emberbox_api.checkpoint import Checkpoint
from emberbox_api.kube import Json
from emberbox_api.names import Kind
from emberbox_api.sandbox import Sandbox
from emberbox_api.schema import NAME_LIMIT
from emberbox_operator.runtime.keys import Key

Placed = Sandbox | Checkpoint


def parse(body: Json) -> Placed:
    return (Sandbox if body["kind"] == Kind.SANDBOX else Checkpoint).model_validate(body)


def node_of(obj: Placed) -> str | None:
    return obj.status.node_name if isinstance(obj, Sandbox) else next(iter(obj.status.nodes or ()), None)


def uid_on_node(obj: Placed) -> str:
    """The UID that agents know. Each build of a template has its own, since agents remember deletions."""
    rebuilds = obj.status.rebuilds if isinstance(obj, Checkpoint) else None
    return str(uuid.uuid5(uuid.UUID(obj.metadata.uid), str(rebuilds))) if rebuilds else obj.metadata.uid


def has_data(obj: Placed) -> bool:
    """Whether the status shows that a node has pulled, copied or captured the object's content."""
    return bool(obj.status.image_digest if isinstance(obj, Sandbox) else obj.status.digests)


def revision_of(obj: Placed) -> int:
    """The number that orders what an agent is told: it rises with the spec, and with each change of hold."""
    hold_changes = obj.status.hold_changes if isinstance(obj, Sandbox) else None
    return obj.metadata.generation + (hold_changes or 0) + (obj.status.revision_offset or 0)


def extensions_of(obj: Placed) -> int:
    return (obj.status.extensions or 0) if isinstance(obj, Sandbox) else 0


def is_template(obj: Placed) -> TypeGuard[Checkpoint]:
    return isinstance(obj, Checkpoint) and obj.spec.source.template is not None


def builder_key(template: Checkpoint) -> Key:
    """The Sandbox in which a template is built."""
    suffix = f"-build-{uid_on_node(template)[:8]}"
    stem = template.metadata.name[: NAME_LIMIT - len(suffix)].rstrip(".")
    return Key(Kind.SANDBOX, template.metadata.namespace, stem + suffix)
