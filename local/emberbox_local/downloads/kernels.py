"""Getting Debian's kernels into the forms that Firecracker and a small initramfs need.

Usage, for the image's build: python -m emberbox_local.downloads.kernels VMLINUZ MODULES TARGET
"""

import hashlib
import lzma
import re
import shutil
import struct
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from emberbox_local.shell import LocalError, run

_SETUP_SECTORS_AT, _PAYLOAD_AT = 0x1F1, 0x248
_GUEST_MODULES = (
    "virtio_mmio",
    "virtio_blk",
    "virtio_net",
    "virtio_balloon",
    "vmw_vsock_virtio_transport",
    "erofs",
    "overlay",
)
# Every guest has these in its memory, so they are only what containers, VPNs and common tools use.
_ON_DEMAND = [
    "bridge",
    "br_netfilter",
    "veth",
    "tun",
    "dummy",
    "loop",
    "binfmt_misc",
    "autofs4",
    "tcp_diag",
    "udp_diag",
    "unix_diag",
    "nf_conntrack_netlink",
    "nft_chain_nat",
    "nft_compat",
    "nft_ct",
    "nft_fib_inet",
    "nft_limit",
    "nft_masq",
    "nft_nat",
    "nft_redir",
    "nft_reject_inet",
    "iptable_filter",
    "iptable_mangle",
    "iptable_nat",
    "iptable_raw",
    "ip6table_filter",
    "ip6table_nat",
    "ip6table_raw",
    "ipt_REJECT",
    "xt_addrtype",
    "xt_comment",
    "xt_conntrack",
    "xt_mark",
    "xt_MASQUERADE",
    "xt_multiport",
    "xt_nat",
    "xt_owner",
    "xt_REDIRECT",
    "xt_tcpudp",
]
SELECTION = hashlib.sha256(repr((_GUEST_MODULES, _ON_DEMAND)).encode()).hexdigest()[:8]
"""For the name of a cache, so that one with other modules is not used."""


def prepare_guest(bzimage: Path, modules: Path, target: Path) -> None:
    """Write the directory that the agent's setting `guestKernel` names."""
    copy_modules(modules, _GUEST_MODULES, target / "modules")
    _copy_on_demand(modules, target / "modules/on-demand")
    (target / "vmlinux").write_bytes(_elf_inside(bzimage))


def _elf_inside(bzimage: Path) -> bytes:
    image = bzimage.read_bytes()
    offset, length = struct.unpack_from("<II", image, _PAYLOAD_AT)
    start = (image[_SETUP_SECTORS_AT] + 1) * 512 + offset
    # The payload ends with its own uncompressed size.
    return run("zstd", "--decompress", "--stdout", input=image[start : start + length - 4])


def copy_modules(modules: Path, wanted: Iterable[str], target: Path) -> None:
    """Copy modules and their dependencies, decompressed and numbered in load order."""
    target.mkdir(parents=True)
    # libcrc32c looks its algorithm up by name, and so does not list it.
    for number, (name, path) in enumerate(_in_load_order(modules, ("crc32c_generic", *wanted)).items()):
        (target / f"{number:02}-{name}.ko").write_bytes(lzma.decompress(path.read_bytes()))


def _copy_on_demand(modules: Path, target: Path) -> None:
    """Make a directory as modprobe expects in /lib/modules, with the modules still compressed."""
    with tempfile.TemporaryDirectory() as root:
        (staged := Path(root, "lib/modules", modules.name)).mkdir(parents=True)
        for name, path in _in_load_order(modules, (*_ON_DEMAND, "overlay")).items():
            shutil.copy(path, staged / f"{name}.ko.xz")
        shutil.copy(modules / "modules.builtin", staged)
        for unneeded in ("modules.order", "modules.builtin.modinfo"):
            (staged / unneeded).touch()
        run("depmod", "--basedir", root, modules.name)
        shutil.copytree(staged, target, ignore=shutil.ignore_patterns("modules.symbols*"))


def _in_load_order(modules: Path, wanted: Iterable[str]) -> dict[str, Path]:
    files = {_name(path): path for path in modules.rglob("*.ko.xz")}
    built_in = {_name(Path(line)) for line in (modules / "modules.builtin").read_text().split()}
    ordered: dict[str, Path] = {}

    def add(name: str) -> None:
        if name in ordered or name in built_in:
            return
        if name not in files:
            raise LocalError(f"the kernel in {modules} has no module {name}")
        depends = re.search(rb"\0depends=([^\0]+)\0", lzma.decompress(files[name].read_bytes()))
        for dependency in depends[1].decode().split(",") if depends else ():
            add(_name(Path(dependency)))
        ordered[name] = files[name]

    for name in wanted:
        add(name)
    return ordered


def _name(path: Path) -> str:
    return path.name.partition(".")[0].replace("-", "_")


if __name__ == "__main__":
    prepare_guest(*map(Path, sys.argv[1:]))
