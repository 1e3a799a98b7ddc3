"""What VMs use now, for `kubectl sandbox top`."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from emberbox_agent.lifecycle.node import Node
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.store.usage import allocated
from emberbox_api.usage import NamespaceUsage, NodeUsage, SandboxUsage

_WINDOW_SECONDS = 1


async def of_namespace(node: Node, namespace: str) -> NamespaceUsage:
    return NamespaceUsage(
        sandboxes=await _measure([each for each in node.sandboxes if each.namespace == namespace])
    )


async def of_node(node: Node) -> NodeUsage:
    used = await _measure(list(node.sandboxes))
    claims, total = [each.claimed for each in node.sandboxes if each.claimed], node.capacity.total
    return NodeUsage(
        milli_cpu=sum(each.milli_cpu for each in used),
        memory_bytes=sum(each.memory_bytes for each in used),
        vms=len(used),
        warm_guests=len(node.deps.warm.waiting),
        claimed_cpu=sum(each.cpu for each in claims),
        total_cpu=total.cpu,
        claimed_memory_mib=sum(each.memory_mib for each in claims),
        total_memory_mib=total.memory_mib,
        free_store_bytes=node.deps.store.free_bytes(),
    )


async def _measure(sandboxes: Sequence[SandboxWorker]) -> list[SandboxUsage]:
    """A VM that ends meanwhile is left out."""
    before, began, used = {}, time.monotonic(), []
    for sandbox in sandboxes:
        with suppress(OSError):
            if sandbox.vm:
                before[sandbox] = sandbox.vm.jail, sandbox.vm.jail.usage()[0]
    await asyncio.sleep(_WINDOW_SECONDS)
    for sandbox, (jail, earlier) in before.items():
        with suppress(OSError):
            seconds, memory = jail.usage()
            milli_cpu = round(1000 * (seconds - earlier) / (time.monotonic() - began))
            disk = sum(map(allocated, sandbox.drives.values()))
            used.append(
                SandboxUsage(uid=sandbox.uid, milli_cpu=milli_cpu, memory_bytes=memory, disk_bytes=disk)
            )
    return used
