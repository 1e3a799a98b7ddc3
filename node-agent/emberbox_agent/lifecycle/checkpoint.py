"""A pin: a lasting hold on a checkpoint in the store, for a Checkpoint object or for a transfer."""

import asyncio
import time
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from emberbox_agent.admission.quotas import Purpose
from emberbox_agent.errors import AgentError
from emberbox_agent.lifecycle import copying, importing
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.lifecycle.worker import Content, NodeContext, Record, Worker
from emberbox_api.checkpoint import CheckpointPhase, Contents
from emberbox_api.history import PointCause
from emberbox_api.names import Kind
from emberbox_api.network import Network
from emberbox_api.status import Reason
from emberbox_node.wire import Desired, ObservedCheckpoint

_STEADY_COPIES, _STEADY_WITHIN_SECONDS, _STAYS_WARM_SECONDS = 3, 60, 600


class CheckpointRecord(Record):
    network: Network | None = None


class CheckpointWorker(Worker[Desired, CheckpointRecord]):
    kind = Kind.CHECKPOINT

    def __init__(
        self, node: NodeContext, directory: Path, desired: Desired, record: CheckpointRecord
    ) -> None:
        super().__init__(node, directory, desired, record)
        self.captured_at: datetime | None = None
        self._copied_at: deque[float] = deque(maxlen=_STEADY_COPIES)
        self._is_steady_until = 0.0
        self._is_unused = False
        self._unused_timer = self._start_unused_timer()

    @property
    def is_imported(self) -> bool:
        return self.desired.replica or bool(self.desired.source.bucket)

    @property
    def rested_at(self) -> datetime | None:
        return self.captured_at

    @property
    def warm_guests_wanted(self) -> int:
        if self.deleted.is_set() or self.desired.orphaned:
            return 0
        if isinstance(self.desired.warm, int):
            return self.desired.warm
        return self.deps.settings.spares.warm_by_use if time.monotonic() < self._is_steady_until else 0

    def observe(self) -> ObservedCheckpoint:
        held = self.record.checkpoint
        needs = held.summary.compatibility if held else None
        waiting = CheckpointPhase.PENDING if self.problem else CheckpointPhase.CAPTURING
        return ObservedCheckpoint(
            **dict(self.desired),
            progress=str(self.progress),
            has_content=bool(held),
            needs_ticket=self.needs_ticket,
            lacks_contexts=self.lacks_contexts,
            rested_at=self.rested_at,
            uploads=list(self.uploads.values()),
            lacks_room=self.lacks_room,
            problem=self.problem,
            phase=CheckpointPhase.READY if held else waiting,
            stored=held.summary if held else None,
            size=held.size if held else None,
            attached=(held and held.attached) or [],
            network=self.record.network,
            differences=self.deps.host.differences(needs),
            unused=self._is_unused,
            node_class=needs.node_class if needs else None,
        )

    def content(self, since: float, contents: Contents | None) -> Content:
        self._unused_timer.cancel()
        self._unused_timer = self._start_unused_timer()
        self._set_unused(False)
        if self.record.checkpoint:
            self._note_copy()
            return Content(self.record.checkpoint, self.record.network)
        if not self.is_imported:
            raise AgentError(
                Reason.SOURCE_NOT_READY, f"Checkpoint {self.desired.name} has not been captured yet."
            )
        if self.problem:
            raise AgentError(Reason(self.problem.reason), self.problem.message)
        raise AgentError(Reason.TRANSFERRING, "Its source is being sent to its node.")

    async def remove(self) -> None:
        self._unused_timer.cancel()
        # An eviction leaves no tombstone. So after a crash the pin is back, and must not name what is gone.
        if self.record.checkpoint:
            with suppress(OSError):
                await self.commit(CheckpointRecord())
        await super().remove()

    def _note_copy(self) -> None:
        self._copied_at.append(now := time.monotonic())
        is_steady = (
            len(self._copied_at) == _STEADY_COPIES and now - self._copied_at[0] < _STEADY_WITHIN_SECONDS
        )
        if is_steady or now < self._is_steady_until:
            self._is_steady_until = now + _STAYS_WARM_SECONDS

    def _start_unused_timer(self) -> asyncio.TimerHandle:
        delay = self.deps.settings.transfers.keep_unused
        return asyncio.get_running_loop().call_later(delay, self._set_unused, True)

    def _set_unused(self, is_unused: bool) -> None:
        if is_unused != self._is_unused:
            self._is_unused = is_unused
            self.announce()


async def reconcile(pin: CheckpointWorker) -> bool:
    if pin.record.checkpoint or pin.desired.orphaned:
        await pin.verify_if_requested()
        if pin.deps.bucket and (ref := pin.record.checkpoint) and not pin.captured_at:
            pin.captured_at = (
                await asyncio.to_thread(pin.store.checkpoints.open, ref.id)
            ).manifest.created_at
        return False
    if pin.desired.point is PointCause.REWIND and not (pin.is_imported or pin.desired.source.predecessor):
        # The rewind fills it.
        return False
    content = await (_import(pin) if pin.is_imported else _capture(pin))
    await pin.commit(CheckpointRecord(checkpoint=content.checkpoint, network=content.network))
    if predecessor := pin.desired.source.predecessor:
        await pin.node.delete_orphan(predecessor)
    return True


async def _capture(pin: CheckpointWorker) -> Content:
    began = datetime.now(UTC)
    with pin.progress.waiting_for("its source to be captured"):
        content = await copying.hold_content(pin, source := copying.source_of(pin))
        # A volume counts against its namespace's disks, and must always be able to come back.
        if not (pin.serves or pin.desired.volume):
            await pin.node.quotas.require_room_to_keep(pin)
    if pin.desired.point and isinstance(source, SandboxWorker):
        async with source.between_steps():
            if not source.deleted.is_set():
                await source.commit(source.record.with_point_taken(began))
                source.point_timer.wanted_at = None
                source.announce()
    return content


async def _import(pin: CheckpointWorker) -> Content:
    is_for_move = pin.serves and pin.serves == pin.desired.source.sandbox
    with pin.progress.waiting_for("its data to be transferred"):
        async with importing.attempt(pin) as incoming:
            checkpoint = await pin.unless_deleted(
                incoming.hold(Purpose.PAUSE if is_for_move else Purpose.COPY)
            )
    return Content(checkpoint, incoming.ticket.network)
