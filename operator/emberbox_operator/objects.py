"""Reading Sandboxes and Checkpoints alike, and turning them into what an agent is asked for."""

import hashlib
import json
import uuid
from typing import TypeGuard

from emberbox_api.checkpoint import Checkpoint, CheckpointPhase, Template
from emberbox_api.durations import to_timedelta
from emberbox_api.kube import Json
from emberbox_api.machine import EffectiveResources, Resources
from emberbox_api.names import INDEX_LABEL, Kind
from emberbox_api.network import CLOSED, ENTRY_LIMIT, OPEN, Egress, Network
from emberbox_api.sandbox import Lineage, Parent, Phase, Sandbox, State
from emberbox_api.sandbox_set import SandboxSet
from emberbox_api.schema import NAME_LIMIT
from emberbox_api.sizes import to_mib
from emberbox_api.workload import GuestSpec
from emberbox_node.wire import Desired, DesiredSandbox, Observed, RequestedSize, Size, Source, Stamp
from emberbox_operator.runtime.index import Key

Object = Sandbox | Checkpoint


def parse(body: Json) -> Object:
    return (Sandbox if body["kind"] == Kind.SANDBOX else Checkpoint).model_validate(body)


def key_of(obj: Object | SandboxSet) -> Key:
    return Key(obj.kind, obj.metadata.namespace, obj.metadata.name)


def node_of(obj: Object) -> str | None:
    return obj.status.node_name if isinstance(obj, Sandbox) else next(iter(obj.status.nodes or ()), None)


def is_template(obj: Object) -> TypeGuard[Checkpoint]:
    return isinstance(obj, Checkpoint) and obj.spec.source.template is not None


def resident_id(obj: Object) -> str:
    """What its node knows it by. Each build of a template has its own, since a node remembers deletions."""
    rebuilds = obj.status.rebuilds if isinstance(obj, Checkpoint) else None
    return str(uuid.uuid5(uuid.UUID(obj.metadata.uid), str(rebuilds))) if rebuilds else obj.metadata.uid


def revision_of(obj: Object) -> int:
    hold_changes = obj.status.hold_changes if isinstance(obj, Sandbox) else None
    return obj.metadata.generation + (hold_changes or 0) + (obj.status.revision_offset or 0)


def extensions_of(obj: Object) -> int:
    return (obj.status.extensions or 0) if isinstance(obj, Sandbox) else 0


def digest(content: Json) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def spec_digest(obj: Object) -> str:
    """Without defaults, so that a release that adds a field changes no digest."""
    return digest(obj.spec.model_dump(mode="json", exclude_defaults=True))


def builder_key(template: Checkpoint) -> Key:
    suffix = f"-build-{resident_id(template)[:8]}"
    stem = template.metadata.name[: NAME_LIMIT - len(suffix)].rstrip(".")
    return Key(Kind.SANDBOX, template.metadata.namespace, stem + suffix)


def source_key(obj: Object) -> Key | None:
    """None for a sandbox that starts from an image."""
    if is_template(obj):
        return builder_key(obj)
    if obj.spec.source.sandbox:
        return Key(Kind.SANDBOX, obj.metadata.namespace, obj.spec.source.sandbox)
    if isinstance(obj, Sandbox) and obj.spec.source.checkpoint:
        return Key(Kind.CHECKPOINT, obj.metadata.namespace, obj.spec.source.checkpoint)
    return None


def can_be_copied(obj: Object) -> bool:
    if isinstance(obj, Checkpoint):
        return obj.status.phase is CheckpointPhase.READY
    return obj.status.phase in (Phase.RUNNING, Phase.PAUSING, Phase.PAUSED, Phase.RESUMING)


def lineage_from(parent: Object) -> Lineage:
    return Lineage(
        parent=Parent(kind=parent.kind, name=parent.metadata.name, uid=parent.metadata.uid),
        sandbox=parent.metadata.name if isinstance(parent, Sandbox) else parent.spec.source.sandbox,
        egress=parent.status.network.egress if parent.status.network else None,
    )


def own_egress(sandbox: Sandbox) -> Egress | None:
    """The spec's rules laid over the source's. None if the spec has none."""
    network, lineage = sandbox.spec.network, sandbox.status.lineage
    inherited = lineage.egress if lineage else None
    return network.egress.resolved(inherited) if network and network.egress else None


