"""Keeps as many warm guests as the pins want, and as the node has room for."""

import asyncio
import itertools
import logging
import secrets
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, suppress
from typing import NoReturn

from emberbox_agent import metrics
from emberbox_agent.errors import AgentError
from emberbox_agent.guest import machine
from emberbox_agent.guest.program import Program
from emberbox_agent.lifecycle.checkpoint import CheckpointWorker
from emberbox_agent.lifecycle.node import Node
from emberbox_agent.lifecycle.sandbox.steps import restore
from emberbox_agent.network.audit import Audit
from emberbox_agent.network.credentials import Credentials
from emberbox_agent.store import assembly, durable
from emberbox_agent.store.checkpoint import DISK
from emberbox_agent.store.manifest import CheckpointRef, Manifest, Workload
from emberbox_agent.vmm.api import VmmError
from emberbox_agent.vmm.vm import Vm
from emberbox_agent.vmm.warm import WarmGuest
from emberbox_agent.workload.runner import Runner, exit_code_of
from emberbox_api.network import CLOSED, OPEN
from emberbox_api.sizes import MIB
from emberbox_api.status import Reason
from emberbox_node.wire import Room, Size, sandbox_id

log = logging.getLogger(__name__)

_LOOK_SECONDS = 60
_COMMAND_SECONDS = 10
_MOST_WRITTEN_MIB = 64
"""No quota counts a warm guest's disk."""

_Wish = tuple[CheckpointWorker, CheckpointRef]
"""For one guest."""


async def run(node: Node) -> NoReturn:
    async with asyncio.TaskGroup() as tasks:
        await _Warmer(node, tasks).run()


class _Warmer:
    def __init__(self, node: Node, tasks: asyncio.TaskGroup) -> None:
        self._node, self._tasks = node, tasks
        self._pool, self._settings = node.deps.warm, node.deps.settings
        self._failed_until: dict[str, float] = {}
        self._under_way: set[str] = set()
        """Namespaces. Each has one warm-up at most."""

    async def run(self) -> NoReturn:
        changed = self._pool.may_have_changed
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), _LOOK_SECONDS)
            # So that this does not compete with the start that has just taken one.
            await asyncio.sleep(self._settings.spares.delay)
            changed.clear()
            self._failed_until = {id: at for id, at in self._failed_until.items() if at > time.monotonic()}
            while not changed.is_set() and (lacking := await self._trim()):
                pin, ref = lacking[0]
                self._under_way.add(pin.namespace)
                # One at a time, but a guest that hangs must not hold up other namespaces.
                adding = self._tasks.create_task(self._add(pin, ref))
                if not (await asyncio.wait([adding], timeout=self._settings.timeouts.quiet))[0]:
                    adding.add_done_callback(lambda _: changed.set())

    async def _add(self, pin: CheckpointWorker, ref: CheckpointRef) -> None:
        try:
            with metrics.operation("warm"):
                self._pool.waiting.append(await _warm_up(pin, ref))
        except (AgentError, VmmError, OSError) as error:
            log.warning("%s: no warm guest: %s", pin, error)
            self._failed_until[ref.id] = time.monotonic() + self._settings.timeouts.longest_retry
        finally:
            self._under_way.remove(pin.namespace)

    async def _trim(self) -> list[_Wish]:
        """End the guests that are too many. Return the wishes that can be met now, the neediest first."""
        pool, granted, kept = self._pool, self._granted(), Counter[str]()
        shares = Counter(ref.id for _, ref in granted)
        pool.last_egress = {id: each for id, each in pool.last_egress.items() if shares[id]}
        for guest in list(pool.waiting):
            if kept[guest.checkpoint] < shares[guest.checkpoint] and pool.is_usable(guest):
                kept[guest.checkpoint] += 1
            elif guest in pool.waiting:
                with suppress(OSError):
                    await pool.discard(guest)
        return [
            (pin, ref)
            for pin, ref in sorted(granted, key=lambda wish: kept[wish[1].id])
            if kept[ref.id] < shares[ref.id]
            and ref.id not in self._failed_until
            and pin.namespace not in self._under_way
        ]

    def _granted(self) -> list[_Wish]:
        """Namespaces take turns, so that none can have all the room."""
        granted, sizes = list[_Wish](), list[Size]()
        turns = itertools.chain.from_iterable(itertools.zip_longest(*self._wishes().values()))
        for pin, ref in filter(None, turns):
            if len(sizes) < self._settings.spares.most_warm and self._node.capacity.has_room_for(
                [*sizes, ref.size]
            ):
                granted.append((pin, ref))
                sizes.append(ref.size)
        return granted

    def _wishes(self) -> dict[str, list[_Wish]]:
        """By namespace. A checkpoint asks for only one more than it has, since it may never get any."""
        node, wishes = self._node, defaultdict[str, list[_Wish]](list)
        has, asked = Counter(each.checkpoint for each in self._pool.waiting), Counter[str]()
        for pin in () if node.suspended or _wants_store_room(node) else node.workers:
            ref = pin.record.checkpoint
            if isinstance(pin, CheckpointWorker) and ref and ref.has_memory and not ref.attached:
                most = has[ref.id] + (ref.id not in self._failed_until)
                count = min(pin.warm_guests_wanted, most - asked[ref.id])
                asked[ref.id] += count
                wishes[pin.namespace] += [(pin, ref)] * count
        return wishes


