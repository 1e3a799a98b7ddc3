"""Pack, arrive and succeed: how a sandbox changes hands. A running one leaves by an ordinary pause."""

import asyncio
from pathlib import Path

from emberbox_agent.admission.quotas import Purpose
from emberbox_agent.errors import AgentError, CorruptError
from emberbox_agent.lifecycle import importing
from emberbox_agent.lifecycle.sandbox.capture_disk import capture_disk
from emberbox_agent.lifecycle.sandbox.record import SandboxRecord, Stage
from emberbox_agent.lifecycle.sandbox.steps import fetch
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.store import disks, records
from emberbox_agent.store.records import UnreadableError
from emberbox_agent.transfer import protocol
from emberbox_api.status import Reason
from emberbox_node.tickets import BucketTicket


async def pack(sandbox: SandboxWorker) -> None:
    """A sandbox that has no memory travels as a checkpoint of its disk."""
    content = await capture_disk(sandbox)
    await sandbox.commit(sandbox.record.packed(content.checkpoint))


async def arrive(sandbox: SandboxWorker) -> None:
    """From a peer or the bucket. A crash before the commit leaves an import that goes on where it was."""
    desired, node = sandbox.desired, sandbox.node
    if desired.replica:
        # The ticket comes only when the guest has been paused. So first do all that can be done without it.
        expected = desired.size_at_boot(None)
        node.quotas.claim_disk(sandbox, expected.disk_mib)
        if desired.is_to_run:
            node.capacity.claim(sandbox, expected)
    await fetch.allow_disk(sandbox)
    async with importing.attempt(sandbox) as incoming:
        manifest, remote = incoming.manifest, incoming.remote
        discards_memory = isinstance(incoming.ticket, BucketTicket) and incoming.ticket.discards_memory
        if desired.replica and manifest.compatibility and manifest.runtime:
            sandbox.deps.host.require_match(manifest.compatibility, manifest.runtime, desired.any_class)
        node.quotas.claim_disk(sandbox, manifest.machine.size.disk_mib, manifest.machine.volume_mib)
        content = await sandbox.unless_deleted(remote.in_thread(lambda: remote.small_file(protocol.RECORD)))
        checkpoint = await sandbox.unless_deleted(incoming.hold(Purpose.PAUSE, is_urgent=desired.is_to_run))
    try:
        theirs = records.decode(SandboxRecord, content, Path(protocol.RECORD))
        record = sandbox.record.arrived(theirs, checkpoint, manifest.machine)
    except (UnreadableError, ValueError) as error:
        raise CorruptError(f"The record from {remote.name} is damaged, or of a later release.") from error
    if discards_memory:
        record = record.memory_discarded()
    if record.stage is not Stage.COPIED:
        await sandbox.clone_drives(checkpoint)
    await sandbox.commit(record)


async def succeed(sandbox: SandboxWorker) -> None:
    """Take over an orphan's data. A crash leaves the orphan as it was."""
    orphan = sandbox.node.find(sandbox.desired.source.predecessor or "")
    if not isinstance(orphan, SandboxWorker) or orphan.namespace != sandbox.namespace:
        raise AgentError(Reason.SOURCE_NOT_FOUND, "The data that it was to recover is not on this node.")
    await fetch.allow_disk(sandbox)
    async with orphan.between_steps():
        if orphan.vm or orphan.deleted.is_set() or not orphan.desired.orphaned or not orphan.record.machine:
            orphan.waiting_copies.add(sandbox)
            why = f" {orphan.problem.message}" if orphan.problem else ""
            raise AgentError(Reason.SOURCE_NOT_READY, f"Its predecessor must first be paused.{why}")
        if orphan.record.checkpoint:
            sandbox.store.checkpoints.hold(orphan.record.checkpoint, sandbox.uid)
        for path in filter(Path.exists, orphan.drives.values()):
            await asyncio.to_thread(disks.replace_with_clone, sandbox.directory / path.name, path)
        sandbox.claimed_disk_mib = orphan.claimed_disk_mib
        await sandbox.commit(sandbox.record.succeeding(orphan.record))
    await sandbox.node.delete_orphan(orphan.uid)
