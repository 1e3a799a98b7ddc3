"""Our program for files and ports, `node-agent/guest/tools`. A guest gets it when it first needs it."""

import hashlib
from functools import cache
from pathlib import Path

from emberbox_agent.guest import files
from emberbox_agent.guest.channel import Channel
from emberbox_agent.guest.program import Program


@cache
def _binary() -> tuple[str, bytes]:
    content = (Path(__file__).with_name("bin") / "tools").read_bytes()
    return f"/run/emberbox/tools-{hashlib.sha256(content).hexdigest()[:16]}", content


async def program(channel: Channel, *arguments: object) -> Program:
    path, content = _binary()
    if not await files.exists(channel, path):
        await files.write(channel, path, content, mode=0o755)
    return Program([path, *map(str, arguments)], stdin=True)
