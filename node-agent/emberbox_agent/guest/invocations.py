"""How running processes were asked for, where init's short label cannot say it all.

The guest keeps this in a file, so that it outlasts a pause and the agent.
"""

import asyncio
import shlex
from contextlib import suppress

from pydantic import TypeAdapter, ValidationError

from emberbox_agent.guest import files, process
from emberbox_agent.guest.channel import Channel, RefusedError
from emberbox_api.streams import Invocation

_PATH = "/run/emberbox/invocations"
_LABEL_LIMIT = 126
_SIZE_LIMIT = 512 << 10
_BY_ID = TypeAdapter(dict[int, Invocation])


class Invocations:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._lock = asyncio.Lock()

    async def add(self, id: int, invocation: Invocation) -> None:
        """What does not fit is left out, and the label then has to do."""
        is_short = len(shlex.join(invocation.command).encode()) <= _LABEL_LIMIT
        if is_short and not (invocation.env or invocation.working_dir):
            return
        async with self._lock:
            running = {each.id for each in await process.list_all(self._channel) if not each.ended}
            kept = {each: how for each, how in (await self.read()).items() if each in running}
            if id in running and len(content := _BY_ID.dump_json(kept | {id: invocation})) <= _SIZE_LIMIT:
                with suppress(RefusedError):
                    await files.write(self._channel, _PATH, content, 0o600)

    async def read(self) -> dict[int, Invocation]:
        with suppress(RefusedError, ValidationError):
            if len(content := await files.read(self._channel, _PATH) or b"") <= _SIZE_LIMIT:
                return _BY_ID.validate_json(content)
        return {}
