"""Converts a partial image again when nobody can give the rest of it. That yields the same bytes."""

import asyncio
import logging
import random
from typing import NoReturn

from emberbox_agent.errors import AgentError
from emberbox_agent.images.reference import Reference
from emberbox_agent.lifecycle.node import Node
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.sharing.borrowing import OtherNodes
from emberbox_agent.sharing.questions import ANSWER_SECONDS
from emberbox_node.wire import Need

log = logging.getLogger(__name__)


async def run(node: Node) -> NoReturn:
    """A lender that is only restarting has one round in which to come back."""
    starved, pulls = node.deps.store.blobs.starved, dict[tuple[str, str], asyncio.Task[None]]()
    async with asyncio.TaskGroup() as tasks:
        while True:
            before = set(starved)
            await asyncio.sleep(node.deps.settings.timeouts.longest_retry)
            pulls = {key: each for key, each in pulls.items() if not each.done()}
            for table in before & starved:
                pullers = [each for each in node.sandboxes_of(table) if each.desired.source.image]
                # Each namespace has its own logins, and must not wait for another's registry.
                for sandbox in random.sample(pullers, len(pullers)):
                    if (key := (table, sandbox.namespace)) not in pulls:
                        pulls[key] = tasks.create_task(_try_to_pull(sandbox))


async def _try_to_pull(sandbox: SandboxWorker) -> None:
    try:
        await _pull_again(sandbox)
    except (AgentError, OSError) as error:
        log.warning("%s: cannot convert its image again: %r", sandbox, error)


async def _pull_again(sandbox: SandboxWorker) -> None:
    deps, image, logins = sandbox.deps, sandbox.machine.image, []
    # Another release's converter has given other bytes, which are of no use to this guest.
    if (record := deps.exchange.records.peek(image.digest)) and record.table != image.table:
        return
    if sandbox.desired.has_pull_secrets:
        logins = (await asyncio.wait_for(sandbox.secrets.request([Need.LOGINS]), ANSWER_SECONDS)).logins
    repository = Reference.parse(sandbox.desired.source.image or "").repository
    peers = OtherNodes(deps.exchange, sandbox.uid)
    pulled = await deps.images.get(f"{repository}@{image.digest}", logins, peers=peers)
    if deps.bucket:
        deps.offers.make(pulled, repository, sandbox.namespace, sandbox.uid)
