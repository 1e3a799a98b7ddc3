"""Reads Sandboxes and Checkpoints alike, where the two kinds keep the same fact in different fields."""

import uuid
from typing import TypeGuard

from emberbox_api.checkpoint import Checkpoint
from emberbox_api.durability import Durability
from emberbox_api.history import RewindStep
from emberbox_api.kube import Json
from emberbox_api.machine import EffectiveResources
from emberbox_api.move import MoveStep
from emberbox_api.names import TWIN_ANNOTATION, Kind
from emberbox_api.sandbox import Sandbox, State
from emberbox_api.schema import NAME_LIMIT
from emberbox_api.status import ConditionType
from emberbox_operator.runtime.keys import Key

Placed = Sandbox | Checkpoint


def parse(body: Json) -> Placed:
    return (Sandbox if body["kind"] == Kind.SANDBOX else Checkpoint).model_validate(body)


def node_of(obj: Placed) -> str | None:
    """The node that has the object. A Checkpoint can have replicas on others."""
    return obj.status.node_name if isinstance(obj, Sandbox) else next(iter(obj.status.nodes or ()), None)


def other_nodes_of(obj: Placed) -> list[str]:
    return (obj.status.nodes or [])[1:] if isinstance(obj, Checkpoint) else []


def uid_on_node(obj: Placed) -> str:
    """The UID that agents know. Each build of a template has its own, since agents remember deletions."""
    return _uid_of_build(obj.metadata.uid, obj.status.rebuilds if isinstance(obj, Checkpoint) else None)


def uid_in(body: Json) -> str:
    """As `uid_on_node`, without the cost of parsing."""
    return _uid_of_build(body["metadata"]["uid"], body["status"].get("rebuilds"))


def _uid_of_build(uid: str, rebuilds: int | None) -> str:
    return str(uuid.uuid5(uuid.UUID(uid), str(rebuilds))) if rebuilds else uid


def has_data(obj: Placed) -> bool:
    """Whether the status shows that a node has pulled, copied or captured the object's content."""
    return bool(obj.status.image_digest if isinstance(obj, Sandbox) else obj.status.digests)


def revision_of(obj: Placed) -> int:
    """The number that orders what an agent is told: it rises with the spec, the hold and each handover."""
    revision = obj.metadata.generation + (obj.status.revision_offset or 0)
    if isinstance(obj, Sandbox):
        revision += (obj.status.hold_changes or 0) + 2 * epoch_of(obj) + is_leaving(obj)
    return revision


def epoch_of(obj: Placed) -> int:
    return (obj.status.epoch or 0) if isinstance(obj, Sandbox) else 0


def is_leaving(sandbox: Sandbox) -> bool:
    return bool(sandbox.status.move and sandbox.status.move.step is MoveStep.HANDING_OVER)


def is_rewinding(sandbox: Sandbox) -> bool:
    return bool(sandbox.status.rewind and sandbox.status.rewind.step is RewindStep.REWINDING)


def starts_from_point(obj: Placed) -> bool:
    """Whether it has lost its node, and is made anew from a point of its history."""
    return isinstance(obj, Sandbox) and is_rewinding(obj) and not has_data(obj)


def resources_from(obj: Placed, parent: Placed | None) -> EffectiveResources | None:
    """What it has, or is about to get from its source. One that starts from a point keeps its volumes."""
    resources = (parent or obj).status.resources
    return resources.for_copy() if resources and parent and not starts_from_point(obj) else resources


def is_to_stop(sandbox: Sandbox) -> bool:
    """One that is being deleted gets a desired state only in order to save its volumes."""
    hold = sandbox.status.hold
    return State.STOPPED in (sandbox.spec.state, hold and hold.state) or bool(
        sandbox.metadata.deletion_timestamp
    )


def transit_uid(sandbox: Sandbox) -> str | None:
    """The UID of the pins that carry data for this sandbox, while it may need any.

    They carry its source's until it has been copied, and its own in the first pass of a move."""
    move = sandbox.status.move
    is_moving = move and move.step in (MoveStep.COPYING, MoveStep.HANDING_OVER)
    if has_data(sandbox) and not is_moving:
        return None
    return str(uuid.uuid5(uuid.UUID(sandbox.metadata.uid), f"{has_data(sandbox)} {epoch_of(sandbox)}"))


def is_builder(obj: Placed) -> bool:
    return bool(obj.metadata.controller and obj.metadata.controller.kind == Kind.CHECKPOINT)


def durability_of(obj: Placed) -> Durability | None:
    """None stands for the cluster's default."""
    return Durability.NODE if is_builder(obj) else obj.spec.durability or obj.status.inherited_durability


def is_arriving(obj: Placed) -> bool:
    """Whether its data is to come from the bucket or from a predecessor, and not from its source."""
    return bool(obj.status.parked or (obj.status.recovered_from and not has_data(obj)))


def has_uid(body: Json | None, uid: str) -> bool:
    return bool(body and uid_in(body) == uid)


def is_settled(body: Json) -> bool:
    """Whether its status says that it is as its spec asks."""
    metadata, status = body["metadata"], body["status"]
    conditions = {each["type"]: each["status"] for each in status.get("conditions", ())}
    is_seen = (
        status.get("observedGeneration") == metadata["generation"] and "deletionTimestamp" not in metadata
    )
    return (
        is_seen and conditions.get(ConditionType.READY) == "True" and ConditionType.MOVING not in conditions
    )


def extensions_of(obj: Placed) -> int:
    return (obj.status.extensions or 0) if isinstance(obj, Sandbox) else 0


def is_template(obj: Placed) -> TypeGuard[Checkpoint]:
    return isinstance(obj, Checkpoint) and obj.spec.source.template is not None


def twin_key(template: Checkpoint) -> Key | None:
    """The Checkpoint whose build it takes over, so that it can replace an older one under that one's name."""
    name = template.metadata.annotations.get(TWIN_ANNOTATION)
    return (
        Key(Kind.CHECKPOINT, template.metadata.namespace, name)
        if name and not template.status.rebuilds
        else None
    )


def builder_key(template: Checkpoint) -> Key:
    """The Sandbox in which a template is built."""
    suffix = f"-build-{uid_on_node(template)[:8]}"
    stem = template.metadata.name[: NAME_LIMIT - len(suffix)].rstrip(".")
    return Key(Kind.SANDBOX, template.metadata.namespace, stem + suffix)
