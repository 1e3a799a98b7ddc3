"""What a machine needs to be a node. The agent does not start without it, and `emberbox doctor` lists it."""

import fcntl
import os
import platform
import shutil
from collections.abc import Iterator
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
PROGRAMS = {
    "skopeo": "skopeo",
    "umoci": "umoci",
    "nsenter": "util-linux",
    "nft": "nftables",
    "mkfs.erofs": "erofs-utils",
    "mkfs.ext4": "e2fsprogs",
}
"""Each program, and the Debian package that has it."""

_CONTROLLERS = {"cpu", "memory", "pids"}
_KVM_CREATE_VM = 0xAE01


def check() -> Iterator[tuple[str, str | None]]:
    """Yield each requirement, with what to fix if it is not met."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        found = f"{platform.machine()} {platform.system()}"
        yield "x86_64 Linux", f"nodes must be x86_64 Linux, and this is {found}"
        return
    yield "KVM", _why_no_kvm()
    has_tun = Path("/dev/net/tun").exists()
    yield "tap devices", None if has_tun else "/dev/net/tun is missing: load the kernel module tun"
    controllers = CGROUPS / "cgroup.controllers"
    has_controllers = controllers.exists() and set(controllers.read_text().split()) >= _CONTROLLERS
    advice = f"{CGROUPS} must be cgroup v2, with the controllers cpu, memory and pids"
    yield "cgroups", None if has_controllers else advice
    path = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
    missing = [package for program, package in PROGRAMS.items() if not shutil.which(program, path=path)]
    yield "programs", f"install {' '.join(missing)}, or use Emberbox's image" if missing else None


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
