"""One running microVM."""

import asyncio
import logging
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from emberbox_agent import metrics
from emberbox_agent.guest import machine
from emberbox_agent.guest.channel import Channel, GuestError
from emberbox_agent.guest.invocations import Invocations
from emberbox_agent.guest.readers import Readers
from emberbox_agent.network.uplink import Uplink
from emberbox_agent.settings import Timeouts
from emberbox_agent.store.assembly import Snapshot
from emberbox_agent.store.manifest import Runtime
from emberbox_agent.store.verified import VerifiedFiles
from emberbox_agent.vmm import api, console, interrupts, jail, process
from emberbox_agent.vmm.api import Firecracker
from emberbox_agent.vmm.jail import Jail
from emberbox_agent.vmm.process import Process, ProcessId
from emberbox_api.network import Egress, RateLimits
from emberbox_api.schema import Model

log = logging.getLogger(__name__)

# The first is Firecracker's, and the others are the guest kernel's.
_DISK_ERROR = re.compile(
    rb"Failed to execute \w+ virtio block request|I/O error, dev vd[a-f]|EXT4-fs error \(device vd[b-f]"
)


class Limits(NamedTuple):
    egress: Egress
    rates: RateLimits


class VmRecord(Model):
    """What a later agent needs to adopt the VM."""

    jail: str
    uid: int
    process: ProcessId
    runtime: Runtime
    volumes: list[str] = Field(default_factory=list)


