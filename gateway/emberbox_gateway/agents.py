"""Finding the node agent that runs a Sandbox."""

import itertools
import time
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import aiohttp

from emberbox.errors import ApiError
from emberbox.streams.connection import Connection, open_request
from emberbox_api.kube import Kube, KubeError, resource_path, segment
from emberbox_api.names import Kind
from emberbox_api.sandbox import Phase, Sandbox
from emberbox_api.status import ConditionType, Reason
from emberbox_api.streams import ProcessInfo, Subresource
from emberbox_gateway.errors import HttpError
from emberbox_gateway.moves import Moves
from emberbox_node.client import AgentCallError, AgentClient, agent_address

_PAUSE_PHASES = (Phase.PAUSING, Phase.PAUSED, Phase.RESUMING)
_ADDRESS_SECONDS = 5
"""How long a node's address is cached. A stale one is harmless: an agent answers only for its own node."""
_REATTACH_SECONDS = 30


def is_running(sandbox: Sandbox) -> bool:
    """Unknown counts as running: the operator has lost the node agent, but the gateway may still reach it."""
    return bool(sandbox.status.node_name) and sandbox.status.phase in (Phase.RUNNING, Phase.UNKNOWN)


class Agents:
    def __init__(self, kube: Kube, moves: Moves, session: aiohttp.ClientSession) -> None:
        self._moves = moves
        self._kube = kube
        self._session = session
        self._clients: dict[str, tuple[AgentClient, float]] = {}

    async def on(self, node: str) -> AgentClient:
        if node not in self._clients or self._clients[node][1] < time.monotonic():
            found = await self._kube.request("GET", f"/api/v1/nodes/{segment(node)}")
            if not (address := agent_address(found)):
                raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, f"Node {node} has no address.")
            self._clients[node] = (
                AgentClient(self._session, node, address),
                time.monotonic() + _ADDRESS_SECONDS,
            )
        return self._clients[node][0]

    async def of(self, sandbox: Sandbox) -> AgentClient:
        sandbox = await self._moves.outlast(sandbox)
        status = sandbox.status
        if status.node_name and is_running(sandbox):
            return await self.on(status.node_name)
        ready = status.condition(ConditionType.READY)
        explains = ready and (ready.status != "True" or ready.reason in (Reason.EXPIRED, Reason.POWERED_OFF))
        advice = f"Set its spec.state to Running first: kubectl sandbox resume {sandbox.metadata.name}"
        why = ready.message if ready and explains else advice
        message = f"Sandbox {sandbox.metadata.name} is {status.phase or Phase.PENDING}, not Running. {why}"
        # An attached client keeps reconnecting after LOCKED, and gives up after CONFLICT.
        code = HTTPStatus.LOCKED if status.phase in _PAUSE_PHASES else HTTPStatus.CONFLICT
        raise HttpError(code, message.strip())

    async def that_stores(self, sandbox: Sandbox) -> AgentClient:
        if (node := sandbox.status.node_name) and not sandbox.status.parked:
            return await self.on(node)
        name = sandbox.metadata.name
        message = f"Sandbox {name} is on no node. `kubectl sandbox move {name}` brings it to one, as it is."
        raise HttpError(HTTPStatus.CONFLICT, message)

    async def guest(self, sandbox: Sandbox) -> "Guest":
        return Guest(self, await self.of(sandbox), sandbox)

    async def after_any_move(self, known: Sandbox) -> AgentClient | None:
        """Look the sandbox's node up again. None if that cannot be done now."""
        metadata = known.metadata
        with suppress(KubeError, HttpError):
            body = await self._kube.request(
                "GET", resource_path(Kind.SANDBOX, metadata.namespace, metadata.name)
            )
            sandbox = await self._moves.outlast(Sandbox.model_validate(body))
            if sandbox.metadata.uid == metadata.uid and sandbox.status.node_name:
                return await self.on(sandbox.status.node_name)
        return None


class Guest:
    """Opens the SDK's streams straight to a sandbox's node agent."""

    def __init__(self, agents: Agents, agent: AgentClient, sandbox: Sandbox) -> None:
        self._agents = agents
        self._agent = agent
        self._sandbox = sandbox
        self._uid = sandbox.metadata.uid

    async def open(self, subresource: Subresource, **fields: Any) -> Connection:
        attempts = itertools.count()

        async def dial() -> aiohttp.ClientWebSocketResponse:
            if next(attempts):
                self._agent = await self._agents.after_any_move(self._sandbox) or self._agent
            return await self._dial(subresource)

        request = open_request(uid=self._uid, **fields)
        return await Connection(dial, request, _REATTACH_SECONDS, lambda _: None).start()

    async def processes(self) -> list[ProcessInfo]:
        async with await self.open(Subresource.EXEC, processes=True) as connection:
            return connection.processes

    async def _dial(self, subresource: Subresource) -> aiohttp.ClientWebSocketResponse:
        try:
            return await self._agent.stream(self._uid, subresource)
        except AgentCallError as error:
            raise ApiError(HTTPStatus.SERVICE_UNAVAILABLE, str(error)) from error
