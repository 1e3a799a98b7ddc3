"""What a sandbox may go back to after a loss: only a state that its present one comes from."""

from datetime import UTC, datetime

from emberbox_api.checkpoint import Checkpoint
from emberbox_api.history import Branch, PointCause
from emberbox_api.names import Kind
from emberbox_api.sandbox import Sandbox
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.controllers.common.objects import uid_on_node
from emberbox_operator.runtime.keys import Key, key_of

_NOT_YET = datetime.max.replace(tzinfo=UTC)


def by_age(checkpoint: Checkpoint) -> tuple[datetime, str]:
    return checkpoint.status.captured_at or _NOT_YET, checkpoint.metadata.name


def with_origin(ctx: Context, sandbox: Sandbox, points: list[Checkpoint]) -> list[Checkpoint]:
    """Add the target of its last rewind, which need not be one of its points."""
    name = sandbox.status.branch and sandbox.status.branch.origin
    if not name or any(each.metadata.name == name for each in points):
        return points
    body = ctx.watch(key_of(sandbox), Key(Kind.CHECKPOINT, sandbox.metadata.namespace, name))
    if not body or "deletionTimestamp" in body["metadata"]:
        return points
    origin = Checkpoint.model_validate(body)
    return sorted([*points, origin], key=by_age) if _is_origin(sandbox, origin) else points


def fallbacks(sandbox: Sandbox, known: list[Checkpoint]) -> list[Checkpoint]:
    """Those that a loss may take it back to. Both lists have the oldest first."""
    return [
        each
        for each in known
        if (each.point_cause is PointCause.INTERVAL or _is_origin(sandbox, each))
        and each.status.captured_at
        and not is_abandoned(sandbox, each)
    ]


def is_abandoned(sandbox: Sandbox, point: Checkpoint) -> bool:
    branch = sandbox.status.branch
    return bool(branch and point.metadata.name in (branch.abandoned or ()))


def is_left_behind(sandbox: Sandbox, rested_at: datetime) -> bool:
    branch = sandbox.status.branch
    return bool(branch and branch.since and rested_at < branch.since)


def after_rewind(sandbox: Sandbox, known: list[Checkpoint], done_at: datetime) -> Branch:
    """A point that has yet to be taken is abandoned too, since its node may have filled it already."""
    rewind, before = sandbox.status.rewind, sandbox.status.branch
    assert rewind
    line = [each.metadata.name for each in fallbacks(sandbox, known)]
    kept = line[: line.index(rewind.target) + 1] if rewind.target in line else [rewind.target]
    if not rewind.after_loss:
        before = Branch(origin=rewind.target, origin_uid=rewind.target_uid, since=done_at)
    elif rewind.target not in line:
        # Its owner has chosen to recover it from before the last rewind.
        before = None
    points = (each.metadata.name for each in known if each.point_cause is PointCause.INTERVAL)
    abandoned = [each for each in points if each not in kept]
    return (before or Branch()).model_copy(update={"abandoned": abandoned or None})


def _is_origin(sandbox: Sandbox, checkpoint: Checkpoint) -> bool:
    return bool(sandbox.status.branch and sandbox.status.branch.origin_uid == uid_on_node(checkpoint))
