"""Once an image is whole, its VMs read the file itself, and its device and its reader go."""

import asyncio
import logging
from typing import NoReturn

from emberbox_agent.errors import AgentError
from emberbox_agent.lifecycle.node import Node
from emberbox_agent.sharing.filling import Filling
from emberbox_agent.vmm.api import VmmError

log = logging.getLogger(__name__)


async def run(node: Node) -> NoReturn:
    async with asyncio.TaskGroup() as tasks:
        while True:
            tasks.create_task(_keep_trying(node, await node.deps.exchange.filled.get()))


async def _keep_trying(node: Node, filling: Filling) -> None:
    while True:
        try:
            return await _retire(node, filling)
        except (AgentError, VmmError, OSError) as error:
            log.warning("an image is still read on demand: %s", error)
        await asyncio.sleep(node.deps.settings.timeouts.longest_retry)


async def _retire(node: Node, filling: Filling) -> None:
    store = node.deps.store
    for sandbox in node.sandboxes_of(filling.shared.id):
        # With these, any start that was given the device has finished. A later one gets the file.
        async with sandbox.inspecting, sandbox.between_steps():
            if sandbox.vm and sandbox.vm.alive:
                whole = await asyncio.to_thread(store.blobs.verified_path, filling.shared.image.rootfs)
                await sandbox.vm.replace_image(whole, store.verified)
    # Such a record may have a VM too.
    if node.unreadable:
        raise next(iter(node.unreadable.values()))
    await node.deps.exchange.end_filling(filling)
