"""Starting VMs under the jailer, finding them again, and removing those that nobody owns."""

import asyncio
import itertools
import logging
import os
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NoReturn

from emberbox_agent import metrics
from emberbox_agent.errors import AgentError
from emberbox_agent.guest.channel import GuestError
from emberbox_agent.network import namespace
from emberbox_agent.network.credentials import Credentials
from emberbox_agent.network.uplink import Network, Uplink
from emberbox_agent.settings import Settings
from emberbox_agent.store import durable
from emberbox_agent.store.manifest import VOLUMES, Runtime
from emberbox_agent.store.store import Store
from emberbox_agent.vmm import console, jail, process
from emberbox_agent.vmm.api import VmmError
from emberbox_agent.vmm.jail import Jail
from emberbox_agent.vmm.spares import Slot, Spares
from emberbox_agent.vmm.vm import Vm, VmRecord
from emberbox_api.network import Egress
from emberbox_api.sizes import MIB
from emberbox_api.status import Reason
from emberbox_node.wire import Size

log = logging.getLogger(__name__)

_CPU_PERIOD = 100_000
# On top of the guest's own: the VMM's I/O thread, and its memory and page tables.
_EXTRA_CPU = 0.5
_EXTRA_MEMORY_MIB = 128
_EXTRA_MEMORY_SHARE = 64
_EXTRA_THREADS = 32
_MAX_OVER_HIGH = 1.25
"""The kernel's throttling grows with the excess, and is at its hardest a fifth above memory.high."""
_NO_GUEST = Size(cpu=1, memory_mib=0, disk_mib=0)


