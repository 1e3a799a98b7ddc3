"""Taking the configured Firecracker and guest kernel into the store, where checkpoints can hold them."""

import logging
import re
from pathlib import Path

from emberbox_agent import programs
from emberbox_agent.errors import SetupError
from emberbox_agent.guest import initramfs, protocol
from emberbox_agent.settings import Settings
from emberbox_agent.store import durable
from emberbox_agent.store.blobs import Blobs
from emberbox_agent.store.manifest import Runtime
from emberbox_agent.vmm.api import parse_version

log = logging.getLogger(__name__)

_OLDEST = "1.12.1"
_CORRUPT_DIFFS = ("1.14.0", "1.14.1")
_FAULTS = {
    **dict.fromkeys(_CORRUPT_DIFFS, "it writes corrupt Diff snapshots of guests above 3 GiB"),
    "1.16.0": "its jailer cannot open a VM's network namespace",
}


async def install(settings: Settings, blobs: Blobs) -> Runtime:
    files = (
        settings.firecracker / "firecracker",
        settings.firecracker / "jailer",
        settings.guest_kernel / "vmlinux",
    )
    if missing := [str(file) for file in files if not file.is_file()]:
        raise SetupError(f"missing: {', '.join(missing)}")
    firecracker, jailer, kernel = (blobs.add(file, file.name) for file in files)
    version = await _ask(blobs.path(firecracker), "--version")
    if parse_version(version) < parse_version(_OLDEST):
        raise SetupError(f"Firecracker {version} is too old: use {_OLDEST} or later")
    if fault := _FAULTS.get(version):
        raise SetupError(f"Firecracker {version} is refused, because {fault}: use 1.16.1")
    log.info("new VMs use Firecracker %s", version)
    return Runtime(
        firecracker=firecracker,
        jailer=jailer,
        kernel=kernel,
        firecracker_version=version,
        snapshot_format=await _ask(blobs.path(firecracker), "--snapshot-version"),
        guest_protocol=protocol.VERSION,
    )


def writes_sound_diffs(runtime: Runtime) -> bool:
    """A checkpoint restores with the Firecracker that it holds, which may be one that new VMs are refused."""
    return runtime.firecracker_version not in _CORRUPT_DIFFS


def write_initramfs(settings: Settings, path: Path) -> None:
    """No checkpoint needs this file, since its contents are in the guest's memory."""
    if not initramfs.INIT.is_file():
        raise SetupError("this installation has no guest init: install a C compiler, then Emberbox again")
    durable.write_new(path, initramfs.build(settings.guest_kernel / "modules"), durable.READ_ONLY)


async def _ask(firecracker: Path, flag: str) -> str:
    answer = (await programs.run(firecracker, flag)).decode()
    if found := re.search(r"\bv(\d+\.\d+\.\d+)", answer):
        return found[1]
    raise SetupError(f"`firecracker {flag}` printed no version: {answer!r}")
