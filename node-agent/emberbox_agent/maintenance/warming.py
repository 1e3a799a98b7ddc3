"""Keeps as many warm guests as the pins want, and as the node has room for."""

import asyncio
import logging
import secrets
import time
from collections import Counter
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
from emberbox_api.network import CLOSED, Network
from emberbox_api.status import Reason
from emberbox_node.wire import Size, sandbox_id

log = logging.getLogger(__name__)

_LOOK_SECONDS = 60
_COMMAND_SECONDS = 10


async def run(node: Node) -> NoReturn:
    async with asyncio.TaskGroup() as tasks:
        await _Warmer(node, tasks).run()


class _Warmer:
    def __init__(self, node: Node, tasks: asyncio.TaskGroup) -> None:
        self._node, self._tasks = node, tasks
        self._pool, self._settings = node.deps.warm, node.deps.settings
        self._failed_until: dict[str, float] = {}
        self._under_way: dict[str, Size] = {}
        """By namespace. Each has one at most."""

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
                self._under_way[pin.namespace] = ref.size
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
            del self._under_way[pin.namespace]

    async def _trim(self) -> list[tuple[CheckpointWorker, CheckpointRef]]:
        """End the guests that are too many. Return the pins that lack one, and that can get one now."""
        node, pool, wanted, pins = self._node, self._pool, Counter[str](), {}
        for pin in () if node.suspended or node.is_short_of_room else node.workers:
            if isinstance(pin, CheckpointWorker) and (ref := pin.record.checkpoint) and ref.has_memory:
                wanted[ref.id] += pin.warm_guests_wanted
                pins[ref.id] = pin, ref
        pool.last_egress = {id: each for id, each in pool.last_egress.items() if wanted[id]}
        sizes = list(self._under_way.values())
        for guest in list(pool.waiting):
            if (
                wanted[guest.checkpoint]
                and guest.vm.alive
                and node.capacity.has_room_for([*sizes, guest.size])
            ):
                wanted[guest.checkpoint] -= 1
                sizes.append(guest.size)
            elif guest in pool.waiting:
                with suppress(OSError):
                    await pool.discard(guest)
        return [
            (pin, ref)
            for pin, ref in (pins[id] for id in +wanted if id not in self._failed_until)
            if len(sizes) < self._settings.spares.most_warm
            and pin.namespace not in self._under_way
            and node.capacity.has_room_for([*sizes, ref.size])
        ]


async def _warm_up(pin: CheckpointWorker, ref: CheckpointRef) -> WarmGuest:
    """It runs for a moment, with no network and no credentials."""
    deps, staged = pin.deps, pin.store.layout.scratch / f"warm-{secrets.token_hex(8)}"
    checkpoint, files = await asyncio.to_thread(restore.verified_files, pin, ref)
    manifest = checkpoint.manifest
    if manifest.volumes or manifest.machine.image.table in pin.store.blobs.partial:
        raise AgentError(Reason.SOURCE_NOT_READY, "it has volumes, or its image is not whole yet")
    assert manifest.runtime
    nobodys = Credentials(pin.namespace, Audit(str(pin), logs_requests=False))
    async with AsyncExitStack() as unless_warm:
        unless_warm.push_async_callback(asyncio.to_thread, durable.discard, staged)
        await asyncio.to_thread(assembly.stage_drives, staged, {DISK: checkpoint.directory / DISK})
        drives = {DISK: staged / DISK}
        async with deps.launcher.starting(
            None, manifest.runtime, ref.size, drives, files, CLOSED, nobodys
        ) as vm:
            await vm.api.restore()
            await _rehearse(vm, manifest, deps.settings.timeouts.boot)
            await vm.freeze_for_a_quick_thaw()
            assert vm.uplink
            inherited = Network().over(pin.record.network).egress
            await vm.uplink.enforce(deps.warm.last_egress.get(ref.id) or inherited or CLOSED)
        unless_warm.pop_all()
    return WarmGuest(ref.id, ref.size, vm, staged / DISK)


async def _rehearse(vm: Vm, manifest: Manifest, timeout: float) -> None:
    """Touch the pages that a start and its first command will need. It keeps its source's name for now."""
    name, id = manifest.sandbox_name, sandbox_id(manifest.sandbox_uid)
    await machine.renew(vm.channel, name, timeout)
    await machine.write_identity(vm.channel, name, id, manifest.index or 0, is_new=True)
    async with Runner(vm, Workload(), timeout).running(Program(["true"]), _COMMAND_SECONDS) as process:
        await exit_code_of(process)
