"""Builds an EROFS filesystem from an OCI layout."""

import asyncio
import os
import re
from pathlib import Path

from emberbox_agent import programs
from emberbox_agent.images import oci
from emberbox_agent.images.budget import Budget
from emberbox_agent.images.errors import PullError
from emberbox_agent.settings import Settings
from emberbox_agent.store import durable

_MESSAGE_LIMIT = 600


async def build(settings: Settings, layout: Path, rootfs: Path) -> None:
    """Unpack the layout, delete it, and write `rootfs`. umoci keeps every path and link inside the tree."""
    tree = layout.with_name("tree")
    budget = Budget(settings, tree)
    try:
        # Pass a descriptor, because umoci would split a path at a colon.
        with durable.opened(layout, os.O_RDONLY) as fd:
            unpack = ("raw", "unpack", "--image", f"/proc/self/fd/{fd}:{oci.LAYOUT_TAG}", tree)
            # The umask sets the mode of directories that a layer implies but does not list.
            await programs.run("umoci", *unpack, pass_fds=[fd], umask=0o022, watcher=budget.watch)
        await budget.check()
        await asyncio.to_thread(durable.discard, layout)
        await programs.run("mkfs.erofs", "--quiet", rootfs, tree, watcher=budget.watch_free_space)
    except programs.ProgramError as error:
        last_line = error.stderr.splitlines()[-1].replace(str(tree), "")
        message = re.sub(r"^\W+", "", last_line)[-_MESSAGE_LIMIT:]
        raise PullError(f"it cannot be unpacked: {message}") from error
