"""Which guests' memory depends on this host, for an administrator who is about to change it."""

from emberbox_agent.lifecycle.node import Node
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_api.maintenance import HeldMemory, PreflightReport


def report(node: Node) -> PreflightReport:
    host, held = node.deps.host, []
    for worker in node.workers:
        if isinstance(worker, SandboxWorker) and worker.vm:
            needs = host.compatibility(worker.vm.record.runtime)
        elif worker.record.checkpoint and worker.record.checkpoint.summary.compatibility:
            needs = worker.record.checkpoint.summary.compatibility
        else:
            continue
        held.append(
            HeldMemory(
                kind=worker.kind,
                namespace=worker.namespace,
                name=worker.desired.name,
                phase=worker.observe().phase,
                firecracker=needs.firecracker,
                differences=host.differences(needs),
            )
        )
    return PreflightReport(
        host_kernel=host.kernel,
        node_class=host.classes[0],
        firecracker=node.deps.runtime.firecracker_version,
        held=held,
    )
