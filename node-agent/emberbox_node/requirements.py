"""What a machine needs to be a node. The agent does not start without it, and `emberbox doctor` lists it."""

import ctypes
import fcntl
import os
import platform
import shutil
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from emberbox_node import netlink

CGROUPS = Path("/sys/fs/cgroup")
PROGRAMS = {
    "skopeo": "skopeo",
    "nsenter": "util-linux",
    "nft": "nftables",
    "mkfs.ext4": "e2fsprogs",
}
"""Each program, and the Debian package that has it."""

_CONTROLLERS = {"cpu", "memory", "pids"}
_KVM_CREATE_VM = 0xAE01
_CLONE_NEWNET, _SYS_FSOPEN = 0x40000000, 430
_RTM_NEWLINK, _IFLA_LINKINFO, _IFLA_INFO_KIND, _LINK_HEADER = 16, 18, 1, bytes(16)


def check() -> Iterator[tuple[str, str | None]]:
    """Yield each requirement, with what to fix if it is not met."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        found = f"{platform.machine()} {platform.system()}"
        yield "x86_64 Linux", f"nodes must be x86_64 Linux, and this is {found}"
        return
    yield "KVM", _why_no_kvm()
    has_tun = Path("/dev/net/tun").exists()
    yield "tap devices", None if has_tun else "/dev/net/tun is missing: load the kernel module tun"
    # In a thread, since that is left in a network namespace of its own.
    with ThreadPoolExecutor() as threads:
        yield "veth devices", threads.submit(_why_no_veth).result()
    controllers = CGROUPS / "cgroup.controllers"
    has_controllers = controllers.exists() and set(controllers.read_text().split()) >= _CONTROLLERS
    advice = f"{CGROUPS} must be cgroup v2, with the controllers cpu, memory and pids"
    yield "cgroups", None if has_controllers else advice
    path = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
    missing = [package for program, package in PROGRAMS.items() if not shutil.which(program, path=path)]
    yield "programs", f"install {' '.join(missing)}, or use Emberbox's image" if missing else None


def check_for_a_pool() -> Iterator[tuple[str, str | None]]:
    """The agent needs these only if its data directory has no reflinks, and is only slower without."""
    if platform.system() != "Linux":
        return
    needless = "or put the data directory on a filesystem with reflinks"
    try:
        os.close(os.open("/dev/loop-control", os.O_RDWR))
        yield "loop devices", None
    except OSError as error:
        yield (
            "loop devices",
            f"cannot open /dev/loop-control ({error.strerror}): load the module loop, {needless}",
        )
    if (fd := ctypes.CDLL(None, use_errno=True).syscall(_SYS_FSOPEN, b"xfs", 0)) >= 0:
        os.close(fd)
    cause = os.strerror(ctypes.get_errno())
    yield "XFS", f"cannot mount XFS ({cause}): load the module xfs, {needless}" if fd < 0 else None


def _why_no_veth() -> str | None:
    if ctypes.CDLL(None).unshare(_CLONE_NEWNET):
        return "cannot make a network namespace: run as root"
    kind = netlink.attribute(_IFLA_LINKINFO, netlink.attribute(_IFLA_INFO_KIND, b"veth"))
    try:
        netlink.request(socket.NETLINK_ROUTE, _RTM_NEWLINK, netlink.CREATE, _LINK_HEADER + kind)
    except OSError as error:
        return f"cannot make a veth pair ({error.strerror}): load the kernel module veth"
    return None


def _why_no_kvm() -> str | None:
    if not {"vmx", "svm"} & set(Path("/proc/cpuinfo").read_text().split()):
        return "this CPU has neither vmx nor svm: enable hardware virtualisation, or nested virtualisation"
    try:
        with Path("/dev/kvm").open("r+b", buffering=0) as kvm:
            os.close(fcntl.ioctl(kvm, _KVM_CREATE_VM, 0))
    except FileNotFoundError:
        return "/dev/kvm is missing: load the kernel module kvm_intel or kvm_amd"
    except OSError as error:
        return f"/dev/kvm cannot create a VM ({error.strerror}): run as root, and stop any other hypervisor"
    return None