def _wants_store_room(node: Node) -> bool:
    return node.is_low_on_room() or any(each.lacks_room is Room.STORE for each in node.workers)


async def _warm_up(pin: CheckpointWorker, ref: CheckpointRef) -> WarmGuest:
    """It runs for a moment, with no network and no credentials."""
    deps, staged = pin.deps, pin.store.layout.scratch / f"warm-{secrets.token_hex(8)}"
    checkpoint, files = await asyncio.to_thread(restore.verified_files, pin, ref)
    manifest, disk, verified_at = checkpoint.manifest, checkpoint.directory / DISK, time.monotonic()
    if manifest.machine.image.table in pin.store.blobs.partial:
        raise AgentError(Reason.SOURCE_NOT_READY, "its image is not whole yet")
    assert manifest.runtime
    nobodys = Credentials(pin.namespace, Audit(str(pin), logs_requests=False))
    with deps.warm.warming_up() as warm_up:
        async with AsyncExitStack() as unless_warm:
            unless_warm.push_async_callback(asyncio.to_thread, durable.discard, staged)
            await asyncio.to_thread(assembly.stage_drives, staged, {DISK: disk})
            async with deps.launcher.starting(
                None, manifest.runtime, ref.size, {DISK: staged / DISK}, files, CLOSED, nobodys
            ) as vm:
                warm_up.vm = vm
                await vm.api.restore()
                await _rehearse(vm, manifest, deps.settings.timeouts.boot)
                await vm.freeze_for_a_quick_thaw()
                if vm.written() > _MOST_WRITTEN_MIB * MIB:
                    raise AgentError(Reason.QUOTA_EXCEEDED, f"it wrote more than {_MOST_WRITTEN_MIB} MiB")
                assert vm.uplink
                inherited = pin.record.network and pin.record.network.egress
                await vm.uplink.enforce(deps.warm.last_egress.get(ref.id) or inherited or OPEN)
            unless_warm.pop_all()
    return WarmGuest(ref.id, ref.size, vm, staged / DISK, [disk, *files.values()], verified_at)


async def _rehearse(vm: Vm, manifest: Manifest, timeout: float) -> None:
    """Touch the pages that a start and its first command will need. It keeps its source's name for now."""
    identity = machine.Identity(sandbox_id(manifest.sandbox_uid), manifest.index or 0, is_new=True)
    await machine.renew(vm.channel, manifest.sandbox_name, identity, timeout)
    async with Runner(vm, Workload(), timeout).running(Program(["true"]), _COMMAND_SECONDS) as process:
        await exit_code_of(process)
