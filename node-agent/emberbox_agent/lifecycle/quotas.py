"""Limits on what checkpoints and writable disks may take of the node's store."""

import asyncio
from collections.abc import Callable, Collection
from typing import Protocol

from emberbox_agent.errors import AgentError
from emberbox_agent.lifecycle.services import Services
from emberbox_agent.store import usage
from emberbox_agent.store.manifest import CheckpointRef
from emberbox_api.sizes import MIB, from_bytes
from emberbox_api.status import Reason

_HEADROOM = 64 * MIB


class Holder(Protocol):
    reserved_bytes: int
    claimed_disk_mib: int

    @property
    def namespace(self) -> str: ...
    @property
    def checkpoint(self) -> CheckpointRef | None: ...


class Quotas:
    def __init__(self, services: Services, holders: Callable[[], Collection[Holder]]) -> None:
        self._services = services
        self._limits = services.settings.quotas
        self._holders = holders
        self._lock = asyncio.Lock()

    async def reserve_capture(self, holder: Holder, memory_mib: int, disk_bytes: int) -> None:
        """Set aside the most that a capture can take. One is judged at a time, so no two share a gap."""
        need = memory_mib * MIB + disk_bytes + _HEADROOM
        async with self._lock:
            # The holder's own checkpoint is left out, since this capture replaces it.
            everyone = [each for each in self._holders() if each is not holder]
            tenants = [each for each in everyone if each.namespace == holder.namespace]
            await self._require_room(
                need, tenants, self._limits.namespace_checkpoints, f"namespace {holder.namespace}"
            )
            await self._require_room(need, everyone, self._limits.node_checkpoints, "the node")
            free = usage.free(self._services.layout.root, self._services.settings.data)
            free -= sum(each.reserved_bytes for each in everyone)
            if free - need < self._limits.keep_free:
                kept = from_bytes(self._limits.keep_free)
                raise _refusal(need, f"the node has {from_bytes(max(free, 0))} free and keeps {kept} so")
            holder.reserved_bytes = need

    def claim_disk(self, holder: Holder, mib: int) -> None:
        """Disks count at their full size, since a guest can fill its own at any time."""
        others = sum(each.claimed_disk_mib for each in self._holders() if each is not holder) * MIB
        limit = self._limits.writable_disks or 1 << 40
        if mib > holder.claimed_disk_mib and others + mib * MIB > limit:
            raise AgentError(
                Reason.QUOTA_EXCEEDED,
                f"Its disk is {from_bytes(mib * MIB)}, and other disks take {from_bytes(others)} of the"
                f" {from_bytes(limit)} that the node allows. {_WAITS}",
            )
        holder.claimed_disk_mib = mib

    async def _require_room(self, need: int, holders: list[Holder], limit: int, whose: str) -> None:
        reserved = sum(each.reserved_bytes for each in holders)
        held = {each.checkpoint.id: each.checkpoint.summary.bytes for each in holders if each.checkpoint}
        # Finding which blocks are shared takes time, and matters only near the limit.
        if reserved + sum(held.values()) + need <= limit:
            return
        used = reserved + await asyncio.to_thread(
            usage.occupied, map(self._services.checkpoints.directory, held)
        )
        if used + need > limit:
            raise _refusal(
                need, f"checkpoints take {from_bytes(used)} of the {from_bytes(limit)} that {whose} may use"
            )


_WAITS = "This goes on by itself when there is room."


def _refusal(need: int, why: str) -> AgentError:
    return AgentError(
        Reason.QUOTA_EXCEEDED, f"A capture needs room for {from_bytes(need)}, and {why}. {_WAITS}"
    )
