"""Keeping guests from filling the store, where each one's next write would fail and could ruin its disk.

Disks are sparse, so more is promised than there is. The last of the store is a reserve. While less than that
is free, running guests share a quarter of it, and one that has written its share is frozen. If half of it
goes all the same, to some other program, all are frozen. They go on when there is room.
"""

import asyncio
import logging
import sys
from contextlib import suppress

from emberbox_agent.lifecycle.node import Node
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.maintenance import stand_in
from emberbox_agent.settings import Settings
from emberbox_agent.vmm import process
from emberbox_agent.vmm.api import VmmError
from emberbox_agent.vmm.vm import Vm
from emberbox_api.sizes import from_bytes
from emberbox_node.requirements import CGROUPS
from emberbox_node.wire import Room

log = logging.getLogger(__name__)

_FASTEST_FILL = 8 << 30
"""In bytes a second. It sets how soon to look again."""
_SHORTEST_POLL, _LONGEST_POLL = 0.05, 0.25
_INSPECT_SECONDS = 5


def is_short(free: int, reserve: int, was_short: bool) -> bool:
    """A shortage ends well above where it began, so that guests are not frozen and thawed in turn."""
    return free < (reserve + reserve // 4 if was_short else reserve)


def must_freeze(free: int, reserve: int, written: int, guests: int) -> bool:
    """During a shortage. `written` is by this guest, since that began."""
    return free < reserve // 2 or written > reserve // 4 // guests


class StoreGuard:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._reserve = node.deps.settings.capacity.reserved_disk
        self._written_before: dict[Vm, int] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            self._poll(tasks)
            tasks.create_task(keep_stand_in(self._node))
            tasks.create_task(self._inspect())
            while True:
                time_to_fill = (self._poll(tasks) - self._reserve) / _FASTEST_FILL
                await asyncio.sleep(min(max(time_to_fill, _SHORTEST_POLL), _LONGEST_POLL))

    def _poll(self, tasks: asyncio.TaskGroup) -> int:
        """Return the free space. Asking costs less than a hop to a thread, and waits behind no other work."""
        node = self._node
        free = node.deps.store.free_bytes()
        was_short, node.is_short_of_room = (
            node.is_short_of_room,
            is_short(free, self._reserve, node.is_short_of_room),
        )
        if node.is_short_of_room != was_short:
            log.warning(
                "the store has %s: %s free", "room again" if was_short else "run short", from_bytes(free)
            )
            self._written_before = {}
            node.room_changed()
        if node.is_short_of_room:
            node.deps.warm.interrupt()
        if node.is_short_of_room or was_short:
            running = [(each, each.vm) for each in node.sandboxes if each.vm and each.vm.alive]
            for sandbox, vm in running:
                written = (so_far := vm.written()) - self._written_before.setdefault(vm, so_far)
                freezes = node.is_short_of_room and must_freeze(free, self._reserve, written, len(running))
                if freezes != vm.frozen_for_space:
                    vm.frozen_for_space = freezes
                    tasks.create_task(_follow_space(sandbox, vm))
        return free

    async def _inspect(self) -> None:
        while True:
            await asyncio.sleep(_INSPECT_SECONDS)
            await self._shrink_build_cache()
            await self._node.measure_store(self._node.workers)
            for sandbox in self._node.sandboxes:
                if sandbox.vm and sandbox.vm.look_for_disk_errors():
                    sandbox.wake()

    async def _shrink_build_cache(self) -> None:
        """The cache gives way to sandboxes, and above all to one that waits for room in the store."""
        node, wanted = self._node, 0
        if any(each.lacks_room is Room.STORE for each in node.workers):
            wanted = node.deps.store.free_bytes()
        if wanted or node.is_low_on_room():
            with suppress(OSError):
                await asyncio.to_thread(node.deps.builds.free, wanted, node.builds_in_use())


async def _follow_space(sandbox: SandboxWorker, vm: Vm) -> None:
    sandbox.space_changed()
    try:
        await vm.follow_space()
    except VmmError as error:
        # The next poll tries a freeze again, and the sandbox's own task a thaw.
        log.warning("%s: %s", sandbox, error)
        vm.frozen_for_space = False
        sandbox.space_changed()


async def keep_stand_in(node: Node) -> None:
    settings = node.deps.settings
    own = CGROUPS / f"{settings.cgroup_parent}-stand-in"
    arguments = (
        node.deps.store.layout.root,
        CGROUPS / settings.cgroup_parent,
        str(settings.capacity.reserved_disk // 2),
    )
    while True:
        await end_stand_in(settings)
        waiting = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", stand_in.__name__, settings.data, *arguments),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.DEVNULL,
            start_new_session=True,
        )
        own.mkdir(exist_ok=True)
        (own / "cgroup.procs").write_text(str(waiting.pid))
        log.error("the store's stand-in guard exited with %d: starting another", await waiting.wait())
        await asyncio.sleep(_INSPECT_SECONDS)


async def end_stand_in(settings: Settings) -> None:
    for id in await asyncio.to_thread(list, process.started_with(stand_in.__name__, str(settings.data))):
        await process.Process(id).kill(settings.timeouts.vmm)
    with suppress(FileNotFoundError):
        (CGROUPS / settings.cgroup_parent / "cgroup.freeze").write_text("0")
    # It stays busy for a moment after its last process has exited, and is harmless.
    with suppress(OSError):
        (CGROUPS / f"{settings.cgroup_parent}-stand-in").rmdir()
