"""How a fork, a restore or a Checkpoint gets the content of its source."""

import asyncio

from emberbox_agent import metrics
from emberbox_agent.errors import AgentError
from emberbox_agent.lifecycle.progress import CAPTURE
from emberbox_agent.lifecycle.sandbox.capture import Occasion, capture_live
from emberbox_agent.lifecycle.sandbox.capture_disk import capture_disk, capture_volume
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
            if copy.desired.point and isinstance(source, SandboxWorker):
                source.require_running()
                return None
            content = source.content(asked_at, contents)
        except AgentError:
            source.waiting_copies.add(copy)
            raise
        if content:
            copy.store.checkpoints.hold(content.checkpoint, copy.uid)
        return content

    if isinstance(source, SandboxWorker) and copy.desired.volume:
        return await _hold_volume(copy, source, copy.desired.volume)
    if content := hold_if_stored():
        return content
    assert isinstance(source, SandboxWorker)
    async with source.between_steps():
        # All the copies that asked before a capture began share it.
        if content := hold_if_stored():
            return content
        what = "a point of its history to be taken" if copy.desired.point else CAPTURE
        with metrics.operation("capture"), source.progress.waiting_for(what):
            if source.gives_disk(contents):
                content = await capture_disk(source)
            else:
                content = await capture_live(source, _occasion(copy, source))
        copy.store.checkpoints.hold(content.checkpoint, copy.uid)
        return content


async def _hold_volume(copy: AnyWorker, source: SandboxWorker, name: str) -> Content:
    if not any(each.name == name and each.is_releasing for each in source.desired.volumes or ()):
        source.waiting_copies.add(copy)
        raise AgentError(Reason.SOURCE_NOT_READY, f"Sandbox {source.desired.name} is not giving {name} back.")
    async with source.between_steps():
        content = await capture_volume(source, name)
        copy.store.checkpoints.hold(content.checkpoint, copy.uid)
        return content


def _occasion(copy: AnyWorker, source: SandboxWorker) -> Occasion:
    if copy.serves == source.uid:
        return Occasion.MOVE
    return Occasion.POINT if copy.desired.point else Occasion.COPY
