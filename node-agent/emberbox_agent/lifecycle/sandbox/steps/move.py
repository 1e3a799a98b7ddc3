"""Pack and arrive: the two ends of a move. A running sandbox leaves by an ordinary pause."""

from pathlib import Path

from emberbox_agent.admission.quotas import Purpose
from emberbox_agent.errors import CorruptError
from emberbox_agent.lifecycle import importing
from emberbox_agent.lifecycle.sandbox.capture_disk import capture_disk
from emberbox_agent.lifecycle.sandbox.record import SandboxRecord, Stage
from emberbox_agent.lifecycle.sandbox.steps import fetch
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.store import records
from emberbox_agent.store.records import UnreadableError
from emberbox_agent.transfer import protocol


async def pack(sandbox: SandboxWorker) -> None:
    """A sandbox that has no memory travels as a checkpoint of its disk."""
    content = await capture_disk(sandbox)
    await sandbox.commit(sandbox.record.packed(content.checkpoint))


async def arrive(sandbox: SandboxWorker) -> None:
    """Until the commit a crash leaves a new replica, whose import goes on where it was."""
    desired, node = sandbox.desired, sandbox.node
    # The ticket comes only when the guest has been paused. So first do all that can be done without it.
    expected = desired.size_at_boot(None)
    node.quotas.claim_disk(sandbox, expected.disk_mib)
    if desired.is_to_run:
        node.capacity.claim(sandbox, expected)
    await fetch.allow_disk(sandbox)

    async with importing.attempt(sandbox) as incoming:
        manifest, peer = incoming.manifest, incoming.peer
        if manifest.compatibility and manifest.runtime:
            sandbox.deps.host.require_match(manifest.compatibility, manifest.runtime, desired.any_class)
        node.quotas.claim_disk(sandbox, manifest.machine.size.disk_mib)
        content = await sandbox.unless_deleted(peer.in_thread(lambda: peer.small_file(protocol.RECORD)))
        checkpoint = await sandbox.unless_deleted(incoming.hold(Purpose.PAUSE, is_urgent=desired.is_to_run))
    try:
        theirs = records.decode(SandboxRecord, content, Path(protocol.RECORD))
        record = sandbox.record.arrived(theirs, checkpoint, manifest.machine)
    except (UnreadableError, ValueError) as error:
        raise CorruptError(f"The record from {peer.node} is damaged, or of a later release.") from error
    if record.stage is not Stage.COPIED:
        await fetch.clone_disk(sandbox, checkpoint)
    await sandbox.commit(record)
