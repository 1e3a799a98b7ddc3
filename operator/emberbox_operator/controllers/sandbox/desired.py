"""Turns a Sandbox into the desired state that its agent is sent."""

from emberbox_api.checkpoint import Checkpoint, Contents
from emberbox_api.durations import to_timedelta
from emberbox_api.names import CANARY_ANNOTATION, INDEX_LABEL
from emberbox_api.sandbox import OnMemoryLoss, Sandbox, State
from emberbox_api.sizes import to_mib
from emberbox_api.workload import GuestSpec
from emberbox_node.wire import DesiredSandbox, Leaving, RequestedSize, Size, Source
from emberbox_operator.controllers.common.desired import common_state
from emberbox_operator.controllers.common.inheritance import desired_network
from emberbox_operator.controllers.common.objects import epoch_of, is_leaving, is_to_stop
from emberbox_operator.controllers.sandbox import rewind_plan
from emberbox_operator.scheduling.sizes import requested_size


def desired_state(sandbox: Sandbox, source: Source, built: Checkpoint | None) -> DesiredSandbox:
    """`source` is empty unless the agent still has to copy it, and `built` is what a builder builds."""
    template, leaving = built.spec.source.template if built else None, _leaving(sandbox)
    spec, hold, index = sandbox.spec, sandbox.status.hold, sandbox.metadata.labels.get(INDEX_LABEL, "")
    guest = {name: getattr(spec, name) for name in GuestSpec.model_fields}
    size = requested_size(sandbox)
    if capped_at := sandbox.status.disk_capped_at:
        size = size.model_copy(update={"disk_mib": to_mib(capped_at)})
    must_stop = is_to_stop(sandbox) or leaving is Leaving.WITHOUT_MEMORY
    # Rewinding is the operator's business. A deletion must get to the volumes whatever is in the way.
    is_deleted = bool(sandbox.metadata.deletion_timestamp)
    may_cold_boot = is_deleted or spec.on_memory_loss is OnMemoryLoss.COLD_BOOT
    return DesiredSandbox(
        **dict(common_state(sandbox, source.model_copy(update={"image": spec.source.image}))),
        state=State.STOPPED if must_stop else spec.state,
        size=size,
        on_memory_loss=OnMemoryLoss.COLD_BOOT if may_cold_boot else OnMemoryLoss.STALL,
        guest=GuestSpec(
            **guest | {"network": desired_network(sandbox), "credentials": sandbox.credentials or None}
        ),
        has_pull_secrets=bool(spec.image_pull_secrets),
        hold=None if is_deleted else hold,
        idle_seconds=to_timedelta(spec.ttl.idle).total_seconds() if spec.ttl and spec.ttl.idle else None,
        index=int(index) if index.isdecimal() else 0,
        setup=(template.setup or []) if template else None,
        setup_egress=template.setup_egress.resolved() if template and template.setup_egress else None,
        flushes=bool(built and built.spec.contents is Contents.DISK),
        leaving=leaving,
        any_class=is_canary(sandbox),
        point_seconds=to_timedelta(spec.history.every).total_seconds() if spec.history else None,
        rewind=rewind_plan.desired(sandbox),
        powered_off_at=sandbox.status.powered_off_at,
    )


def replica_state(sandbox: Sandbox, size: Size) -> DesiredSandbox:
    """What the node that a sandbox moves to is sent, until the sandbox is its own."""
    changes = {"replica": True, "epoch": epoch_of(sandbox) + 1, "size": RequestedSize(**dict(size))}
    return desired_state(sandbox, Source(), None).model_copy(update=changes | {"leaving": None})


def is_canary(sandbox: Sandbox) -> bool:
    return sandbox.metadata.annotations.get(CANARY_ANNOTATION) == "true"


def _leaving(sandbox: Sandbox) -> Leaving | None:
    if not (move := sandbox.status.move) or not is_leaving(sandbox):
        return None
    return Leaving.WITHOUT_MEMORY if move.discards_memory else Leaving.WITH_MEMORY
