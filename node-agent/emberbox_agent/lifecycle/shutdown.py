"""SIGTERM means an upgrade of the agent, which VMs outlive, or the end of the node, which they do not."""

import asyncio
import logging
import os
from contextlib import suppress
from typing import NoReturn

from emberbox_agent import programs
from emberbox_agent.lifecycle.node import Node

log = logging.getLogger(__name__)

_ASK_SECONDS = 5
_QUIET_SECONDS = 3
"""The operator's time to ask for an upload, or to hear that one has finished."""
# A kubelet ends pods while logind still delays the shutdown; systemd ends services after it has begun.
_SIGNS_OF_SHUTDOWN = (
    ("org.freedesktop.login1", "PreparingForShutdown", b"b true"),
    ("org.freedesktop.systemd1", "SystemState", b's "stopping"'),
)


def exit_now() -> NoReturn:
    """The agent has one way to end, the one that a crash takes, so that is the one that gets tested."""
    os._exit(0)


async def terminate(node: Node) -> NoReturn:
    try:
        if await _node_is_going_down():
            log.info("the node is shutting down: pausing its sandboxes")
            for failure in await node.suspend():
                log.error("not paused: %s", failure)
            if node.deps.bucket:
                await _outlast_uploads(node)
        # There may be no next agent to remove them.
        await node.deps.launcher.spares.close()
        await node.deps.warm.close()
    except Exception:
        log.exception("cannot shut down cleanly")
    exit_now()


async def _outlast_uploads(node: Node) -> None:
    """The machine may never return. Whoever is ending it sets the limit to this wait."""
    quiet_for = 0
    while quiet_for < _QUIET_SECONDS:
        await asyncio.sleep(1)
        states = (state for worker in node.workers for state in worker.uploads.values())
        quiet_for = 0 if any(not (each.result or each.problem) for each in states) else quiet_for + 1


async def _node_is_going_down() -> bool:
    for service, name, expected in _SIGNS_OF_SHUTDOWN:
        with suppress(programs.ProgramError, TimeoutError):
            async with asyncio.timeout(_ASK_SECONDS):
                path = "/" + service.replace(".", "/")
                answer = await programs.run(
                    "busctl", "get-property", service, path, f"{service}.Manager", name
                )
            if answer.strip() == expected:
                return True
    return False
