"""A Checkpoint object on a node: a lasting hold on a checkpoint in the store."""

from emberbox_agent.errors import AgentError
from emberbox_agent.lifecycle import copying
from emberbox_agent.lifecycle.worker import Content, Record, Worker
from emberbox_api.checkpoint import CheckpointPhase
from emberbox_api.names import Kind
from emberbox_api.network import Network
from emberbox_api.status import Reason
from emberbox_node.wire import Desired, ObservedCheckpoint


class CheckpointRecord(Record):
    network: Network | None = None


class CheckpointWorker(Worker[Desired, CheckpointRecord]):
    kind = Kind.CHECKPOINT

    def observe(self) -> ObservedCheckpoint:
        held = self.record.checkpoint
        waiting = CheckpointPhase.PENDING if self.problem else CheckpointPhase.CAPTURING
        return ObservedCheckpoint(
            **dict(self.desired),
            progress=str(self.progress),
            has_content=bool(held),
            problem=self.problem,
            phase=CheckpointPhase.READY if held else waiting,
            stored=held.summary if held else None,
            size=held.size if held else None,
            network=self.record.network,
            differences=self.deps.host.differences(held.summary.compatibility) if held else [],
        )

    def content(self, since: float) -> Content:
        if not self.record.checkpoint:
            message = f"Checkpoint {self.desired.name} has not been captured yet."
            raise AgentError(Reason.SOURCE_NOT_READY, message)
        return Content(self.record.checkpoint, self.record.network)


async def reconcile(worker: CheckpointWorker) -> bool:
    if worker.record.checkpoint or worker.desired.orphaned:
        await worker.verify_if_requested()
        return False
    with worker.progress.waiting_for("its source to be captured"):
        content = await copying.hold_content(worker, copying.source_of(worker))
        await worker.node.quotas.require_room_to_keep(worker)
        await worker.commit(CheckpointRecord(checkpoint=content.checkpoint, network=content.network))
    return True
