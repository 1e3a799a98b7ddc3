"""Telling others about an object's data: a peer that is to read it, and the operator."""

import asyncio
from contextlib import suppress

from emberbox_agent.errors import AgentError
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.lifecycle.worker import AnyWorker
from emberbox_agent.store import records
from emberbox_api.status import Reason
from emberbox_node.tickets import Grant
from emberbox_node.wire import Details


async def grant(worker: AnyWorker | None) -> Grant:
    if not worker or worker.deleted.is_set() or not (ref := worker.record.checkpoint):
        raise AgentError(Reason.SOURCE_NOT_FOUND, "this node does not have that checkpoint")
    record = None
    if isinstance(worker, SandboxWorker):
        if not worker.observe().can_leave:
            raise AgentError(Reason.SOURCE_NOT_READY, "the sandbox may still run on this node")
        record = records.encode(worker.record)
    return worker.deps.grants.issue(await asyncio.to_thread(worker.store.checkpoints.open, ref.id), record)


async def details(worker: AnyWorker | None) -> Details:
    if not worker:
        return Details()
    blobs = worker.blobs if isinstance(worker, SandboxWorker) else []
    if ref := worker.record.checkpoint:
        with suppress(AgentError, OSError):
            blobs = (await asyncio.to_thread(worker.store.checkpoints.open, ref.id)).manifest.blobs
    return Details(original=worker.desired.original, blobs=[each.sha256 for each in blobs])
