"""How a step gets the values of Secrets and ConfigMaps: it says what it needs, and the operator answers."""

import asyncio

from emberbox_agent.lifecycle.worker import AnyWorker
from emberbox_node.wire import Need, Secrets


class SecretRequests:
    def __init__(self, worker: AnyWorker) -> None:
        self.needs: list[Need] = []
        self._worker = worker
        self._answers: asyncio.Queue[Secrets] = asyncio.Queue()
        self._turn = asyncio.Lock()

    async def ask(self, needs: list[Need]) -> Secrets:
        """For a step."""
        worker = self._worker
        if not needs:
            return Secrets(revision=worker.desired.revision, needs=[])
        with worker.progress.waiting_for(f"the operator to send the values of its {' and '.join(needs)}"):
            return await worker.unless_woken(self.request(needs))

    async def request(self, needs: list[Need]) -> Secrets:
        async with self._turn:
            self._report(needs)
            try:
                return await self._answers.get()
            finally:
                self._report([])

    def deliver(self, secrets: Secrets) -> None:
        """An answer that no step is waiting for is dropped."""
        if self.needs and (secrets.needs, secrets.revision) == (self.needs, self._worker.desired.revision):
            self._answers.put_nowait(secrets)

    def _report(self, needs: list[Need]) -> None:
        self.needs, self._answers = needs, asyncio.Queue()
        self._worker.announce()
