"""Keeps a guard pod on a node for as long as the node has anything. `agents/guards.py` says why."""

from datetime import UTC, datetime, timedelta

from emberbox_api.kube import Json
from emberbox_api.names import FINALIZER
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.runtime.keys import namespace_key, node_key
from emberbox_operator.scheduling.placement import NodeInfo

_REPLACE_AFTER = timedelta(minutes=1)
"""A kubelet that is shutting down fails each new pod at once."""


async def keep_guard(ctx: Context, name: str) -> None:
    if ctx.guards.pods is None:
        ctx.queue.add_within(node_key(name), 1)
        return
    pod, agent = ctx.guards.pods.get(name), ctx.nodes.agents.get(name)
    is_occupied = bool(agent and agent.inventory.is_occupied)
    if not pod:
        if is_occupied and (namespace := ctx.cache.get(namespace_key(ctx.options.namespace))):
            await ctx.guards.create(name, namespace)
    # A node that does not answer may have anything, so its drain must wait.
    elif (
        (agent and agent.up and not is_occupied)
        or not await ctx.nodes.exists(name)
        or await _is_spent(ctx, name, pod)
    ):
        await ctx.guards.remove(pod)


async def _is_spent(ctx: Context, name: str, pod: Json) -> bool:
    """Whether it must make way for a new one, since no later drain would notice it."""
    metadata = pod["metadata"]
    if FINALIZER not in metadata.get("finalizers", ()):
        return True
    if not ctx.guards.is_evicted(name):
        age = datetime.now(UTC) - datetime.fromisoformat(metadata["creationTimestamp"])
        return pod["status"].get("phase") in ("Failed", "Succeeded") and age > _REPLACE_AFTER
    if ctx.is_draining(name):
        return False
    # The eviction may have reached us before the cordon.
    node = await ctx.kube.find(f"/api/v1/nodes/{name}")
    return not (node and NodeInfo.of(node).is_closing)
