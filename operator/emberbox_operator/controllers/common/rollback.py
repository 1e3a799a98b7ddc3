"""Detects that the API server has gone back in time, as after a restore of etcd.

The node then has a later version of an object than the API server does. Acting on the older one could stop or
delete newer work, so the object stalls until a person overrules the node.
"""

from emberbox_api.deadline import expiry
from emberbox_api.names import OVERRULE_NODE_ANNOTATION
from emberbox_api.sandbox import Sandbox
from emberbox_api.status import PlacedStatus, Reason
from emberbox_node.wire import Observed
from emberbox_operator.bucket.heads import Head
from emberbox_operator.controllers.common.desired import digest, spec_digest
from emberbox_operator.controllers.common.objects import Placed, extensions_of, node_of, revision_of
from emberbox_operator.runtime.errors import StallError


def is_node_ahead(obj: Placed, observed: Observed | Head) -> bool:
    """Each counter is compared alone, since a rise in one could hide a fall in another."""
    if not (stamp := observed.stamp):
        return observed.revision > revision_of(obj)
    generation = obj.metadata.generation
    return (
        stamp.generation > generation
        or observed.revision - stamp.generation > revision_of(obj) - generation
        or stamp.extensions > extensions_of(obj)
        or (stamp.generation == generation and stamp.spec != spec_digest(obj))
    )


def next_status(obj: Placed, observed: Observed | Head) -> PlacedStatus:
    """Note that the node is ahead, or that it has been overruled. Later edits alone do not clear the note."""
    status, answer = obj.status, obj.metadata.annotations.get(OVERRULE_NODE_ANNOTATION)
    if status.node_ahead:
        return _overruling(obj, observed) if answer == status.node_ahead else status
    if not is_node_ahead(obj, observed):
        return status
    # The token names the node's version, so that the annotation overrules only that one.
    token = digest(observed.model_dump(mode="json", include={"revision", "stamp"}))[:8]
    return status if answer == token else status.model_copy(update={"node_ahead": token})


def stall(obj: Placed, observed: Observed | Head) -> StallError:
    metadata, where = obj.metadata, "The bucket" if isinstance(observed, Head) else node_of(obj)
    return StallError(
        Reason.NODE_AHEAD,
        f"{where} has a later version of this {obj.kind} than the API server, which has probably been"
        f" restored from a backup. It is {observed.phase} there, and is left as it is. Make the spec say what"
        f" you want, and then run: kubectl -n {metadata.namespace} annotate --overwrite {obj.kind.lower()}"
        f" {metadata.name} {OVERRULE_NODE_ANNOTATION}={obj.status.node_ahead}",
    )


def _overruling(obj: Placed, observed: Observed | Head) -> PlacedStatus:
    offset = (obj.status.revision_offset or 0) + observed.revision
    changes: dict[str, object] = {"node_ahead": None, "revision_offset": offset}
    if isinstance(obj, Sandbox):
        clock = expiry.restart(obj)
        changes |= {"expires_at": clock.expires_at, "deadline": clock.deadline}
    return obj.status.model_copy(update=changes)
