"""Builds an EROFS filesystem from an OCI layout."""

import asyncio
import sys
from pathlib import Path

from emberbox_agent import programs
from emberbox_agent.images import conversion, oci
from emberbox_agent.images.budget import Budget
from emberbox_agent.images.conversion.errors import TOO_LARGE, TOO_MANY_FILES
from emberbox_agent.images.errors import PullError
from emberbox_agent.settings import Settings
from emberbox_agent.store import durable

COMMAND = (sys.executable, "-PBm", conversion.__name__)

_MESSAGE_LIMIT = 600


async def build(settings: Settings, layout: Path, rootfs: Path, blobs: Path) -> None:
    """Write `rootfs`, and delete the layout. The same image always gives the same bytes.

    It shares what blocks it can with the images in `blobs`."""
    budget, limits = Budget(settings, layout), (settings.images.max_size, settings.images.max_files)
    layers = await asyncio.to_thread(oci.layers_in, layout)
    arguments = map(str, (rootfs, blobs, *limits, *layers))
    try:
        await programs.run(*COMMAND, *arguments, watcher=budget.watch_free_space)
    except programs.ProgramError as error:
        why = error.stderr.splitlines()[-1]
        exceeded = {TOO_LARGE: budget.too_large(), TOO_MANY_FILES: budget.too_many_files()}
        raise exceeded.get(why, PullError(f"it cannot be unpacked: {why[:_MESSAGE_LIMIT]}")) from error
    await asyncio.to_thread(durable.discard, layout)
    budget.require_free_space()
