"""Directories that are made once, and are either complete or absent."""

import shutil
from collections.abc import Callable
from pathlib import Path

from emberbox_local.home import home, locked
from emberbox_local.shell import step


def location(name: str) -> Path:
    return (home() / "downloads").resolve() / name


def cached(name: str, title: str, fill: Callable[[Path, Path], None]) -> Path:
    """Return the directory, calling `fill(result, scratch)` first if it does not exist."""
    directory = location(name)
    if directory.exists():
        return directory
    partial = location("partial")
    with locked(partial):
        if not directory.exists():
            shutil.rmtree(partial, ignore_errors=True)
            try:
                with step(title):
                    for each in ("result", "scratch"):
                        (partial / each).mkdir(parents=True)
                    fill(partial / "result", partial / "scratch")
                (partial / "result").rename(directory)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return directory
