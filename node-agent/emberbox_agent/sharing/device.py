"""The block device through which VMs read a partial image, and the reader process behind it."""

import asyncio
import fcntl
import hashlib
import logging
import os
import socket
import stat
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import NoReturn

from emberbox_agent import programs
from emberbox_agent.guest.initramfs import INIT
from emberbox_agent.settings import Settings
from emberbox_agent.sharing import nbd
from emberbox_agent.store import durable
from emberbox_agent.store.shared import SharedImage
from emberbox_node.requirements import CGROUPS

log = logging.getLogger(__name__)

READER = INIT.with_name("reader")

_CHECK_SECONDS = 0.5


class Device:
    def __init__(self, settings: Settings, shared: SharedImage) -> None:
        self._shared = shared
        self._cgroup = CGROUPS / f"{settings.cgroup_parent}-readers"
        self._backend = f"emberbox-{hashlib.sha256(bytes(shared.directory)).hexdigest()}"
        self.index = nbd.find(self._backend)
        """None until it is connected. It stays connected when the agent ends, but not when the node does."""

    async def connect(self) -> Path | None:
        """Return its path in the store, or None if this node cannot make one."""
        size, path = self._shared.image.rootfs.length, self._shared.device
        try:
            if self.index is None:
                await _load_module()
                if size % nbd.BLOCK or not nbd.is_loaded():
                    return None
                async with self._new_reader() as link:
                    self.index = await asyncio.to_thread(nbd.connect, self._backend, size, link)
            path.unlink(missing_ok=True)
            os.mknod(path, stat.S_IFBLK, nbd.number(self.index))
            path.chmod(durable.READ_ONLY)
        except OSError as error:
            log.warning("cannot make a device for an image: %s", error)
            return None
        return path

    async def keep_reader(self) -> NoReturn:
        """It ends if it is killed, and whenever a read has waited so long that the kernel hangs up."""
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            try:
                if self.index is not None:
                    async with self._new_reader() as link:
                        await asyncio.to_thread(nbd.reconnect, self.index, self._backend, link)
            except BlockingIOError:
                continue
            except OSError as error:
                log.warning("cannot replace the reader of an image: %s", error)

    async def disconnect(self) -> None:
        """No VM may have it open, or be about to: the next image gets the same number."""
        self._shared.device.unlink(missing_ok=True)
        if self.index is not None:
            await asyncio.to_thread(nbd.disconnect, self.index)
            self.index = None

    @asynccontextmanager
    async def _new_reader(self) -> AsyncIterator[socket.socket]:
        """Yield the kernel's end of its socket. Raise BlockingIOError if there is a reader."""
        shared = self._shared
        with ExitStack() as held:
            # The reader inherits the lock, and has it for as long as it lives.
            fcntl.flock(
                present := held.enter_context(durable.opened(shared.present)), fcntl.LOCK_EX | fcntl.LOCK_NB
            )
            fds = [held.enter_context(durable.opened(shared.data)), present]
            fds += [
                held.enter_context(durable.opened(each, os.O_RDWR))
                for each in (shared.wants, shared.arrivals)
            ]
            its, kernels = map(held.enter_context, socket.socketpair())
            nowhere = asyncio.subprocess.DEVNULL
            reader = await asyncio.create_subprocess_exec(
                READER,
                *map(str, fds),
                stdin=its.fileno(),
                stdout=nowhere,
                stderr=nowhere,
                pass_fds=fds,
                env={},
                start_new_session=True,
            )
            # Outside the agent's cgroup, it outlives the agent's pod.
            self._cgroup.mkdir(exist_ok=True)
            (self._cgroup / "cgroup.procs").write_text(str(reader.pid))
            yield kernels


async def _load_module() -> None:
    """Nothing loads it by itself. The modules are the node's, and not our container's."""
    with suppress(programs.ProgramError):
        if not nbd.is_loaded():
            await programs.run("nsenter", "--target=1", "--mount", "modprobe", "nbd", "nbds_max=0")