class Vm:
    def __init__(self, record: VmRecord, its_jail: Jail, uplink: Uplink | None, timeouts: Timeouts) -> None:
        """Only one that had ended before it was adopted has no `uplink`."""
        self.record = record
        self.uplink = uplink
        self.rate_limits: RateLimits | None = None
        """None while they are not known."""
        self.index: int | None = None
        """As the guest has been told."""
        self.jail = its_jail
        self.process = Process(record.process)
        self.api = Firecracker(its_jail, record.runtime.firecracker_version, timeouts)
        self.channel = Channel(lambda: its_jail.dial(jail.VSOCK), timeouts)
        self.readers = Readers(self.channel, timeouts.reattach)
        self.invocations = Invocations(self.channel)
        self.maybe_frozen = False
        self.frozen_for_space = False
        """Frozen for want of room in the store. That is apart from `freeze` and `thaw`, and outlasts them."""
        self.may_be_hung = False
        """A request got no answer, and nothing has been heard since."""
        self.had_disk_errors = False
        self._must_stay_frozen = False
        self._switching = asyncio.Lock()
        self._just_snapshotted = False
        self._frozen_at: float | None = None
        self._timeouts = timeouts
        # Kept open, so that it can be read when the VMM has gone.
        self._console = console.of(record.process)
        self.process.exited.add_done_callback(lambda _: self.channel.close("the VM has ended"))

    @property
    def alive(self) -> bool:
        return not self.process.exited.done()

    def limits_applied(self, limits: Limits) -> bool:
        return self.rate_limits == limits.rates and bool(self.uplink and self.uplink.egress == limits.egress)

    async def apply_limits(self, limits: Limits) -> None:
        if self.uplink:
            await self.uplink.enforce(limits.egress)
        if limits.rates != self.rate_limits:
            self.rate_limits = None
            await self.api.throttle(limits.rates, self.record.volumes)
            self.rate_limits = limits.rates

    @asynccontextmanager
    async def frozen_snapshot(self, diff: bool) -> AsyncIterator[Snapshot]:
        """Freeze the guest and have the VMM write it out. The guest stays frozen until `thaw`."""
        with (
            self.jail.empty_file(api.STATE, self.record.uid) as state,
            self.jail.empty_file(api.MEMORY, self.record.uid) as memory,
        ):
            async with self._switching:
                self._must_stay_frozen = True
                await self._freeze()
                with metrics.stage("snapshot"):
                    await interrupts.wait_until_injected(self._timeouts.vmm)
                    await self.api.snapshot(diff)
                self._just_snapshotted = True
            yield Snapshot(state, memory, diff)

    async def freeze(self) -> None:
        async with self._switching:
            self._must_stay_frozen = True
            await self._freeze()

    async def freeze_for_a_quick_thaw(self) -> None:
        await self.freeze()
        await self.api.prepare_thaw()
        # Nobody waits for it yet, so this time is not reported.
        self._just_snapshotted, self._frozen_at = True, None

    async def thaw(self) -> None:
        """Safe to repeat, whatever became of earlier requests."""
        async with self._switching:
            self._must_stay_frozen = False
            await self._thaw_unless_needed()

    async def follow_space(self) -> None:
        """Freeze or thaw as `frozen_for_space` says. It waits for no step, which may be what writes."""
        async with self._switching:
            await (self._freeze() if self.frozen_for_space else self._thaw_unless_needed())

    async def replace_image(self, path: Path, verified: VerifiedFiles) -> None:
        """With a file of the same content, if the VMM has been reading a device."""
        if process.has_block_device(self.record.process.pid):
            link = self.jail.root / jail.IMAGE
            link.unlink(missing_ok=True)
            await asyncio.to_thread(verified.link, path, link)
            try:
                await self.api.reopen_image()
            finally:
                await asyncio.to_thread(verified.unlink, path, link)

    def written(self) -> int:
        """The bytes that the VMM has written to files so far."""
        return process.written(self.record.process.pid)

    def look_for_disk_errors(self) -> bool:
        """Read the console, and return whether it shows the first disk error."""
        with suppress(OSError):
            if not self.had_disk_errors and _DISK_ERROR.search(self.console()):
                self.had_disk_errors = True
                return True
        return False

    async def _freeze(self) -> None:
        self.maybe_frozen, self._just_snapshotted = True, False
        self._frozen_at = self._frozen_at or time.monotonic()
        self.channel.suspend()
        await self.api.freeze()

    async def _thaw_unless_needed(self) -> None:
        if not self.maybe_frozen or self._must_stay_frozen or self.frozen_for_space:
            return
        certain, self._just_snapshotted = self._just_snapshotted, False
        try:
            await (self.api.thaw_after_snapshot() if certain else self.api.thaw_from_unknown_state())
            if self._frozen_at:
                metrics.note("frozen", time.monotonic() - self._frozen_at)
            self.maybe_frozen, self._frozen_at = False, None
        finally:
            # After a failure too: commands should then time out, and not wait for ever.
            self.channel.resume()

    def console(self) -> bytes:
        return console.read(self._console) if self._console else b""

    def discard_snapshot_files(self) -> None:
        """Those of a capture that an earlier agent did not finish."""
        for name in (api.STATE, api.MEMORY):
            (self.jail.root / name).unlink(missing_ok=True)

    async def shut_down(self) -> None:
        """Ask the guest to end its processes and flush its disk, and wait. It may not oblige."""
        grace, because = self._timeouts.shutdown, "the sandbox was stopped"
        try:
            await self.thaw()
            await machine.shut_down(self.channel, grace, because)
        except (GuestError, api.VmmError) as error:
            if self.alive:
                log.warning("jail %s: no answer to the request to shut down: %s", self.jail.id, error)
        self.channel.close(because)
        left = grace + self._timeouts.guest
        while left > 0:
            if await self.process.wait(step := min(left, 1)):
                return
            # Time during which it is frozen is not the guest's to use.
            left -= 0 if self.frozen_for_space else step
        log.warning("jail %s: the guest did not shut down, so unflushed writes are lost", self.jail.id)

    async def destroy(self) -> None:
        await self.process.kill(self._timeouts.vmm)
        if self.uplink:
            await self.uplink.close()
        await asyncio.to_thread(self.jail.remove)
        self.close_console()

    def close_console(self) -> None:
        if self._console:
            self._console.close()
            self._console = None
