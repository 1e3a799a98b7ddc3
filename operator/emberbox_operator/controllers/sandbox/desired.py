"""Turns a Sandbox into the desired state that its agent is sent."""

from emberbox_api.checkpoint import Template
from emberbox_api.durations import to_timedelta
from emberbox_api.names import INDEX_LABEL
from emberbox_api.sandbox import Sandbox, State
from emberbox_api.sizes import to_mib
from emberbox_api.workload import GuestSpec
from emberbox_node.wire import Desired, DesiredSandbox
from emberbox_operator.controllers.common.desired import common_state
from emberbox_operator.controllers.common.inheritance import desired_network
from emberbox_operator.controllers.common.objects import Placed
from emberbox_operator.scheduling.sizes import requested_size


def desired_state(sandbox: Sandbox, parent: Placed | None, template: Template | None) -> Desired:
    """`parent` is the source while the agent still needs it, and `template` is what a builder builds."""
    spec, hold, index = sandbox.spec, sandbox.status.hold, sandbox.metadata.labels.get(INDEX_LABEL, "")
    guest = {name: getattr(spec, name) for name in GuestSpec.model_fields}
    size = requested_size(sandbox)
    if capped_at := sandbox.status.disk_capped_at:
        size = size.model_copy(update={"disk_mib": to_mib(capped_at)})
    return DesiredSandbox(
        **dict(common_state(sandbox, parent, spec.source.image)),
        state=State.STOPPED if hold and hold.state is State.STOPPED else spec.state,
        size=size,
        on_memory_loss=spec.on_memory_loss,
        guest=GuestSpec(**guest | {"network": desired_network(sandbox)}),
        has_pull_secrets=bool(spec.image_pull_secrets),
        hold=hold,
        idle_seconds=to_timedelta(spec.ttl.idle).total_seconds() if spec.ttl and spec.ttl.idle else None,
        index=int(index) if index.isdecimal() else 0,
        setup=(template.setup or []) if template else None,
        setup_egress=template.setup_egress.resolved() if template and template.setup_egress else None,
    )
