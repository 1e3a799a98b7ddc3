"""Fetch: get what a new sandbox starts from, which is an image or its source's checkpoint."""

import asyncio

from emberbox_agent.images.reference import Reference
from emberbox_agent.lifecycle import copying
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.sharing.borrowing import OtherNodes
from emberbox_agent.store.manifest import Machine, Workload
from emberbox_agent.workload import spec
from emberbox_node.wire import Need


async def fetch(sandbox: SandboxWorker) -> None:
    if reference := sandbox.desired.source.image:
        machine = await pull(sandbox, reference)
        await sandbox.commit(sandbox.record.prepared(machine, inherited=spec.of_image(machine.image)))
    else:
        await _copy(sandbox)


async def allow_disk(sandbox: SandboxWorker) -> None:
    """Save the record as it is. After a crash, a disk with no record would look like a lost record."""
    await sandbox.commit(sandbox.record)


async def pull(sandbox: SandboxWorker, reference: str) -> Machine:
    secrets = await sandbox.secrets.ask([Need.LOGINS] if sandbox.desired.has_pull_secrets else [])
    try:
        peers = OtherNodes(sandbox.deps.exchange, sandbox.uid)
        pulling = sandbox.deps.images.get(reference, secrets.logins, sandbox.progress.show, peers)
        image = await sandbox.unless_deleted(pulling)
    finally:
        sandbox.progress.show("")
    if image.table and sandbox.deps.bucket:
        sandbox.deps.offers.make(image, Reference.parse(reference).repository, sandbox.namespace, sandbox.uid)
    machine = Machine(image=image, size=sandbox.desired.size_at_boot(None), workload=Workload())
    sandbox.node.quotas.claim_disk(sandbox, machine.size.disk_mib)
    return machine


async def _copy(sandbox: SandboxWorker) -> None:
    source, quotas = copying.source_of(sandbox), sandbox.node.quotas
    # Claimed early too, so that a copy that cannot fit does not freeze its source at every retry.
    if isinstance(source, SandboxWorker) and source.record.machine:
        quotas.claim_disk(sandbox, source.machine.size.disk_mib, source.volume_mib)
    checkpoint, network = await copying.hold_content(sandbox, source)
    machine = (await asyncio.to_thread(sandbox.store.checkpoints.open, checkpoint.id)).manifest.machine
    machine = machine.with_volumes(each.as_private() for each in machine.volumes)
    quotas.claim_disk(sandbox, machine.size.disk_mib, machine.volume_mib)
    inherited = machine.workload.model_copy(update={"network": network})
    if checkpoint.has_memory:
        await sandbox.commit(sandbox.record.copied(checkpoint, machine, inherited))
    else:
        await allow_disk(sandbox)
        await sandbox.clone_drives(checkpoint)
        await sandbox.commit(sandbox.record.prepared(machine, inherited))
