"""A pin is a Checkpoint object's hold on a stored checkpoint."""

from emberbox_agent.errors import AgentError
from emberbox_agent.lifecycle.resident import Record, Resident
from emberbox_agent.store.manifest import CheckpointRef
from emberbox_api.checkpoint import CheckpointPhase
from emberbox_api.network import Network
from emberbox_api.status import Reason
from emberbox_node.wire import Desired, ObservedCheckpoint


class PinRecord(Record):
    network: Network | None = None


class Pin(Resident[Desired, PinRecord]):
    def observe(self) -> ObservedCheckpoint:
        held = self.record.checkpoint
        waiting = CheckpointPhase.PENDING if self.problem else CheckpointPhase.CAPTURING
        return ObservedCheckpoint(
            **self.observed_fields(),
            has_content=bool(held),
            problem=self.problem,
            phase=CheckpointPhase.READY if held else waiting,
            stored=held.summary if held else None,
            size=held.size if held else None,
            network=self.record.network,
            differences=self.services.host.differences(held.summary.compatibility) if held else [],
        )

    async def step(self) -> bool:
        if self.record.checkpoint or self.desired.orphaned:
            await self.verify_if_due()
            return False
        with self.waiting_for("its source to be captured"):
            async with self.copying_source() as (checkpoint, network):
                await self.node.quotas.require_room_to_keep(self)
                await self.save(checkpoint=checkpoint, network=network)
        return True

    def require_content(self) -> None:
        if not self.record.checkpoint:
            raise AgentError(
                Reason.SOURCE_NOT_READY, f"Checkpoint {self.desired.name} has not been captured yet."
            )

    @property
    def network_to_copy(self) -> Network | None:
        return self.record.network

    async def checkpoint_to_copy(self, asked_at: float) -> CheckpointRef:
        assert self.record.checkpoint
        return self.record.checkpoint
