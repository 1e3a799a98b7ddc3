"""Which guests' memory depends on this host, for an administrator who is about to change it."""

import asyncio

from emberbox_agent.lifecycle.node import Node
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_api.maintenance import HeldMemory, PreflightReport
from emberbox_node.bucket.client import Bucket, BucketError

_PROBE_SECONDS = 10


async def report(node: Node) -> PreflightReport:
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
        bucket=bucket.url if (bucket := node.deps.bucket) else None,
        bucket_problem=await _why_unusable(bucket) if bucket else None,
    )


async def _why_unusable(bucket: Bucket) -> str | None:
    try:
        await asyncio.wait_for(asyncio.to_thread(bucket.probe), _PROBE_SECONDS)
    except BucketError as error:
        return str(error)
    except TimeoutError:
        return f"The bucket {bucket.url} has not taken a write within {_PROBE_SECONDS} s."
    return None
