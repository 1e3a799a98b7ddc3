"""What this machine has, and installing what it lacks."""

import os
import platform
import shutil
from pathlib import Path

from emberbox_local.home import home, locked
from emberbox_local.shell import SEARCH_PATH, LocalError, run_as_root, say, step
from emberbox_node import requirements

_PACKAGES = {
    "mmdebstrap": "mmdebstrap",
    "zstd": "zstd",
    "depmod": "kmod",
    **requirements.PROGRAMS,
    "mkfs.xfs": "xfsprogs",
    "/usr/share/keyrings/debian-archive-keyring.gpg": "debian-archive-keyring",
    "/etc/ssl/certs/ca-certificates.crt": "ca-certificates",
}
QEMU = "qemu-system-x86_64"


def why_not_native() -> str | None:
    """Return why this machine cannot run VMs, if so. On some, /dev/kvm opens and no guest ever boots."""
    if not {"vmx", "svm"} & set(Path("/proc/cpuinfo").read_text().split()):
        return "this CPU shows no hardware virtualisation"
    if not Path("/dev/kvm").exists():
        return "/dev/kvm is missing"
    if not Path("/sys/fs/cgroup/cgroup.controllers").exists():
        return "this machine does not use cgroup v2"
    return None


def require_tools() -> None:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise LocalError(
            f"the local cluster needs x86_64 Linux, not {platform.machine()} {platform.system()}"
        )
    _require(_PACKAGES)


def require_emulator() -> None:
    _require({QEMU: "qemu-system-x86"})


def require_image_tools() -> None:
    """Without root, mmdebstrap needs one of the last two to run packages' scripts."""
    _require(
        {"mkfs.erofs": "erofs-utils", "fakeroot": "fakeroot"}
        | ({"newuidmap": "uidmap", "fakechroot": "fakechroot"} if os.geteuid() else {})
    )


def _require(packages: dict[str, str]) -> None:
    with locked(home() / "packages"):
        if missing := {need: package for need, package in packages.items() if not _is_present(need)}:
            _install(missing)


def _install(missing: dict[str, str]) -> None:
    names = " ".join(missing.values())
    if not shutil.which("apt-get"):
        raise LocalError(f"install these and try again: {', '.join(missing)} (on Debian: {names})")
    if os.geteuid() != 0:
        if not shutil.which("sudo"):
            raise LocalError(f"there is no sudo here. As root, run: apt-get install {names}")
        say(f"sudo is needed to run: apt-get install {names}")
        run_as_root("true")
    with step(f"Installing {names}"):
        run_as_root("apt-get", "update")
        # A fresh machine is often still installing its own updates.
        options = ("--yes", "--no-install-recommends", "--option=DPkg::Lock::Timeout=600")
        run_as_root(
            "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "install", *options, *missing.values()
        )


def _is_present(need: str) -> bool:
    return Path(need).exists() if need.startswith("/") else bool(shutil.which(need, path=SEARCH_PATH))
