"""The annotations that the operator keeps on a Node.

They are applied server-side, so one that an administrator has set too stays when we let go of it.
"""

from emberbox_api.kube import Json, Kube
from emberbox_api.names import IN_USE_ANNOTATION, MAINTENANCE_REACHED_ANNOTATION, Maintenance
from emberbox_api.sandbox import Phase
from emberbox_node.wire import ObservedSandbox
from emberbox_operator.agents.registry import Fleet
from emberbox_operator.runtime.cache import View, node_key
from emberbox_operator.runtime.writer import AS_OPERATOR

_OURS = (IN_USE_ANNOTATION, MAINTENANCE_REACHED_ANNOTATION)
_KEEP_THIS_NODE = ("cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt")


async def update(kube: Kube, view: View, fleet: Fleet, name: str) -> None:
    """A node that does not answer keeps what it has."""
    node, link = view.get(node_key(name)), fleet.existing_link(name)
    if not node or not link or not link.up:
        return
    present, wanted = node["metadata"].get("annotations", {}), {}
    if link.count or link.unreadable:
        # An administrator's own "false" stands.
        wanted = {key: "true" for key in _KEEP_THIS_NODE if present.get(key, "true") == "true"}
        wanted[IN_USE_ANNOTATION] = "true"
    if (maintenance := fleet.maintenance(name)) and all(
        _is_at_rest(each, maintenance) for each in link.observed.values() if isinstance(each, ObservedSandbox)
    ):
        wanted[MAINTENANCE_REACHED_ANNOTATION] = maintenance
    if any(present.get(key) != wanted.get(key) for key in (*_OURS, *wanted)):
        metadata: Json = {"name": name, "uid": node["metadata"]["uid"], "annotations": wanted}
        written = await kube.request(
            "PATCH",
            f"/api/v1/nodes/{name}{AS_OPERATOR}&force=true",
            {"apiVersion": "v1", "kind": "Node", "metadata": metadata},
            "application/apply-patch+yaml",
        )
        view.wrote(node_key(name), written)


def _is_at_rest(sandbox: ObservedSandbox, maintenance: Maintenance) -> bool:
    if sandbox.has_vm or sandbox.phase in (Phase.CREATING, Phase.RESUMING):
        return False
    has_memory = sandbox.has_content and sandbox.phase not in (Phase.STOPPED, Phase.FAILED)
    return maintenance is Maintenance.PAUSE or sandbox.orphaned or not has_memory
