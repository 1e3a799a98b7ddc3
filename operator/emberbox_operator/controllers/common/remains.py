"""What is left of an object on the nodes and in the bucket, found by its UID alone."""

from dataclasses import dataclass
from datetime import datetime

from emberbox_api.orphan import Orphan
from emberbox_node.wire import Observed
from emberbox_operator.bucket.heads import Head
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.runtime.keys import Key, key_of_report


@dataclass(frozen=True)
class Remains:
    uid: str
    key: Key
    phase: str
    saved_at: datetime | None
    head: Head | None
    node: str | None = None
    """The node with the newest state, unless the bucket's is newer."""
    copy: Observed | None = None


def find(ctx: Context, namespace: str, uid: str) -> Remains | None:
    head = ctx.catalog.head(uid) if ctx.catalog else None
    head = head if head and head.namespace == namespace else None
    copies = {
        node: each
        for node, each in ctx.nodes.copies(uid).items()
        if each.has_content and each.namespace == namespace and not each.serves
        if (each.orphaned or not each.replica) and each.epoch >= (head.epoch if head else 0)
    }
    if node := max(copies, key=lambda each: (copies[each].epoch, not copies[each].replica), default=None):
        copy = copies[node]
        return Remains(uid, key_of_report(copy), copy.phase, copy.rested_at, head, node, copy)
    return Remains(uid, head.key, head.phase, head.rested_at, head) if head else None


def why_silent(ctx: Context, node: str | None) -> str | None:
    """Say so if this node may still have data or a VM, and cannot be asked."""
    info = ctx.nodes.known.get(node or "")
    return (
        f"{node} does not answer"
        if info and not (info.is_out_of_service or ctx.nodes.reachable(node))
        else None
    )


def why_unknown(ctx: Context, orphan: Orphan) -> str | None:
    """Say why it cannot be told now whether the data that an Orphan names is still there."""
    if orphan.spec.node in ctx.nodes.known:
        return why_silent(ctx, orphan.spec.node)
    return "the bucket cannot be read" if ctx.catalog and not ctx.catalog.is_loaded else None
