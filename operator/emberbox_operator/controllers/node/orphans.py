"""What a node holds for an object that has vanished, as when someone removes its finalizer.

It may be days of work, so it is paused and reported, and never deleted from here.
"""

import logging

from emberbox_api.kube import Json, Kube, resource_path
from emberbox_api.names import Kind
from emberbox_node.wire import ObservedSandbox
from emberbox_operator.agents.connection import Link
from emberbox_operator.objects import parse, resident_id
from emberbox_operator.runtime.cache import View
from emberbox_operator.runtime.events import Recorder
from emberbox_operator.runtime.index import Key

log = logging.getLogger(__name__)


def _is_for(body: Json, uid: str) -> bool:
    """Each sandbox comes here when an operator starts, so those are not parsed."""
    return bool(
        uid == (body["metadata"]["uid"] if body["kind"] == Kind.SANDBOX else resident_id(parse(body)))
    )


async def check(kube: Kube, view: View, events: Recorder, link: Link | None, uid: str) -> None:
    if not link or not (held := link.observed.get(uid)) or held.orphaned:
        return
    kind = Kind.SANDBOX if isinstance(held, ObservedSandbox) else Kind.CHECKPOINT
    key = Key(kind, held.namespace, held.name)
    if (known := view.get(key)) and _is_for(known, uid):
        return
    # The view can lag, so the API server has the last word.
    live = await kube.find(resource_path(kind, held.namespace, held.name))
    if (live and _is_for(live, uid)) or not await link.agent.orphan(uid):
        return
    message = f"{key} has no object any more. It is kept, at rest, until `kubectl sandbox gc --orphans`."
    log.warning("on %s: %s", link.agent.node, message)
    events.warn_about_node(link.agent.node, "Orphaned", message)
