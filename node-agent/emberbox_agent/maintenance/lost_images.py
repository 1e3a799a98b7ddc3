"""Converts a partial image again when nobody can give the rest of it. That yields the same bytes."""

import asyncio
import logging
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
    starved = node.deps.store.blobs.starved
    while True:
        before = set(starved)
        await asyncio.sleep(node.deps.settings.timeouts.longest_retry)
        for table in before & starved:
            # One try for each login, since another namespace's may work.
            pullers = {
                (each.namespace, each.desired.source.image): each
                for each in node.sandboxes_of(table)
                if each.desired.source.image
            }
            for sandbox in pullers.values():
                try:
                    if table in starved:
                        await _pull_again(sandbox)
                except (AgentError, OSError) as error:
                    log.warning("%s: cannot convert its image again: %r", sandbox, error)


async def _pull_again(sandbox: SandboxWorker) -> None:
    deps, image, logins = sandbox.deps, sandbox.machine.image, []
    # Other tools have given other bytes, which are of no use to this guest.
    if (record := deps.exchange.records.peek(image.digest)) and record.table != image.table:
        return
    if sandbox.desired.has_pull_secrets:
        logins = (await asyncio.wait_for(sandbox.secrets.request([Need.LOGINS]), ANSWER_SECONDS)).logins
    reference = f"{Reference.parse(sandbox.desired.source.image or '').repository}@{image.digest}"
    await deps.images.get(reference, logins, peers=OtherNodes(deps.exchange, sandbox.uid))
