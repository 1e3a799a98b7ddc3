"""Firecracker's HTTP API, in the shapes that each supported version accepts."""

import asyncio
import json
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_exponential

from emberbox_agent.network import namespace
from emberbox_agent.settings import Timeouts
from emberbox_agent.store.manifest import VOLUMES
from emberbox_agent.vmm import jail
from emberbox_agent.vmm.jail import Jail
from emberbox_api.network import RateLimits
from emberbox_api.sizes import to_bytes
from emberbox_node.wire import Size

KERNEL = "vmlinux"
INITRAMFS = "initramfs"
STATE = "state"
MEMORY = "memory"

_GUEST_CID = 3
_ANSWER_LIMIT = 64 << 10
_STATUS = re.compile(rb"HTTP/1\.[01] (\d{3})")
_LENGTH = re.compile(rb"\ncontent-length: *(\d{1,9})", re.IGNORECASE)
# The default cache ignores the guest's flushes.
_WRITABLE: dict[str, object] = {"is_read_only": False, "cache_type": "Writeback"}
_KERNEL_ARGUMENTS = (
    "console=ttyS0 quiet reboot=k panic=-1 pci=off clocksource=kvm-clock cryptomgr.notests"
    " i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd"
)


class VmmError(Exception):
    """Firecracker may or may not have done what it was asked."""


class RejectedError(VmmError):
    """Firecracker answered with an error."""


def parse_version(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split("."))


def command_line(more: Sequence[str]) -> str:
    """What follows `--` goes to the guest's init."""
    return " ".join([_KERNEL_ARGUMENTS, *more, f"-- {namespace.GUEST_ADDRESS} {namespace.TAP_ADDRESS}"])


def _bucket(per_second: int | None) -> dict[str, int]:
    """An empty one lifts the limit."""
    return {"size": per_second or 0, "refill_time": 1000 if per_second else 0}


