"""Installing conda-forge's builds, with no conda."""

import asyncio
import os
import sys
from pathlib import Path

from emberbox_local.shell import run


def install(prefix: Path, scratch: Path, *pins: str) -> None:
    # In a process of its own, because the installer's threads do not stop for Ctrl-C.
    run(sys.executable, "-m", __name__, prefix, scratch, *pins)


async def _install(prefix: Path, scratch: Path, pins: list[str]) -> None:
    import rattler

    packages = await rattler.solve(
        ["conda-forge"],
        pins,
        gateway=rattler.Gateway(cache_dir=scratch / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(packages, prefix, cache_dir=scratch / "packages", show_progress=False)


if __name__ == "__main__":
    asyncio.run(_install(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
    # Those threads may still call into Python, which crashes an interpreter that is shutting down.
    os._exit(0)
