"""The command `emberbox`, with a home of its own."""

import os
import secrets
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from emberbox_local.cluster import Cluster
from emberbox_local.downloads.cache import location

BIN = Path(sys.executable).parent


@contextmanager
def new_home(workspace):
    """With a space and a comma in its name, and the downloads that we have already."""
    home = workspace / f"my home, {secrets.token_hex(2)}"
    home.mkdir()
    location("").mkdir(parents=True, exist_ok=True)
    (home / "downloads").symlink_to(location(""))
    try:
        yield home
    finally:
        Cluster(home / "cluster").down(purge=True)


def environment(home):
    return os.environ | {"EMBERBOX_HOME": str(home)}


def emberbox(home, *arguments, program=BIN / "emberbox"):
    result = subprocess.run(
        [program, *arguments], env=environment(home), cwd="/", capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr
