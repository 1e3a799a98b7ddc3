"""How much CPU, memory and disk a sandbox counts for."""

from emberbox_api.machine import EffectiveResources, Resources
from emberbox_api.sandbox import Sandbox
from emberbox_api.sizes import to_mib
from emberbox_node.wire import RequestedSize, Size


def requested_size(sandbox: Sandbox) -> RequestedSize:
    resources = sandbox.spec.resources or Resources()
    return RequestedSize(
        cpu=resources.cpu,
        memory_mib=to_mib(resources.memory) if resources.memory else None,
        disk_mib=to_mib(resources.disk) if resources.disk else None,
    )


def largest_size(sandbox: Sandbox, resources: EffectiveResources | None) -> Size:
    """For each resource, the larger of what the sandbox has and what it would have after a cold boot or
    the rewind that is under way."""
    present = None
    if has := resources:
        present = Size(cpu=has.cpu, memory_mib=to_mib(has.memory), disk_mib=to_mib(has.disk))
    at_boot = requested_size(sandbox).at_boot(present, from_image=bool(sandbox.spec.source.image))
    sizes = [at_boot, present or at_boot]
    if sandbox.status.rewind and (target := sandbox.status.rewind.resources):
        sizes.append(Size(cpu=target.cpu, memory_mib=to_mib(target.memory), disk_mib=to_mib(target.disk)))
    return Size(**{name: max(getattr(size, name) for size in sizes) for name in Size.model_fields})


def clones_mib(sandbox: Sandbox, resources: EffectiveResources | None) -> int:
    """The size of its private clones, or of those that the rewind that is under way brings, if larger.

    A volume that it holds is charged as that SandboxVolume."""
    own = {each.name for each in sandbox.spec.volumes or ()}
    return max(
        sum(to_mib(each.size) for each in (has and has.volumes) or () if each.private or each.name not in own)
        for has in (resources, sandbox.status.rewind and sandbox.status.rewind.resources)
    )
