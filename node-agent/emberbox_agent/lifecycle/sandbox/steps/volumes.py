"""Attach and detach: give a sandbox its own file of a volume before a start, and drop that after a stop.

The volume itself is never written. It gets a new version when `capture_volume` has stored that file.
"""

import asyncio

from emberbox_agent.errors import AgentError
from emberbox_agent.lifecycle import copying
from emberbox_agent.lifecycle.sandbox import volume_plan
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.store import disks
from emberbox_agent.store.checkpoint import DISK
from emberbox_agent.store.manifest import Mount
from emberbox_api.status import Reason


async def attach(sandbox: SandboxWorker) -> None:
    """A crash leaves a file that no record names, which `clean_up` removes."""
    wanted, *_ = volume_plan.to_attach(sandbox.desired, sandbox.record)
    slot, origin = volume_plan.free_slot(sandbox.record, wanted), None
    sandbox.node.quotas.claim_disk(sandbox, sandbox.claimed_disk_mib, sandbox.volume_mib + wanted.size_mib)
    mount = Mount(**wanted.model_dump(include={"name", "path", "read_only", "lease", "size_mib"}), slot=slot)
    path = sandbox.directory / mount.file
    if wanted.is_empty:
        await disks.create(path, wanted.size_mib, sandbox.store.layout.scratch)
    elif pin := sandbox.node.find(wanted.checkpoint or ""):
        origin = (await copying.hold_content(sandbox, pin)).checkpoint.id
        checkpoint = await asyncio.to_thread(sandbox.store.checkpoints.open, origin)
        await asyncio.to_thread(lambda: disks.replace_with_clone(path, checkpoint.verified_path(DISK)))
    else:
        raise AgentError(Reason.TRANSFERRING, f"The volume {wanted.name} is being sent to its node.")
    size_mib = await asyncio.to_thread(disks.grow, path, wanted.size_mib)
    mount = mount.model_copy(update={"origin": origin, "size_mib": size_mib, "is_saved": True})
    await sandbox.commit(sandbox.record.with_volumes([*sandbox.record.volumes, mount]))


async def detach(sandbox: SandboxWorker) -> None:
    ended = volume_plan.to_detach(sandbox.desired, sandbox.record)
    await sandbox.commit(sandbox.record.with_volumes(e for e in sandbox.record.volumes if e not in ended))
    sandbox.node.room_changed()
