"""What all that serves the gateway's public port has in common."""

from dataclasses import dataclass
from http import HTTPStatus

from yarl import URL

from emberbox_api import telemetry
from emberbox_api.kube import Kube
from emberbox_api.sandbox import Sandbox
from emberbox_api.status import ConditionType
from emberbox_gateway.agents import Agents, is_running
from emberbox_gateway.directory import Directory
from emberbox_gateway.refusals import RefusalError
from emberbox_gateway.tokens import Purpose, Tokens
from emberbox_gateway.waking import Waking


@dataclass(frozen=True)
class Entrance:
    url: URL
    kube: Kube
    directory: Directory
    tokens: Tokens
    agents: Agents
    waking: Waking

    async def find(self, id: str, token: str, purpose: Purpose) -> Sandbox | None:
        """The token is still to be checked."""
        sandbox = await self.directory.find(id, self.tokens.was_issued(token, id, purpose))
        if not sandbox or sandbox.metadata.deletion_timestamp:
            return None
        telemetry.speak_of(sandbox.kind, sandbox.metadata.namespace, sandbox.metadata.name)
        return sandbox

    async def awake(self, known: Sandbox, condition: ConditionType, afresh: bool = False) -> Sandbox:
        """As far as it may be woken. The caller may have seen it start before the directory did."""
        sandbox = known if is_running(known) and not afresh else await self.directory.afresh(known)
        if not sandbox:
            raise RefusalError(HTTPStatus.NOT_FOUND, "There is no sandbox with this id.")
        return await self.waking.awake(sandbox, condition)
