"""Reconciles a Node: sends its agent the cluster's addresses, and keeps our annotations on it."""

from emberbox_api.kube import Json
from emberbox_api.names import IN_USE_ANNOTATION, MAINTENANCE_REACHED_ANNOTATION, Maintenance
from emberbox_api.sandbox import Phase
from emberbox_node.wire import ObservedSandbox
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.runtime.keys import Key
from emberbox_operator.runtime.writer import AS_OPERATOR
from emberbox_operator.scheduling.inventory import Inventory

_OURS = (IN_USE_ANNOTATION, MAINTENANCE_REACHED_ANNOTATION)
_NO_SCALE_DOWN = ("cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt")


async def reconcile(ctx: Context, key: Key) -> None:
    """A node whose agent is unreachable keeps the annotations that it has."""
    if not (agent := ctx.nodes.agents.get(key.name)) or not agent.up:
        return
    await agent.send_addresses()
    if not (node := ctx.cache.get(key)) or not agent.up:
        return
    present = node["metadata"].get("annotations", {})
    wanted = wanted_annotations(present, agent.inventory, ctx.nodes.maintenance(key.name))
    if any(present.get(name) != wanted.get(name) for name in (*_OURS, *wanted)):
        await _apply_annotations(ctx, key, node["metadata"]["uid"], wanted)


def wanted_annotations(present: Json, inventory: Inventory, maintenance: Maintenance | None) -> Json:
    wanted = {}
    if inventory.count or inventory.unreadable:
        # An administrator's own "false" stands.
        wanted = {name: "true" for name in _NO_SCALE_DOWN if present.get(name, "true") == "true"}
        wanted[IN_USE_ANNOTATION] = "true"
    if maintenance and all(_is_ready_for(maintenance, each) for each in inventory.sandboxes.values()):
        wanted[MAINTENANCE_REACHED_ANNOTATION] = maintenance
    return wanted


def _is_ready_for(maintenance: Maintenance, sandbox: ObservedSandbox) -> bool:
    if sandbox.has_vm or sandbox.phase in (Phase.CREATING, Phase.RESUMING):
        return False
    has_memory = sandbox.has_content and sandbox.phase not in (Phase.STOPPED, Phase.FAILED)
    return maintenance is Maintenance.PAUSE or sandbox.orphaned or not has_memory


async def _apply_annotations(ctx: Context, key: Key, uid: str, annotations: Json) -> None:
    """Apply them server-side, so that one which an administrator has also set stays when we drop it."""
    metadata = {"name": key.name, "uid": uid, "annotations": annotations}
    written = await ctx.kube.request(
        "PATCH",
        f"/api/v1/nodes/{key.name}{AS_OPERATOR}&force=true",
        {"apiVersion": "v1", "kind": key.kind, "metadata": metadata},
        "application/apply-patch+yaml",
    )
    ctx.cache.record_write(key, written)
