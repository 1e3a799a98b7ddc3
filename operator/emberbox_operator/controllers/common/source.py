"""The source of a fork, a restore or a capture, and whether it can be copied now."""

from collections.abc import Iterator

from emberbox_api.checkpoint import CheckpointPhase
from emberbox_api.names import SOURCE_UID_ANNOTATION, Kind
from emberbox_api.sandbox import COPIED_CREDENTIALS, Phase, Sandbox
from emberbox_api.status import ConditionType, Reason
from emberbox_node.wire import ObservedCheckpoint
from emberbox_operator.controllers.common.inheritance import has_network_pending
from emberbox_operator.controllers.common.objects import Placed, builder_key, has_data, is_template, node_of
from emberbox_operator.runtime.errors import StallError, WaitError
from emberbox_operator.runtime.events import Event
from emberbox_operator.runtime.keys import Key

_COPYABLE = (Phase.RUNNING, Phase.PAUSING, Phase.PAUSED, Phase.RESUMING, CheckpointPhase.READY)


def key_of(obj: Placed) -> Key | None:
    """Return the key of the object's source. None for a sandbox that starts from an image."""
    if is_template(obj):
        return builder_key(obj)
    if obj.spec.source.sandbox:
        return Key(Kind.SANDBOX, obj.metadata.namespace, obj.spec.source.sandbox)
    if isinstance(obj, Sandbox) and obj.spec.source.checkpoint:
        return Key(Kind.CHECKPOINT, obj.metadata.namespace, obj.spec.source.checkpoint)
    return None


def missing(key: Key) -> str:
    return f"There is no {key.kind} {key.name} in this namespace. Create it, and this will go on by itself."


def require_ready(copy: Placed, key: Key, parent: Placed | None) -> Placed:
    """Return `parent` if its object shows that it can be copied."""
    name = f"{key.kind} {key.name}"
    if not parent or parent.metadata.deletion_timestamp:
        raise WaitError(Reason.SOURCE_NOT_FOUND, missing(key))
    if copy.metadata.annotations.get(SOURCE_UID_ANNOTATION) not in (None, parent.metadata.uid):
        raise WaitError(
            Reason.SOURCE_NOT_FOUND,
            f"{name} was deleted, and another has its name."
            f" To copy that one, remove the annotation {SOURCE_UID_ANNOTATION}.",
        )
    if parent.status.phase not in _COPYABLE:
        needed = "Running or Paused" if key.kind == Kind.SANDBOX else "Ready"
        message = f"{name} is {parent.status.phase or 'new'}. It will be copied once it is {needed}."
        error = StallError if parent.status.holds(ConditionType.STALLED) else WaitError
        raise error(Reason.SOURCE_NOT_READY, message)
    if isinstance(parent, Sandbox) and has_network_pending(parent):
        raise WaitError(Reason.SOURCE_NOT_READY, f"{name} is changing its network rules.")
    return parent


def require_restorable(template: Key, observed: ObservedCheckpoint | None) -> None:
    """Wait for a template that its node can no longer restore, since it is then built again."""
    if observed and observed.differences:
        raise WaitError(Reason.SOURCE_NOT_READY, f"Checkpoint {template.name} is about to be built again.")


def require_on_node(parent: Placed, node: str | None) -> None:
    """Stall a copy that has been placed on a node which does not have its source."""
    if node not in (None, node_of(parent)):
        raise StallError(
            Reason.SOURCE_ON_OTHER_NODE,
            f"{parent.kind} {parent.metadata.name} is now on another node."
            " Delete this object and apply it again.",
        )


def copied_events(before: Placed, after: Placed) -> Iterator[Event]:
    if has_data(after) and not has_data(before) and not is_template(after) and (key := key_of(after)):
        yield Event("Normal", "Copied", f"Copied from {key.kind} {key.name}. {COPIED_CREDENTIALS}")