def is_too_long(egress: Egress | None) -> bool:
    return bool(egress and max(len(egress.allow_out or ()), len(egress.deny_out or ())) > ENTRY_LIMIT)


def _network(sandbox: Sandbox) -> Network | None:
    egress, network = own_egress(sandbox), sandbox.spec.network
    return network and network.model_copy(update={"egress": CLOSED if is_too_long(egress) else egress})


def has_network_pending(obj: Object) -> bool:
    """Whether its node has yet to take up a change, which a copy must inherit."""
    if not isinstance(obj, Sandbox) or not (present := obj.status.network):
        return False
    inherited = (obj.status.lineage.egress or present.egress) if obj.status.lineage else OPEN
    return (_network(obj) or Network()).over(Network(egress=inherited, ingress=present.ingress)) != present


def has_had_content(obj: Object) -> bool:
    return bool(obj.status.image_digest if isinstance(obj, Sandbox) else obj.status.digests)


def largest_size(sandbox: Sandbox, resources: EffectiveResources | None) -> Size:
    """Of what it has, and what it would have after a cold boot."""
    present = None
    if resources:
        present = Size(
            cpu=resources.cpu, memory_mib=to_mib(resources.memory), disk_mib=to_mib(resources.disk)
        )
    at_boot = requested_size(sandbox).at_boot(present, from_image=bool(sandbox.spec.source.image))
    sizes = [at_boot, present or at_boot]
    return Size(**{name: max(getattr(size, name) for size in sizes) for name in Size.model_fields})


def requested_size(sandbox: Sandbox) -> RequestedSize:
    resources = sandbox.spec.resources or Resources()
    return RequestedSize(
        cpu=resources.cpu,
        memory_mib=to_mib(resources.memory) if resources.memory else None,
        disk_mib=to_mib(resources.disk) if resources.disk else None,
    )


def desired_state(obj: Object, parent: Object | None, builds: Template | None = None) -> Desired:
    """`parent` is the source, for as long as the node still needs it."""
    desired = Desired(
        uid=resident_id(obj),
        namespace=obj.metadata.namespace,
        name=obj.metadata.name,
        revision=revision_of(obj),
        source=Source(
            image=obj.spec.source.image if isinstance(obj, Sandbox) else None,
            sandbox=parent.metadata.uid if isinstance(parent, Sandbox) else None,
            checkpoint=resident_id(parent) if isinstance(parent, Checkpoint) else None,
        ),
    )
    if isinstance(obj, Sandbox):
        desired = _desired_sandbox(desired, obj, builds)
    stamp = Stamp(
        generation=obj.metadata.generation,
        spec=spec_digest(obj),
        extensions=extensions_of(obj),
        request=digest(desired.to_json() | {"source": None}),
    )
    return desired.model_copy(update={"stamp": stamp})


def _desired_sandbox(common: Desired, sandbox: Sandbox, builds: Template | None) -> DesiredSandbox:
    spec, hold, index = sandbox.spec, sandbox.status.hold, sandbox.metadata.labels.get(INDEX_LABEL, "")
    guest = {name: getattr(spec, name) for name in GuestSpec.model_fields} | {"network": _network(sandbox)}
    size = requested_size(sandbox)
    if capped_at := sandbox.status.disk_capped_at:
        size = size.model_copy(update={"disk_mib": to_mib(capped_at)})
    return DesiredSandbox(
        **dict(common),
        state=State.STOPPED if hold and hold.state is State.STOPPED else spec.state,
        size=size,
        on_memory_loss=spec.on_memory_loss,
        guest=GuestSpec(**guest),
        has_pull_secrets=bool(spec.image_pull_secrets),
        hold=hold,
        idle_seconds=to_timedelta(spec.ttl.idle).total_seconds() if spec.ttl and spec.ttl.idle else None,
        index=int(index) if index.isdecimal() else 0,
        setup=(builds.setup or []) if builds else None,
        setup_egress=builds.setup_egress.resolved() if builds and builds.setup_egress else None,
    )


def has_reached_node(desired: Desired, observed: Observed, keeps_stamps: bool) -> bool:
    same_source = observed.has_content or observed.source == desired.source
    same_content = observed.stamp == desired.stamp or not keeps_stamps
    return observed.revision == desired.revision and same_content and same_source and not observed.orphaned
