"""Kernels and programs from Debian's signed archive. None is installed on this machine.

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


def install(packages: list[str], archive: Path) -> None:
    """Make a small system in which apt works, as a tar archive."""
    left_out = ("doc/*", "man/*", "locale/*", "info/*")
    options = [f"--dpkgopt=path-exclude=/usr/share/{each}" for each in left_out]
    options += ['--customize-hook=find "$1/usr/lib" -path "*/python3/*/tests" -prune -exec rm -r {} +']
    # It would have this machine's name and resolver.
    options += ['--customize-hook=rm -f "$1/etc/hostname" "$1/etc/resolv.conf"']
    run(
        "mmdebstrap",
        "--variant=apt",
        "--skip=output/dev",
        *options,
        f"--include={','.join(packages)}",
        RELEASE,
        archive,
    )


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

    title = f"Fetching kernels and a registry from Debian {RELEASE} (about 170 MB)"
    return cached(f"kernels-{RELEASE}-{kernels.SELECTION}", title, fill)
