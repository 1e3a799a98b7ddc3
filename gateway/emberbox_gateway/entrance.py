"""What all that serves the gateway's public port has in common."""

from dataclasses import dataclass, field
from http import HTTPStatus

from yarl import URL

from emberbox_api import telemetry
from emberbox_api.kube import Kube
from emberbox_api.sandbox import Sandbox
from emberbox_api.status import ConditionType
from emberbox_gateway.agents import Agents, is_running
from emberbox_gateway.directory import Directory
from emberbox_gateway.refusals import RefusalError
from emberbox_gateway.renewal import Renewer
from emberbox_gateway.throttle import TokenBucket
from emberbox_gateway.tokens import Purpose, Tokens
from emberbox_gateway.waking import Waker
from emberbox_node.wire import sandbox_id

_READ_RATE, _READ_BURST = 10, 50
"""Of the reads from the API server that requests with no token cause."""


@dataclass(frozen=True)
class Entrance:
    url: URL
    kube: Kube
    directory: Directory
    tokens: Tokens
    agents: Agents
    waker: Waker
    renewer: Renewer
    _reads: TokenBucket = field(default_factory=lambda: TokenBucket(_READ_RATE, _READ_BURST), init=False)

    async def find(self, id: str, token: str, purpose: Purpose) -> Sandbox | None:
        """The token is still to be checked."""
        sandbox = await self.directory.find(id, self.tokens.was_issued(token, id, purpose))
        if not sandbox or sandbox.metadata.deletion_timestamp:
            return None
        telemetry.set_log_subject(sandbox.kind, sandbox.metadata.namespace, sandbox.metadata.name)
        return sandbox

    async def is_stranger(self, id: str, token: str, purpose: Purpose) -> bool:
        """Whether the token is neither this sandbox's, nor one that it had at first."""
        if self.tokens.was_issued(token, id, purpose):
            return False
        sandbox = await self.directory.find(id) if token else None
        return not sandbox or not self.tokens.opens(token, sandbox, purpose)

    async def awake(
        self, known: Sandbox, condition: ConditionType, afresh: bool = False, for_stranger: bool = False
    ) -> Sandbox:
        """As far as it may be woken. The caller may have seen it start before the directory did."""
        sandbox: Sandbox | None = known
        if afresh or not is_running(known):
            if not for_stranger or self._reads.take():
                sandbox = await self.directory.afresh(known)
            else:
                sandbox = await self.directory.find(sandbox_id(known.metadata.uid))
        if not sandbox:
            raise RefusalError(HTTPStatus.NOT_FOUND, "There is no sandbox with this id.")
        return await self.waker.wake(sandbox, condition)
