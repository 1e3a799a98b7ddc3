"""Limits on what checkpoints and writable disks may take of the node's store."""

import asyncio
from collections.abc import Callable, Collection
from typing import Protocol

from emberbox_agent.errors import AgentError
from emberbox_agent.lifecycle.capacity import Capacity
from emberbox_agent.lifecycle.services import Services
from emberbox_agent.store import usage
from emberbox_agent.store.manifest import CheckpointRef
from emberbox_api.sizes import MIB, from_bytes
from emberbox_api.status import Reason

_HEADROOM = 64 * MIB


class Holder(Protocol):
    reserved_bytes: int
    claimed_disk_mib: int
    """Above 0 for each sandbox that has its content, and for nothing else."""

    @property
    def namespace(self) -> str: ...
    @property
    def checkpoint(self) -> CheckpointRef | None: ...


def published_bytes(holders: Collection[Holder]) -> dict[str, int]:
    """By checkpoint, so that one with several holders counts once."""
    return {each.checkpoint.id: each.checkpoint.summary.bytes for each in holders if each.checkpoint}


class Quotas:
    def __init__(
        self, services: Services, capacity: Capacity, holders: Callable[[], Collection[Holder]]
    ) -> None:
        self._services = services
        self._limits = services.settings.quotas
        self._capacity = capacity
        self._holders = holders
        self._lock = asyncio.Lock()

    async def reserve_capture(self, holder: Holder, memory_mib: int, disk_bytes: int, is_pause: bool) -> None:
        """Set aside the most that a capture can take. One is judged at a time, so no two share a gap."""
        need = memory_mib * MIB + disk_bytes + _HEADROOM
        async with self._lock:
            # The holder's own checkpoint is left out, since this capture replaces it.
            everyone = [each for each in self._holders() if each is not holder]
            tenants = [each for each in everyone if each.namespace == holder.namespace]
            is_alone = is_pause and not any(
                each.claimed_disk_mib and (each.checkpoint or each.reserved_bytes) for each in tenants
            )
            if not is_alone:
                await self._require_room(
                    need, tenants, self._limits.namespace_checkpoints, f"namespace {holder.namespace}"
                )
            # One that is larger than the node's whole quota would wait for ever.
            if not is_alone or need <= self._limits.node_checkpoints:
                await self._require_room(need, everyone, self._limits.node_checkpoints, "the node")
            free = usage.free(self._services.layout.root, self._services.settings.data)
            free -= sum(each.reserved_bytes for each in everyone)
            if free - need < self._limits.keep_free:
                kept = from_bytes(self._limits.keep_free)
                raise _refusal(need, f"the node has {from_bytes(max(free, 0))} free and keeps {kept} so")
            holder.reserved_bytes = need

    async def require_room_to_keep(self, holder: Holder) -> None:
        """A lone sandbox's pauses pass the quota, so Checkpoints of them could grow without end."""
        limit, others = self._limits.namespace_checkpoints, self._holders()
        tenants = [each for each in others if each.namespace == holder.namespace and each is not holder]
        if (used := await self._used(tenants, limit)) > limit:
            raise AgentError(
                Reason.QUOTA_EXCEEDED,
                f"With this one, checkpoints take {from_bytes(used)}, and namespace {holder.namespace} may"
                f" use {from_bytes(limit)}. {_WAITS}",
            )

    def claim_disk(self, holder: Holder, mib: int) -> None:
        """Disks count at their full size, since a guest can fill its own at any time."""
        others = sum(each.claimed_disk_mib for each in self._holders() if each is not holder) * MIB
        limit = self._capacity.total.disk_mib * MIB
        if mib > holder.claimed_disk_mib and others + mib * MIB > limit:
            raise AgentError(
                Reason.QUOTA_EXCEEDED,
                f"Its disk is {from_bytes(mib * MIB)}, and other disks take {from_bytes(others)} of the"
                f" {from_bytes(limit)} that the node allows. {_WAITS}",
            )
        holder.claimed_disk_mib = mib

    async def _require_room(self, need: int, holders: list[Holder], limit: int, whose: str) -> None:
        if (used := await self._used(holders, limit - need)) + need > limit:
            raise _refusal(
                need, f"checkpoints take {from_bytes(used)} of the {from_bytes(limit)} that {whose} may use"
            )

    async def _used(self, holders: list[Holder], harmless: int) -> int:
        """Finding which blocks are shared takes time, so a figure up to `harmless` may count them twice."""
        reserved = sum(each.reserved_bytes for each in holders)
        held = published_bytes(holders)
        if (at_most := reserved + sum(held.values())) <= harmless:
            return at_most
        directories = map(self._services.checkpoints.directory, held)
        return reserved + await asyncio.to_thread(usage.occupied, directories)


_WAITS = "This goes on by itself when there is room."


def _refusal(need: int, why: str) -> AgentError:
    return AgentError(
        Reason.QUOTA_EXCEEDED, f"A capture needs room for {from_bytes(need)}, and {why}. {_WAITS}"
    )
