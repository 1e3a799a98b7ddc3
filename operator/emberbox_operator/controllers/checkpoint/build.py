"""How a template is built in its builder, a Sandbox that the Checkpoint owns. All of it is pure.

The builder is placed, charged and timed like any other sandbox. Its state is Paused, so it boots, is set up,
waits for its probe and pauses. The Checkpoint then captures it as it would any paused sandbox.
"""

from emberbox_api.checkpoint import TRY_AGAIN, Checkpoint, Template
from emberbox_api.kube import Json
from emberbox_api.sandbox import Sandbox, State
from emberbox_api.status import ConditionType, Reason
from emberbox_node.wire import ObservedCheckpoint
from emberbox_operator.controllers.common.conditions import WARNING_REASONS
from emberbox_operator.controllers.common.objects import builder_key
from emberbox_operator.runtime.errors import StallError, WaitError

VM_WAS_LOST = "its builder's VM was lost"
_LOST_VM_LIMIT = 3
"""A node may restart during a build. But a build may also power its own VM off, every time."""
_ONLY_IN_A_TEMPLATE = ("stages", "steps", "setup", "setup_egress", "wait_for")


class BuildFailedError(StallError):
    """The build is given up for good, and its builder is deleted."""


def builder_spec(template: Template) -> Json:
    spec = template.model_copy(update=dict.fromkeys(_ONLY_IN_A_TEMPLATE)).to_json()
    image, timeout = spec.pop("image"), spec.pop("timeout")
    return spec | {"source": {"image": image}, "ttl": {"duration": timeout}, "state": State.PAUSED}


def require_built(checkpoint: Checkpoint, builder: Sandbox) -> None:
    """Raise an error that says how the build is going, unless the builder has paused."""
    if not (ready := builder.status.condition(ConditionType.READY)):
        raise building(checkpoint)
    if ready.status == "True" and ready.reason == State.PAUSED:
        return
    if builder.status.holds(ConditionType.STALLED):
        raise BuildFailedError(ready.reason, f"{ready.message}\n{TRY_AGAIN}")
    if (deadline := builder.status.deadline) and deadline.expired_at:
        last = checkpoint.status.condition(ConditionType.READY)
        message = f"The build did not finish in time. Its last status was: {last.message if last else ''}"
        raise BuildFailedError(Reason.BUILD_TIMED_OUT, f"{message}\n{TRY_AGAIN}")
    if ready.reason in WARNING_REASONS:
        raise WaitError(ready.reason, ready.message)
    raise building(checkpoint, ready.message)


def building(checkpoint: Checkpoint, progress: str = "") -> WaitError:
    name = builder_key(checkpoint).name
    if why := checkpoint.status.rebuilt_because:
        return WaitError(Reason.REBUILDING, f"Building it again in {name}, because {why}. {progress}".strip())
    return WaitError(Reason.BUILDING, f"Building it in {name}. {progress}".strip())


def why_builder_is_lost(checkpoint: Checkpoint, builder: Sandbox | None) -> str | None:
    """Say why a build that was under way must start over, in words that follow "because"."""
    if not builder:
        return "its builder was deleted"
    stalled = builder.status.condition(ConditionType.STALLED)
    is_lost = stalled and stalled.reason == Reason.VM_LOST
    return VM_WAS_LOST if is_lost and (checkpoint.status.lost_builds or 0) < _LOST_VM_LIMIT else None


def why_twin_is_unusable(checkpoint: Checkpoint, twin: Checkpoint | None) -> str | None:
    """With the same template and contents, whoever made this Checkpoint could have built the twin."""
    if not twin or twin.metadata.deletion_timestamp or not twin.status.digests:
        return "its twin is not there"
    is_same = (twin.spec.source, twin.spec.contents) == (checkpoint.spec.source, checkpoint.spec.contents)
    return None if is_same else "its twin has another template"


def why_capture_is_unusable(node: str, observed: ObservedCheckpoint | None) -> str | None:
    """Say why a template that was captured must be built again, in words that follow "because"."""
    if not observed:
        return f"its data is missing on {node}"
    return f"on {node}, {'; '.join(observed.differences)}" if observed.differences else None
