"""How a step gets the values of Secrets and ConfigMaps: it shows what it needs, and the operator answers."""

import asyncio
from typing import Any

from emberbox_agent.lifecycle.resident import Resident
from emberbox_node.wire import Need, Secrets


class Mailbox:
    def __init__(self, owner: Resident[Any, Any]) -> None:
        self.needs: list[Need] = []
        self._owner = owner
        self._answers: asyncio.Queue[Secrets] = asyncio.Queue()

    async def ask(self, needs: list[Need]) -> Secrets:
        if not needs:
            return Secrets(revision=self._owner.desired.revision, needs=[])
        self._show(needs)
        try:
            with self._owner.waiting_for(f"the operator to send the values of its {' and '.join(needs)}"):
                return await self._owner.unless_woken(self._answers.get())
        finally:
            self._show([])

    def deliver(self, secrets: Secrets) -> None:
        """What nobody is waiting for is dropped."""
        if self.needs and (secrets.needs, secrets.revision) == (self.needs, self._owner.desired.revision):
            self._answers.put_nowait(secrets)

    def _show(self, needs: list[Need]) -> None:
        self.needs, self._answers = needs, asyncio.Queue()
        self._owner.node.announce(self._owner.desired.uid)
