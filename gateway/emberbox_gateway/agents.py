"""From a Sandbox to the agent that holds it."""

import time
from http import HTTPStatus

import aiohttp

from emberbox import AsyncSandbox, Config
from emberbox.errors import ApiError
from emberbox_api.kube import Kube, segment
from emberbox_api.sandbox import Phase, Sandbox
from emberbox_api.status import ConditionType, Reason
from emberbox_api.streams import Subresource
from emberbox_gateway.refusals import RefusalError
from emberbox_node.client import AgentCallError, AgentClient, agent_address

_COMING_BACK = (Phase.PAUSING, Phase.PAUSED, Phase.RESUMING)
_ADDRESS_SECONDS = 5
"""An address that has changed meanwhile does no harm, since an agent answers only for its own node."""
_REATTACH_SECONDS = 30


def is_running(sandbox: Sandbox) -> bool:
    """A status that says Unknown is only the operator's view; the agent may answer us all the same."""
    return bool(sandbox.status.node_name) and sandbox.status.phase in (Phase.RUNNING, Phase.UNKNOWN)


class Agents:
    def __init__(self, kube: Kube, session: aiohttp.ClientSession) -> None:
        self._kube = kube
        self._session = session
        self._known: dict[str, tuple[AgentClient, float]] = {}

    async def on(self, node: str) -> AgentClient:
        if node not in self._known or self._known[node][1] < time.monotonic():
            found = await self._kube.request("GET", f"/api/v1/nodes/{segment(node)}")
            if not (address := agent_address(found)):
                raise RefusalError(HTTPStatus.SERVICE_UNAVAILABLE, f"Node {node} has no address.")
            self._known[node] = AgentClient(self._session, node, address), time.monotonic() + _ADDRESS_SECONDS
        return self._known[node][0]

    async def of(self, sandbox: Sandbox) -> AgentClient:
        status = sandbox.status
        if status.node_name and is_running(sandbox):
            return await self.on(status.node_name)
        ready = status.condition(ConditionType.READY)
        tells_why = ready and (ready.status != "True" or ready.reason == Reason.EXPIRED)
        why = ready.message if ready and tells_why else "Set its spec.state to Running first."
        message = f"Sandbox {sandbox.metadata.name} is {status.phase or Phase.PENDING}, not Running. {why}"
        # A client that was attached waits out the first, and gives up at the second.
        code = HTTPStatus.LOCKED if status.phase in _COMING_BACK else HTTPStatus.CONFLICT
        raise RefusalError(code, message.strip())

    async def guest(self, sandbox: Sandbox) -> "Guest":
        return Guest(await self.of(sandbox), sandbox)


class Guest(AsyncSandbox):
    """The SDK's streams, straight to the agent."""

    def __init__(self, agent: AgentClient, sandbox: Sandbox) -> None:
        super().__init__(sandbox.metadata.name, Config(wait=_REATTACH_SECONDS, on_progress=lambda _: None))
        self._agent = agent
        self._uid = self.uid = sandbox.metadata.uid

    async def _dial(self, subresource: Subresource) -> aiohttp.ClientWebSocketResponse:
        try:
            return await self._agent.stream(self.uid, subresource)
        except AgentCallError as error:
            raise ApiError(HTTPStatus.SERVICE_UNAVAILABLE, str(error)) from error
