"""The residents of this node: admitting them, removing them, and reporting on them."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from emberbox_agent.lifecycle import adoption
from emberbox_agent.lifecycle.capacity import Capacity
from emberbox_agent.lifecycle.pin import Pin
from emberbox_agent.lifecycle.plan import Life
from emberbox_agent.lifecycle.quotas import Quotas, published_bytes
from emberbox_agent.lifecycle.resident import DESIRED_FILE, Resident
from emberbox_agent.lifecycle.sandbox import Sandbox
from emberbox_agent.lifecycle.services import Services
from emberbox_agent.store import durable, records, usage
from emberbox_agent.store.records import UnreadableError
from emberbox_agent.store.tombstones import Tombstones
from emberbox_api.status import Reason
from emberbox_node.wire import Desired, DesiredSandbox, Feature, Report

_WAITS_FOR_ROOM = (Reason.QUOTA_EXCEEDED, Reason.STORE_FULL)


class OutdatedError(Exception):
    """A later request has overtaken this one."""


class Node:
    def __init__(self, services: Services) -> None:
        self.services = services
        self.capacity = Capacity(services.settings, lambda: self.sandboxes)
        self.quotas = Quotas(services, self.capacity, lambda: self.residents)
        self.is_short_of_room = False
        self.suspended = False
        self.unreadable: dict[str, UnreadableError] = {}
        self.kept_jails: list[str] = []
        self._residents: dict[str, Resident[Any, Any]] = {}
        self._tombstones = Tombstones(services.layout.deleted)
        self._requests: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._watchers: dict[asyncio.Event, set[str]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def residents(self) -> list[Resident[Any, Any]]:
        return list(self._residents.values())

    @property
    def sandboxes(self) -> list[Sandbox]:
        return [resident for resident in self._residents.values() if isinstance(resident, Sandbox)]

    async def start(self) -> None:
        found = await adoption.take_over(self, self._tombstones)
        self.unreadable, self.kept_jails = found.unreadable, found.kept
        await self.measure_store(found.residents.values())
        for resident in found.residents.values():
            self._admit(resident)

    async def measure_store(self, residents: Iterable[Resident[Any, Any]]) -> None:
        """Its size changes if it shares a filesystem, or if that is enlarged."""
        layout, residents = self.services.layout, list(residents)
        published = published_bytes(residents)

        def size() -> int:
            held = sum(published.values()) + sum(usage.allocated(each.directory) for each in residents)
            return usage.size(layout.root, self.services.settings.data, held)

        before = self.capacity.total
        self.capacity.follow_store(await asyncio.to_thread(size))
        if self.capacity.total != before:
            self.room_changed()
            for changed in self._watchers:
                changed.set()

    async def put(self, desired: Desired) -> None:
        """A request that is late, repeated, or for something deleted changes nothing."""
        async with self._request_lock(desired.uid):
            if desired.uid in self._tombstones:
                raise OutdatedError(f"{desired.uid} was deleted from this node")
            if resident := self.find(desired.uid):
                await self._change(resident, desired)
                return
            parent = (
                self.services.layout.sandboxes
                if isinstance(desired, DesiredSandbox)
                else self.services.layout.pins
            )
            directory = parent / desired.uid
            await asyncio.to_thread(durable.make_directory, directory)
            await asyncio.to_thread(records.save, desired, directory / DESIRED_FILE)
            self._admit(adoption.load(self, directory, desired))

    async def orphan(self, uid: str) -> bool:
        """Its object has vanished: pause it and keep it. Say whether it is here."""
        async with self._request_lock(uid):
            if (resident := self.find(uid)) and not resident.deleted.is_set():
                await self._change(resident, resident.desired.model_copy(update={"orphaned": True}))
                return True
            return False

    async def delete(self, uid: str) -> bool:
        """Say whether it is gone. If not, the watch will."""
        async with self._request_lock(uid):
            if resident := self.find(uid):
                await self._begin_removal(resident)
                return False
            await asyncio.to_thread(self._tombstones.prune, set(self._residents))
            await asyncio.to_thread(self._tombstones.add, uid)
            # A request that failed halfway may have left a directory, and a removal that did, its remains.
            layout = self.services.layout
            for parent in (layout.sandboxes, layout.pins, layout.scratch):
                await asyncio.to_thread(durable.remove, parent / uid)
            return True

    async def delete_orphan(self, uid: str) -> bool:
        async with self._request_lock(uid):
            if not (resident := self.find(uid)) or not resident.desired.orphaned:
                return False
            await self._begin_removal(resident)
        await resident.idle.wait()
        return uid not in self._residents

    async def suspend(self) -> list[str]:
        """Pause all that runs and start nothing more. Return what could not be paused, and why."""
        self.set_suspended(True)
        failures = []
        for sandbox in self.sandboxes:
            if sandbox.record.life is not Life.NEW:
                await sandbox.idle.wait()
            if sandbox.vm:
                failures.append(
                    f"{sandbox}: {sandbox.problem.message if sandbox.problem else 'still running'}"
                )
        return failures

    def set_suspended(self, suspended: bool) -> None:
        self.suspended = suspended
        for sandbox in self.sandboxes:
            sandbox.wake()

    async def watch(self) -> AsyncGenerator[Report]:
        """Changes are merged while the reader is busy, so a slow one costs no memory."""
        changed = asyncio.Event()
        self._watchers[changed] = set(self._residents)
        try:
            while True:
                uids, self._watchers[changed] = self._watchers[changed], set()
                changed.clear()
                present = [self._residents[uid] for uid in uids if uid in self._residents]
                yield Report(
                    sandboxes=[each.observe() for each in present if isinstance(each, Sandbox)],
                    checkpoints=[each.observe() for each in present if isinstance(each, Pin)],
                    unreadable={uid: error.as_problem() for uid, error in self.unreadable.items()},
                    removed=[uid for uid in uids if uid not in self._residents],
                    capacity=self.capacity.total,
                    features=list(Feature),
                )
                await changed.wait()
        finally:
            del self._watchers[changed]

    def find(self, uid: str) -> Resident[Any, Any] | None:
        return self._residents.get(uid)

    def known_makers(self) -> adoption.Makers:
        return adoption.Makers((*self._residents, *self._tombstones.uids()))

    def is_held(self, checkpoint_id: str) -> bool:
        residents = self._residents.values()
        return bool(self.unreadable) or any(checkpoint_id in each.held_checkpoints for each in residents)

    def announce(self, uid: str) -> None:
        for changed, uids in self._watchers.items():
            uids.add(uid)
            changed.set()

    def room_changed(self) -> None:
        for resident in self._residents.values():
            is_refused = resident.problem and resident.problem.reason in _WAITS_FOR_ROOM
            if is_refused or resident.waits_for_room:
                resident.waits_for_room = False
                resident.wake()

    async def _change(self, resident: Resident[Any, Any], desired: Desired) -> None:
        if desired.revision < resident.desired.revision:
            raise OutdatedError(f"revision {desired.revision} is older than {resident.desired.revision}")
        if desired != resident.desired:
            await asyncio.to_thread(records.save, desired, resident.directory / DESIRED_FILE)
            if desired.asks_the_same_as(resident.desired):
                resident.desired = desired
                self.announce(desired.uid)
            else:
                resident.want(desired)

    async def _begin_removal(self, resident: Resident[Any, Any]) -> None:
        # A full disk must not prevent what would free it. The request that finds it gone writes this again.
        with suppress(OSError):
            await asyncio.to_thread(self._tombstones.add, resident.desired.uid)
        if not resident.deleted.is_set():
            resident.begin_removal()

    def _admit(self, resident: Resident[Any, Any]) -> None:
        async def live() -> None:
            await resident.run()
            del self._residents[resident.desired.uid]
            resident.idle.set()
            self.announce(resident.desired.uid)
            self.room_changed()

        self._residents[resident.desired.uid] = resident
        task = asyncio.create_task(live())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        self.announce(resident.desired.uid)

    def _request_lock(self, uid: str) -> asyncio.Lock:
        if uid in self.unreadable:
            raise self.unreadable[uid]
        return self._requests.setdefault(uid, asyncio.Lock())