class Firecracker:
    def __init__(self, jail: Jail, version: str, timeouts: Timeouts) -> None:
        self._jail = jail
        self._version = parse_version(version)
        self._timeouts = timeouts

    async def wait_until_listening(self) -> None:
        """The socket exists a moment before it accepts, and nothing announces either."""
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(OSError),
            wait=wait_exponential(multiplier=0.0005, max=0.02),
            stop=stop_after_delay(self._timeouts.vmm),
            reraise=True,
        )
        async for attempt in retrying:
            with attempt:
                self._jail.dial(jail.API).close()

    async def boot(
        self, size: Size, kernel_arguments: Sequence[str], reports_free_pages: bool = False
    ) -> None:
        machine = {"vcpu_count": size.cpu, "mem_size_mib": size.memory_mib, "track_dirty_pages": True}
        source = {
            "kernel_image_path": KERNEL,
            "initrd_path": INITRAMFS,
            "boot_args": command_line(kernel_arguments),
        }
        await self._request("PUT", "/machine-config", machine)
        await self._request("PUT", "/boot-source", source)
        drives: tuple[tuple[str, str, dict[str, object]], ...] = (
            ("image", jail.IMAGE, {"is_read_only": True}),
            ("disk", jail.DISK, _WRITABLE),
            *((id, jail.NO_VOLUME, _WRITABLE) for id in VOLUMES),
        )
        for id, path, options in drives:
            drive = {"drive_id": id, "path_on_host": path, "is_root_device": False, **options}
            await self._request("PUT", f"/drives/{id}", drive)
        interface = {"iface_id": "eth0", "host_dev_name": namespace.TAP, "guest_mac": namespace.GUEST_MAC}
        await self._request("PUT", "/network-interfaces/eth0", interface)
        await self._request("PUT", "/vsock", {"guest_cid": _GUEST_CID, "uds_path": jail.VSOCK})
        if reports_free_pages and self._version >= (1, 14):
            # It is never inflated. The guest only reports what it has freed, and the VMM drops those pages.
            balloon = {"amount_mib": 0, "deflate_on_oom": False, "free_page_reporting": True}
            await self._request("PUT", "/balloon", balloon)
        await self._request("PUT", "/actions", {"action_type": "InstanceStart"}, self._timeouts.boot)

    async def restore(self) -> None:
        """The memory file is mapped privately, so pages load as the guest touches them."""
        # A snapshot does not remember that it tracked dirty pages.
        tracking = "track_dirty_pages" if self._version >= (1, 13) else "enable_diff_snapshots"
        memory = {"backend_type": "File", "backend_path": MEMORY}
        body = {"snapshot_path": STATE, "mem_backend": memory, tracking: True, "resume_vm": True}
        await self._request("PUT", "/snapshot/load", body, self._timeouts.boot)

    async def fill_drive(self, volume: str) -> None:
        await self._request("PATCH", f"/drives/{volume}", {"drive_id": volume, "path_on_host": volume})

    async def reopen_image(self) -> None:
        await self._request("PATCH", "/drives/image", {"drive_id": "image", "path_on_host": jail.IMAGE})

    async def throttle(self, limits: RateLimits, volumes: list[str]) -> None:
        """A snapshot keeps these."""
        network, disk = (
            _bucket(to_bytes(rate) if rate else None)
            for rate in (limits.network_bytes_per_second, limits.disk_bytes_per_second)
        )
        interface = {f"{way}_rate_limiter": {"bandwidth": network} for way in ("rx", "tx")}
        await self._request("PATCH", "/network-interfaces/eth0", {"iface_id": "eth0", **interface})
        limiter = {"bandwidth": disk, "ops": _bucket(limits.disk_operations_per_second)}
        for id in ("image", "disk", *volumes):
            await self._request("PATCH", f"/drives/{id}", {"drive_id": id, "rate_limiter": limiter})

    async def freeze(self) -> None:
        await self._request("PATCH", "/vm", {"state": "Paused"})

    async def snapshot(self, diff: bool, state: str = STATE) -> None:
        body = {"snapshot_type": "Diff" if diff else "Full", "snapshot_path": state, "mem_file_path": MEMORY}
        await self._request("PUT", "/snapshot/create", body, self._timeouts.snapshot)

    async def thaw_after_snapshot(self) -> None:
        await self._request("PATCH", "/vm", {"state": "Resumed"})

    async def thaw_from_unknown_state(self) -> None:
        """On 1.16.0 and 1.16.1 a resume leaves vsock dead unless a snapshot came just before it."""
        # This waits its turn behind any snapshot that an earlier agent asked for.
        about = await self._request("GET", "/", timeout=self._timeouts.snapshot)
        if b'"Paused"' not in about:
            return
        await self._pretend_to_snapshot()
        await self.thaw_after_snapshot()

    async def prepare_thaw(self) -> None:
        """Earlier versions need nothing. There a snapshot's reset of vsock would race the next connection."""
        if self._version >= (1, 16):
            await self._pretend_to_snapshot()

    async def _pretend_to_snapshot(self) -> None:
        """One that fails for want of a directory counts for a thaw, and keeps the dirty bits."""
        with suppress(RejectedError):
            await self.snapshot(diff=True, state="missing/state")

    async def _request(self, method: str, path: str, body: Any = None, timeout: float = 0) -> bytes:
        """By hand, since an HTTP client takes longer to set up than Firecracker does to answer."""
        content = b"" if body is None else json.dumps(body).encode()
        request = f"{method} {path} HTTP/1.1\r\nContent-Length: {len(content)}\r\n\r\n".encode() + content
        try:
            with self._jail.dial(jail.API) as connection:
                async with asyncio.timeout(timeout or self._timeouts.vmm):
                    status, answer = await _exchange(connection, request)
        except OSError as error:
            raise VmmError(
                f"Firecracker did not answer {method} {path}: {str(error) or 'timed out'}"
            ) from error
        if status not in (HTTPStatus.OK, HTTPStatus.NO_CONTENT):
            raise RejectedError(f"Firecracker refused {method} {path}: {answer.decode(errors='replace')}")
        return answer


async def _exchange(connection: socket.socket, request: bytes) -> tuple[int, bytes]:
    loop, received = asyncio.get_running_loop(), b""
    await loop.sock_sendall(connection, request)
    while len(received) < _ANSWER_LIMIT and (piece := await loop.sock_recv(connection, _ANSWER_LIMIT)):
        received += piece
        head, blank_line, answer = received.partition(b"\r\n\r\n")
        status, length = _STATUS.match(head), _LENGTH.search(head)
        if blank_line and status and len(answer) >= (int(length[1]) if length else 0):
            return int(status[1]), answer
    raise ConnectionError("it sent no whole answer")
