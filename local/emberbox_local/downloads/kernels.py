"""Getting Debian's kernels into the forms that Firecracker and a small initramfs need.

Usage, for the image's build: python -m emberbox_local.downloads.kernels VMLINUZ MODULES TARGET
"""

import lzma
import re
import struct
import sys
from collections.abc import Iterable
from pathlib import Path

from emberbox_local.shell import LocalError, run

_SETUP_SECTORS_AT, _PAYLOAD_AT = 0x1F1, 0x248
_GUEST_MODULES = ("virtio_mmio", "virtio_blk", "virtio_net", "vmw_vsock_virtio_transport", "erofs", "overlay")


def prepare_guest(bzimage: Path, modules: Path, target: Path) -> None:
    """Write the directory that the agent's setting `guestKernel` names."""
    copy_modules(modules, _GUEST_MODULES, target / "modules")
    (target / "vmlinux").write_bytes(_elf_inside(bzimage))


def _elf_inside(bzimage: Path) -> bytes:
    image = bzimage.read_bytes()
    offset, length = struct.unpack_from("<II", image, _PAYLOAD_AT)
    start = (image[_SETUP_SECTORS_AT] + 1) * 512 + offset
    # The payload ends with its own uncompressed size.
    return run("zstd", "--decompress", "--stdout", input=image[start : start + length - 4])


def copy_modules(modules: Path, wanted: Iterable[str], target: Path) -> None:
    """Copy modules and their dependencies, decompressed and numbered in load order."""
    files = {_name(path): path for path in modules.rglob("*.ko.xz")}
    built_in = {_name(Path(line)) for line in (modules / "modules.builtin").read_text().split()}
    ordered: dict[str, bytes] = {}

    def add(name: str) -> None:
        if name in ordered or name in built_in:
            return
        if name not in files:
            raise LocalError(f"the kernel in {modules} has no module {name}")
        content = lzma.decompress(files[name].read_bytes())
        depends = re.search(rb"\0depends=([^\0]+)\0", content)
        for dependency in depends[1].decode().split(",") if depends else ():
            add(_name(Path(dependency)))
        ordered[name] = content

    # libcrc32c looks its algorithm up by name, and so does not list it.
    for name in ("crc32c_generic", *wanted):
        add(name)
    target.mkdir(parents=True)
    for number, (name, content) in enumerate(ordered.items()):
        (target / f"{number:02}-{name}.ko").write_bytes(content)


def _name(path: Path) -> str:
    return path.name.partition(".")[0].replace("-", "_")


if __name__ == "__main__":
    prepare_guest(*map(Path, sys.argv[1:]))
