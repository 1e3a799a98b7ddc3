"""How a fork, a restore or a Checkpoint gets the content of its source."""

import asyncio

from emberbox_agent import metrics
from emberbox_agent.errors import AgentError
from emberbox_agent.lifecycle.sandbox.capture import capture_live
from emberbox_agent.lifecycle.sandbox.capture_disk import capture_disk
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.lifecycle.worker import AnyWorker, Content
from emberbox_api.status import Reason


def source_of(copy: AnyWorker) -> AnyWorker:
    named = copy.desired.source
    uid = named.predecessor or named.checkpoint or named.sandbox
    source = copy.node.find(uid) if uid else None
    if not source or source.namespace != copy.namespace:
        raise AgentError(Reason.SOURCE_NOT_FOUND, "The source is not on this node.")
    return source


async def hold_content(copy: AnyWorker, source: AnyWorker) -> Content:
    """Hold the source's checkpoint for the copy, whose `clean_up` releases it unless its record names it."""
    asked_at, contents = asyncio.get_running_loop().time(), copy.desired.contents

    def hold_if_stored() -> Content | None:
        if source.deleted.is_set():
            raise AgentError(Reason.SOURCE_NOT_FOUND, f"The source {source.desired.name} is being deleted.")
        try:
            content = source.content(asked_at, contents)
        except AgentError:
            source.waiting_copies.add(copy)
            raise
        if content:
            copy.store.checkpoints.hold(content.checkpoint, copy.uid)
        return content

    if content := hold_if_stored():
        return content
    assert isinstance(source, SandboxWorker)
    async with source.between_steps():
        # All the copies that asked before a capture began share it.
        if content := hold_if_stored():
            return content
        with metrics.operation("capture"), source.progress.waiting_for("its capture for a copy"):
            if source.gives_disk(contents):
                content = await capture_disk(source)
            else:
                content = await capture_live(source, is_for_move=copy.serves == source.uid)
        copy.store.checkpoints.hold(content.checkpoint, copy.uid)
        return content
