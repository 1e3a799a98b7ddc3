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
        # There may be no next agent to remove them.
        await node.deps.launcher.spares.close()
    except Exception:
        log.exception("cannot shut down cleanly")
    exit_now()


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