class Launcher:
    def __init__(self, settings: Settings, store: Store, network: Network) -> None:
        self._network = network
        self._settings = settings
        self._jails, self._blobs, self._verified = store.layout.jails, store.blobs, store.verified
        self._uids: set[int] = set()
        self.spares = Spares(settings, self._prepare_spare, self._release)

    @asynccontextmanager
    async def starting(
        self,
        owner: str | None,
        runtime: Runtime,
        size: Size,
        drives: Mapping[str, Path],
        read_only: Mapping[str, Path],
        egress: Egress,
        credentials: Credentials,
    ) -> AsyncIterator[Vm]:
        """Yield a VMM with no guest yet, which can open the `read_only` files. It ends on a failure.

        With no `owner` it counts as a spare, until `hand_over`."""
        spare = self.spares.take(runtime, egress) if owner else None
        slot = spare or self._new_slot(f"{owner}-" if owner else jail.SPARE)

        def attach_files() -> None:
            if spare and owner:
                slot.jail.claim(owner, _limits(size))
            slot.jail.link_files(drives, slot.uid, read_only, self._verified)

        async with self._released_on_failure(slot):
            vm = slot.vm or await self._launch(slot, runtime, size, egress)
            assert vm.uplink
            vm.uplink.credentials = credentials
            await vm.uplink.enforce(egress)
            try:
                with metrics.stage("attach"):
                    await asyncio.to_thread(attach_files)
                vm.record = vm.record.model_copy(
                    update={"jail": slot.jail.id, "volumes": [each for each in drives if each in VOLUMES]}
                )
                yield vm
            finally:
                await asyncio.to_thread(slot.jail.unlink_files, read_only, self._verified)
        slot.output.close()

    async def hand_over(self, vm: Vm, owner: str, egress: Egress, credentials: Credentials) -> None:
        """Give a frozen VM its owner's name and rules."""
        assert vm.uplink
        vm.uplink.credentials = credentials
        await vm.uplink.enforce(egress)
        vm.jail.claim(owner, {})
        vm.record = vm.record.model_copy(update={"jail": vm.jail.id})

    def adopt(self, record: VmRecord, size: Size, credentials: Credentials) -> Vm:
        """The VM may have ended since, or have been left in the middle of a capture."""
        self._uids.add(record.uid)
        vm = Vm(record, self._jail(record.jail), self._uplink_of(record.process), self._settings.timeouts)
        vm.maybe_frozen = True
        try:
            # An earlier release may have set other limits.
            vm.jail.limit(_limits(size))
        except OSError as error:
            if vm.alive:
                log.warning("jail %s keeps the limits that it had: %s", vm.jail.id, error)
        if vm.uplink:
            vm.uplink.credentials = credentials
        return vm

    async def destroy(self, vm: Vm) -> None:
        await vm.destroy()
        self._uids.discard(vm.record.uid)

    def jail_ids(self) -> set[str]:
        return {directory.name for directory in self._jails.glob("firecracker/*")}

    def avoid_uid_of(self, jail_id: str) -> None:
        with suppress(OSError):
            self._uids.add(self._jail(jail_id).root.stat().st_uid)

    async def remove_jail(self, jail_id: str) -> None:
        """For a jail that no record names, whose PID we therefore do not know."""
        found_jail = self._jail(jail_id)
        # Look again after each round: the jailer may have forked just before it was killed.
        while found := await asyncio.to_thread(list, process.started_with("--id", found_jail.vmm_id)):
            for id in found:
                await process.Process(id).kill(self._settings.timeouts.vmm)
        await asyncio.to_thread(found_jail.remove)

    def _uplink_of(self, vmm: process.ProcessId) -> Uplink | None:
        try:
            inside = namespace.of(vmm.pid)
        except (FileNotFoundError, ProcessLookupError):
            return None
        # Asked afterwards: if the PID has passed to a stranger, that is the stranger's namespace.
        with suppress(FileNotFoundError, ProcessLookupError):
            if process.ProcessId.of(vmm.pid) == vmm:
                return self._network.adopt(inside)
        os.close(inside)
        return None

    def _jail(self, id: str) -> Jail:
        return Jail(self._jails, self._settings.cgroup_parent, id)

    def _new_slot(self, prefix: str) -> Slot:
        uid = next(uid for uid in itertools.count(self._settings.first_uid) if uid not in self._uids)
        slot = Slot(self._jail(prefix + secrets.token_hex(8)), uid)
        self._uids.add(uid)
        return slot

    async def _prepare_spare(self, runtime: Runtime, egress: Egress) -> Slot:
        async with self._released_on_failure(slot := self._new_slot(jail.SPARE)):
            for program in (runtime.firecracker, runtime.jailer):
                await asyncio.to_thread(self._blobs.verified_path, program)
            await self._launch(slot, runtime, _NO_GUEST, egress)
        return slot

    async def _launch(self, slot: Slot, runtime: Runtime, size: Size, egress: Egress) -> Vm:
        with metrics.stage("network"):
            slot.uplink = await self._network.create(slot.uid)
            await slot.uplink.enforce(egress)
        with metrics.stage("jail"):
            await asyncio.to_thread(slot.jail.create)
            vmm = await self._run_jailer(slot, slot.uplink, runtime, size)
            process.expose_to_oom_killer(vmm.pid)
            if cpus := self._settings.capacity.cpu:
                slot.jail.set_parent_weight(cpus)
            record = VmRecord(jail=slot.jail.id, uid=slot.uid, process=vmm, runtime=runtime)
            slot.vm = Vm(record, slot.jail, slot.uplink, self._settings.timeouts)
            await slot.vm.api.wait_until_listening()
        return slot.vm

    @asynccontextmanager
    async def _released_on_failure(self, slot: Slot) -> AsyncIterator[None]:
        try:
            yield
        except Exception as error:
            printed = console.read(slot.output)
            await self._release(slot)
            raise_failed_start(error, printed)

    async def _release(self, slot: Slot) -> None:
        slot.output.close()
        if slot.vm:
            slot.vm.close_console()
        if slot.uplink:
            await slot.uplink.close()
        await self.remove_jail(slot.jail.id)
        self._uids.discard(slot.uid)

    async def _run_jailer(
        self, slot: Slot, uplink: Uplink, runtime: Runtime, size: Size
    ) -> process.ProcessId:
        jailer = await asyncio.create_subprocess_exec(
            self._blobs.path(runtime.jailer),
            *("--id", slot.jail.vmm_id, "--exec-file", self._blobs.path(runtime.firecracker)),
            *("--uid", str(slot.uid), "--gid", str(slot.uid), "--chroot-base-dir", self._jails),
            *("--netns", f"/proc/{os.getpid()}/fd/{uplink.inside}", "--new-pid-ns"),
            *("--cgroup-version", "2", "--parent-cgroup", self._settings.cgroup_parent),
            *(word for name, value in _limits(size).items() for word in ("--cgroup", f"{name}={value}")),
            *("--", "--api-sock", jail.API, "--level", "Warning"),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=slot.output,
            stderr=slot.output,
            env={},
            start_new_session=True,
        )
        async with asyncio.timeout(self._settings.timeouts.vmm):
            if status := await jailer.wait():
                raise VmmError(f"the jailer exited with status {status}")
        # No guest has run yet, so this file can still be believed.
        return process.ProcessId.of(int(durable.read(slot.jail.root / "firecracker.pid")))


def _limits(size: Size) -> dict[str, str]:
    memory_mib = size.memory_mib + size.memory_mib // _EXTRA_MEMORY_SHARE + _EXTRA_MEMORY_MIB
    return {
        "cpu.max": f"{int((size.cpu + _EXTRA_CPU) * _CPU_PERIOD)} {_CPU_PERIOD}",
        # Past "high" a VMM waits for the disk. At "max" it would be killed for pages that are being written.
        "memory.high": str(memory_mib * MIB),
        "memory.max": str(int(memory_mib * MIB * _MAX_OVER_HIGH)),
        "pids.max": str(size.cpu + _EXTRA_THREADS),
    }


def raise_failed_start(error: Exception, printed: bytes) -> NoReturn:
    if not isinstance(error, VmmError | GuestError | OSError):
        raise error
    reason = error.reason if isinstance(error, GuestError) else Reason.START_FAILED
    message = f"The VM did not start: {error}. It printed: {console.tail(printed) or 'nothing'}"
    raise AgentError(reason, message) from error
