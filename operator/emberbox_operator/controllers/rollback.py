"""Noticing that the API server has gone back in time, as after a restore of etcd.

The node then has a later version of an object than the API server does. Acting on the older one could stop or
delete newer work, so the object stalls until a person overrules the node.
"""

from emberbox_api.deadline import expiry
from emberbox_api.names import OVERRULE_NODE_ANNOTATION
from emberbox_api.sandbox import Sandbox
from emberbox_api.status import PlacedStatus, Reason
from emberbox_node.wire import Observed
from emberbox_operator.objects import Object, digest, extensions_of, node_of, revision_of, spec_digest
from emberbox_operator.runtime.errors import BlockedError


def is_node_ahead(obj: Object, observed: Observed) -> bool:
    """Each counter is compared alone, since a rise in one could hide a fall in another."""
    if not (held := observed.stamp):
        return observed.revision > revision_of(obj)
    generation = obj.metadata.generation
    return (
        held.generation > generation
        or observed.revision - held.generation > revision_of(obj) - generation
        or held.extensions > extensions_of(obj)
        or (held.generation == generation and held.spec != spec_digest(obj))
    )


def next_status(obj: Object, observed: Observed) -> PlacedStatus:
    """Note that the node is ahead, or that it has been overruled. Later edits alone do not clear the note."""
    status, answer = obj.status, obj.metadata.annotations.get(OVERRULE_NODE_ANNOTATION)
    if status.node_ahead:
        return _overruling(obj, observed) if answer == status.node_ahead else status
    if not is_node_ahead(obj, observed):
        return status
    # It names what the node holds, so that an answer counts for this once.
    token = digest(observed.model_dump(mode="json", include={"revision", "stamp"}))[:8]
    return status if answer == token else status.model_copy(update={"node_ahead": token})


def stall(obj: Object, observed: Observed) -> BlockedError:
    about = obj.metadata
    return BlockedError(
        Reason.NODE_AHEAD,
        f"{node_of(obj)} has a later version of this {obj.kind} than the API server, which has probably been"
        f" restored from a backup. It is {observed.phase} there, and is left as it is. Make the spec say what"
        f" you want, and then run: kubectl -n {about.namespace} annotate --overwrite {obj.kind.lower()}"
        f" {about.name} {OVERRULE_NODE_ANNOTATION}={obj.status.node_ahead}",
        stalled=True,
    )


def _overruling(obj: Object, observed: Observed) -> PlacedStatus:
    offset = (obj.status.revision_offset or 0) + observed.revision
    changes: dict[str, object] = {"node_ahead": None, "revision_offset": offset}
    if isinstance(obj, Sandbox):
        clock = expiry.restart(obj)
        changes |= {"expires_at": clock.expires_at, "deadline": clock.deadline}
    return obj.status.model_copy(update=changes)
