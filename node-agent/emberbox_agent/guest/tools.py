"""Runs `node-agent/guest/tools`, our program for files and ports. It is copied into a guest on first use."""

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
