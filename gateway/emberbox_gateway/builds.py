"""Where contexts and the logs of builds are. The gateway keeps neither, and passes them on."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from http import HTTPStatus

from aiohttp import WSMsgType, web

from emberbox_api.checkpoint import Checkpoint
from emberbox_api.kube import Kube, KubeError
from emberbox_api.names import NODE_LABEL
from emberbox_api.steps import LogPage
from emberbox_api.streams import MESSAGE_LIMIT
from emberbox_gateway.agents import Agents
from emberbox_gateway.errors import HttpError
from emberbox_node.affinity import in_build_order
from emberbox_node.client import STREAM_HEARTBEAT_SECONDS, AgentCallError, AgentClient

_LIST_SECONDS = 5
_ATTEMPT_LIMIT = 8
_UNPLACED_SECONDS = 0.1


class Builds:
    def __init__(self, kube: Kube, agents: Agents) -> None:
        self._kube, self._agents = kube, agents
        self._nodes: list[str] = []
        self._listed_until = 0.0

    async def home(self, namespace: str, context: str) -> tuple[AgentClient, bool]:
        """Return the node agent that takes the namespace's contexts, and whether it has this one."""
        async for found in self._asking(namespace, context):
            return found
        raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, "No node agent that can build a template answers.")

    async def read(self, namespace: str, context: str, limit: int) -> bytes | None:
        async for agent, is_present in self._asking(namespace, context):
            if is_present:
                content = b""
                async for piece in agent.read_context(namespace, context):
                    if len(content := content + piece) > limit:
                        return None
                return content
        return None

    async def log(self, checkpoint: Checkpoint, offset: int, wait: bool) -> LogPage:
        if not (node := checkpoint.status.built_on):
            await asyncio.sleep(_UNPLACED_SECONDS * wait)
            return LogPage()
        metadata = checkpoint.metadata
        return await (await self._agents.on(node)).build_log(metadata.namespace, metadata.uid, offset, wait)

    async def receive(self, request: web.Request, namespace: str, context: str) -> web.StreamResponse:
        """We say whether it is `present`. If not, the client sends it and then any text, and we answer."""
        agent, is_present = await self.home(namespace, context)
        socket = web.WebSocketResponse(
            max_msg_size=MESSAGE_LIMIT, compress=False, heartbeat=STREAM_HEARTBEAT_SECONDS
        )
        if not socket.can_prepare(request):
            return web.json_response({"present": is_present})

        async def pieces() -> AsyncIterator[bytes]:
            while (message := await socket.receive()).type is WSMsgType.BINARY:
                yield message.data
            if message.type is not WSMsgType.TEXT:
                raise ConnectionResetError("the client has left")

        await socket.prepare(request)
        with suppress(ConnectionError):
            await socket.send_json({"present": is_present})
            try:
                if not is_present:
                    await agent.put_context(namespace, context, pieces())
                    await socket.send_json({})
            except AgentCallError as error:
                await socket.send_json({"error": str(error)})
        await socket.close()
        return socket

    async def _asking(self, namespace: str, context: str) -> AsyncGenerator[tuple[AgentClient, bool]]:
        if time.monotonic() > self._listed_until:
            pages = self._kube.pages("/api/v1/nodes", labelSelector=f"{NODE_LABEL}=true")
            nodes = [node async for page in pages for node in page["items"]]
            self._nodes = [
                each["metadata"]["name"] for each in nodes if not each["spec"].get("unschedulable")
            ]
            self._listed_until = time.monotonic() + _LIST_SECONDS * bool(self._nodes)
        for node in in_build_order(namespace, self._nodes)[:_ATTEMPT_LIMIT]:
            try:
                agent = await self._agents.on(node)
                is_present = await agent.has_context(namespace, context)
            except (AgentCallError, HttpError, KubeError):
                continue
            yield agent, is_present
