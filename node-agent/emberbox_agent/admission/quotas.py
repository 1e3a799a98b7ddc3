"""Limits on what checkpoints and writable disks may take of the node's store."""

import asyncio
from collections.abc import Callable, Collection
from enum import Enum, auto
from typing import Protocol

from emberbox_agent.admission.capacity import Capacity
from emberbox_agent.errors import NoRoomError
from emberbox_agent.settings import Settings
from emberbox_agent.store import usage
from emberbox_agent.store.store import Store
from emberbox_api.sizes import MIB, from_bytes
from emberbox_api.status import Reason
from emberbox_node.wire import Room

_HEADROOM = 64 * MIB


class Purpose(Enum):
    COPY = auto()
    PAUSE = auto()
    """Or the arrival of a sandbox. It is never refused to a namespace's only one."""
    DEPARTURE = auto()
    """The checkpoint will soon leave the node, so only the free space counts."""


class Holder(Protocol):
    uid: str
    namespace: str
    serves: str | None
    reserved_bytes: int
    claimed_disk_mib: int
    """Above 0 for each sandbox that has its content, and for nothing else."""

    @property
    def volume_mib(self) -> int: ...


class Quotas:
    def __init__(
        self, settings: Settings, store: Store, capacity: Capacity, holders: Callable[[], Collection[Holder]]
    ) -> None:
        self._limits = settings.quotas
        self._store = store
        self._capacity = capacity
        self._holders = holders
        self._lock = asyncio.Lock()

    async def reserve(self, holder: Holder, at_most: int, purpose: Purpose) -> None:
        """Set aside room for a checkpoint. One is admitted at a time, so that no two count on one room."""
        need, keep_free = at_most + _HEADROOM, self._limits.keep_free
        async with self._lock:
            # The holder's own checkpoint is left out, since this one replaces it.
            others = [each for each in self._holders() if each is not holder and each.serves != holder.uid]
            if purpose is not Purpose.DEPARTURE:
                await self._require_quota(need, holder, others, purpose)
            free = self._store.free_bytes() - sum(each.reserved_bytes for each in others)
            if free - need < keep_free:
                why = (
                    f"the node has {from_bytes(max(free, 0))} free and must keep {from_bytes(keep_free)} free"
                )
                is_possible = free + self._store.checkpoints.held_bytes() - need >= keep_free
                raise _refusal(need, why, Room.STORE if is_possible else None)
            holder.reserved_bytes = need

    async def _require_quota(self, need: int, holder: Holder, others: list[Holder], purpose: Purpose) -> None:
        limits, peers = self._limits, [each for each in others if each.namespace == holder.namespace]
        is_alone = purpose is Purpose.PAUSE and not any(map(self._is_sandbox_with_checkpoint, peers))
        if not is_alone:
            await self._require_room(need, peers, limits.namespace_checkpoints, holder.namespace)
        # One that is larger than the node's whole quota would wait for ever.
        if not is_alone or need <= limits.node_checkpoints:
            await self._require_room(need, others, limits.node_checkpoints, None)

    async def require_room_to_keep(self, holder: Holder) -> None:
        """A lone sandbox's pauses pass the quota, so Checkpoints of them could grow without end."""
        limit = self._limits.namespace_checkpoints
        peers = [each for each in self._holders() if each.namespace == holder.namespace]
        if (used := await self._used(peers, limit)) > limit:
            raise NoRoomError(
                Reason.QUOTA_EXCEEDED,
                f"With this one, checkpoints take {from_bytes(used)}, and namespace {holder.namespace} may"
                f" use {from_bytes(limit)}. {_WAITS}",
                Room.NAMESPACE,
            )

    def claim_disk(self, holder: Holder, mib: int, volume_mib: int = 0) -> None:
        """Disks and volumes count at their full size, since a guest can fill them at any time."""
        taken = (each.claimed_disk_mib + each.volume_mib for each in self._holders() if each is not holder)
        others, limit = sum(taken) * MIB, self._capacity.total.disk_mib * MIB
        need = (mib + max(volume_mib, holder.volume_mib)) * MIB
        if need > (holder.claimed_disk_mib + holder.volume_mib) * MIB and others + need > limit:
            what = "disk and volumes are" if need > mib * MIB else "disk is"
            raise NoRoomError(
                Reason.QUOTA_EXCEEDED,
                f"Its {what} {from_bytes(need)}, and other disks take {from_bytes(others)} of the"
                f" {from_bytes(limit)} that the node allows. {_WAITS}",
                Room.DISKS if need <= limit else None,
            )
        holder.claimed_disk_mib = mib

    def _is_sandbox_with_checkpoint(self, holder: Holder) -> bool:
        return bool(
            holder.claimed_disk_mib and (holder.reserved_bytes or self._store.checkpoints.held([holder.uid]))
        )

    async def _require_room(
        self, need: int, holders: list[Holder], limit: int, namespace: str | None
    ) -> None:
        if (used := await self._used(holders, limit - need)) + need > limit:
            whose = f"namespace {namespace}" if namespace else "the node"
            why = f"checkpoints take {from_bytes(used)} of the {from_bytes(limit)} that {whose} may use"
            raise _refusal(need, why, None if need > limit else Room.NAMESPACE if namespace else Room.STORE)

    async def _used(self, holders: list[Holder], harmless: int) -> int:
        """Finding which blocks are shared takes time, so a figure up to `harmless` may count them twice."""
        checkpoints, uids = self._store.checkpoints, [each.uid for each in holders]
        reserved = sum(each.reserved_bytes for each in holders)
        held = checkpoints.held(uids)
        if (at_most := reserved + sum(ref.summary.bytes for ref in held.values())) <= harmless:
            return at_most
        directories = map(checkpoints.directory, held)
        return reserved + await asyncio.to_thread(usage.occupied, directories)


_WAITS = "This goes on by itself when there is room."


def _refusal(need: int, why: str, lacks: Room | None) -> NoRoomError:
    message = f"Its checkpoint needs room for {from_bytes(need)}, and {why}. {_WAITS}"
    return NoRoomError(Reason.QUOTA_EXCEEDED, message, lacks)
