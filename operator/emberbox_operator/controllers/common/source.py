"""The source of a fork, a restore or a capture, and whether it can be copied now."""

from collections.abc import Iterator

from emberbox_api.checkpoint import Checkpoint, CheckpointPhase, Contents
from emberbox_api.history import PointCause
from emberbox_api.names import SOURCE_UID_ANNOTATION, Kind
from emberbox_api.sandbox import COPIED_CREDENTIALS, Phase, Sandbox, State
from emberbox_api.status import ConditionType, Reason
from emberbox_node.wire import ObservedCheckpoint
from emberbox_operator.controllers.common.inheritance import has_network_pending
from emberbox_operator.controllers.common.objects import (
    Placed,
    builder_key,
    has_data,
    is_template,
    node_of,
    starts_from_point,
    twin_key,
)
from emberbox_operator.runtime.errors import StallError, WaitError
from emberbox_operator.runtime.events import Event
from emberbox_operator.runtime.keys import Key

_WITH_MEMORY = (Phase.RUNNING, Phase.PAUSING, Phase.PAUSED, Phase.RESUMING)


def key_of(obj: Placed) -> Key | None:
    """Return the key of the object's source. None for a sandbox that starts from an image."""
    if is_template(obj):
        return twin_key(obj) or builder_key(obj)
    if isinstance(obj, Sandbox) and obj.status.rewind and starts_from_point(obj):
        return Key(Kind.CHECKPOINT, obj.metadata.namespace, obj.status.rewind.target)
    if obj.spec.source.sandbox:
        return Key(Kind.SANDBOX, obj.metadata.namespace, obj.spec.source.sandbox)
    if obj.spec.source.checkpoint:
        return Key(Kind.CHECKPOINT, obj.metadata.namespace, obj.spec.source.checkpoint)
    return None


def missing(key: Key) -> str:
    return f"There is no {key.kind} {key.name} in this namespace. Create it, and this will go on by itself."


def require_ready(copy: Placed, key: Key, parent: Placed | None) -> Placed:
    """Return `parent` if its object shows that it can be copied."""
    name = f"{key.kind} {key.name}"
    if parent and _is_up_to_the_node(copy, parent):
        return parent
    if not parent or parent.metadata.deletion_timestamp:
        raise WaitError(Reason.SOURCE_NOT_FOUND, missing(key))
    meant = None if starts_from_point(copy) else copy.metadata.annotations.get(SOURCE_UID_ANNOTATION)
    if meant not in (None, parent.metadata.uid):
        raise WaitError(
            Reason.SOURCE_NOT_FOUND,
            f"{name} was deleted, and another has its name."
            f" To copy that one, remove the annotation {SOURCE_UID_ANNOTATION}.",
        )
    if (
        isinstance(parent, Checkpoint)
        and parent.spec.volume
        and not (isinstance(copy, Checkpoint) and copy.spec.volume)
    ):
        raise StallError(
            Reason.VOLUME_UNUSABLE, f"{name} has only the volume {parent.spec.volume}. Mount that."
        )
    if parent.status.parked:
        ready = parent.status.condition(ConditionType.READY)
        why = f" {ready.message}" if ready and ready.status != "True" else ""
        error = StallError if parent.status.holds(ConditionType.STALLED) else WaitError
        raise error(Reason.SOURCE_NOT_READY, f"{name} is on its way from the bucket.{why}".strip())
    if needed := _awaited_phases(copy, parent):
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


def _is_up_to_the_node(copy: Placed, parent: Placed) -> bool:
    """A volume that is given back and the state before a rewind are taken when the source's node is ready."""
    is_special = isinstance(copy, Checkpoint) and (copy.spec.volume or copy.point_cause is PointCause.REWIND)
    return bool(is_special and isinstance(parent, Sandbox) and node_of(parent) and not parent.status.parked)


def _awaited_phases(copy: Placed, parent: Placed) -> str | None:
    """Name the phases in which the copy can be made, unless its source is in one."""
    phase = parent.status.phase
    if isinstance(parent, Checkpoint):
        return None if phase is CheckpointPhase.READY else "Ready"
    hold = parent.status.hold
    is_stopped = phase is Phase.STOPPED and State.STOPPED in (parent.spec.state, hold and hold.state)
    if isinstance(copy, Sandbox):
        return None if is_stopped or phase in _WITH_MEMORY else "Running, Paused or Stopped"
    if copy.spec.contents is Contents.DISK and not copy.spec.source.template:
        return None if is_stopped or phase is Phase.RUNNING else "Running or Stopped"
    return None if phase in _WITH_MEMORY else "Running or Paused"


def copied_events(before: Placed, after: Placed) -> Iterator[Event]:
    is_ours = starts_from_point(before) or (
        isinstance(after, Checkpoint) and (after.point_cause or after.spec.volume)
    )
    if has_data(after) and not (has_data(before) or is_ours or is_template(after)) and (key := key_of(after)):
        yield Event("Normal", "Copied", f"Copied from {key.kind} {key.name}. {COPIED_CREDENTIALS}")
