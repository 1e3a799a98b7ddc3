"""Kernels and programs from Debian's signed archive, unpacked and never installed.

The pin is the release, and with it the kernel series: Debian withdraws each build when the next one comes.
"""

import shutil
from pathlib import Path

from emberbox_local.downloads import kernels
from emberbox_local.downloads.cache import cached
from emberbox_local.shell import run

RELEASE = "trixie"


def unpack(packages: list[str], target: Path) -> None:
    options = ["--mode=chrootless", "--variant=extract", "--skip=check/chrootless"]
    run("mmdebstrap", *options, f"--include={','.join(packages)}", RELEASE, target)


def files() -> Path:
    """`busybox`, `registry`, `guest/` for the agent, and `node/` with the kernel of an emulated node."""

    def fill(result: Path, root: Path) -> None:
        unpack(["linux-image-amd64", "linux-image-cloud-amd64", "busybox-static", "docker-registry"], root)
        (root / "usr/bin/busybox").rename(result / "busybox")
        (root / "usr/bin/docker-registry").rename(result / "registry")
        for modules in (root / "usr/lib/modules").iterdir():
            image = root / f"boot/vmlinuz-{modules.name}"
            if "cloud" in modules.name:
                kernels.prepare_guest(image, modules, result / "guest")
            else:
                shutil.move(modules, result / "node")
                image.rename(result / "node/vmlinuz")

    return cached(
        f"debian-{RELEASE}", f"Fetching kernels and a registry from Debian {RELEASE} (about 170 MB)", fill
    )
