"""Usage: python -m emberbox_agent.broker UID AUTHORITIES

AUTHORITIES is a file of the roots that servers are verified by. Stdin is the channel to the node agent.
"""

import asyncio
import socket
import sys
import traceback
from pathlib import Path
from typing import Any

from emberbox_agent.broker import jail, server
from emberbox_agent.broker.channel import Channel


def _report(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Never an error's text, which could quote a header."""
    if (error := context.get("exception")) and not isinstance(error, OSError):
        where = "".join(traceback.format_tb(error.__traceback__))
        print(f"the broker met a {type(error).__name__}:\n{where}", file=sys.stderr, flush=True)


async def main(uid: str, authorities: str) -> None:
    to_servers = server.client_context(Path(authorities).read_text())
    # `ssl` would import this codec on first use.
    "".encode("idna")
    jail.enter(int(uid))
    asyncio.get_running_loop().set_exception_handler(_report)
    await server.serve(Channel(socket.socket(fileno=sys.stdin.fileno())), to_servers)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
