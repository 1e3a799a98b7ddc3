"""Runs `tools` and `copier` from `node-agent/guest`. Each is copied into a guest on first use."""

import hashlib
from functools import cache
from pathlib import Path

from emberbox_agent.guest import files
from emberbox_agent.guest.channel import Channel
from emberbox_agent.guest.program import Program


@cache
def _binary(name: str) -> tuple[str, bytes]:
    content = (Path(__file__).with_name("bin") / name).read_bytes()
    return f"/run/emberbox/{name}-{hashlib.sha256(content).hexdigest()[:16]}", content


async def program(channel: Channel, *arguments: object, name: str = "tools") -> Program:
    path, content = _binary(name)
    if not await files.exists(channel, path):
        await files.write(channel, path, content, mode=0o755)
    return Program([path, *map(str, arguments)], stdin=True)
