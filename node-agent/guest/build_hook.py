"""Compile the guest's programs and the image reader into the wheel, where a compiler for them exists."""

import os
import platform
import shutil
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_FLAGS = ["-std=gnu11", "-D_GNU_SOURCE", "-O2", "-static", "-s", "-fstack-protector-strong"]
_WARNINGS = ["-Wall", "-Wextra", "-Wshadow", "-Werror"]
_PROGRAMS = {
    "init": ["init/*.c"],
    "tools": ["tools/*.c"],
    "copier": ["copier/*.c", "tools/copy.c", "tools/errors.c"],
    "reader": ["../reader/*.c"],
}
_OUTPUT = "node-agent/emberbox_agent/guest/bin"


class GuestProgramsHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        compiler = shutil.which(os.environ.get("CC", "cc"))
        if (platform.system(), platform.machine()) != ("Linux", "x86_64") or not compiler:
            self.app.display_warning(
                "No x86_64 Linux C compiler: this build has the client but runs no node."
            )
            return
        Path(self.root, _OUTPUT).mkdir(exist_ok=True)
        for name, patterns in _PROGRAMS.items():
            sources = sorted(path for each in patterns for path in Path(__file__).parent.glob(each))
            target = Path(self.root, _OUTPUT, name)
            subprocess.run([compiler, *_FLAGS, *_WARNINGS, "-o", target, *sources], check=True)
            build_data["artifacts"].append(f"/{_OUTPUT}/{name}")
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-linux_x86_64"
