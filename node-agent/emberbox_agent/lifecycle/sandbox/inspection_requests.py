"""Only the operator knows what a namespace runs. So under a cap, an inspection's VM waits for its answer."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from emberbox_agent.errors import AgentError
from emberbox_api.status import Reason
from emberbox_node.wire import Inspection, InspectionAnswer, Size

_ANSWER_SECONDS = 20
_NO_ANSWER = "its namespace has a cap, and no operator has said whether there is room for a VM to read it in"


class InspectionRequests:
    def __init__(self, announce: Callable[[], None]) -> None:
        self.current: Inspection | None = None
        """The namespace is charged for as long as this is reported."""
        self._announce = announce
        self._answer: asyncio.Future[InspectionAnswer] | None = None

    @asynccontextmanager
    async def admitted(self, size: Size, is_capped: bool) -> AsyncIterator[None]:
        """One at a time."""
        self.current = asked = Inspection(id=secrets.token_hex(8), size=size, is_admitted=not is_capped)
        self._announce()
        try:
            if is_capped:
                await self._require_room()
                self.current = asked.model_copy(update={"is_admitted": True})
                self._announce()
            yield
        finally:
            self.current = self._answer = None
            self._announce()

    def deliver(self, answer: InspectionAnswer) -> None:
        """An answer to an earlier request is dropped."""
        if self.current and self.current.id == answer.id and self._answer and not self._answer.done():
            self._answer.set_result(answer)

    async def _require_room(self) -> None:
        self._answer = asyncio.Future()
        try:
            answer = await asyncio.wait_for(self._answer, _ANSWER_SECONDS)
        except TimeoutError as error:
            raise AgentError(Reason.QUOTA_EXCEEDED, _NO_ANSWER) from error
        if answer.refusal:
            raise AgentError(Reason.QUOTA_EXCEEDED, answer.refusal)
