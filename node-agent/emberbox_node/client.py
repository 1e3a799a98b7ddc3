"""The client for one node agent. Every call is idempotent."""

import asyncio
import ssl
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import datetime
from http import HTTPStatus
from typing import Any
from urllib.parse import urlencode

import aiohttp

from emberbox_api.maintenance import GcReport, GcRequest, PreflightReport
from emberbox_api.names import AGENT_ADDRESS_ANNOTATION, PEER_ADDRESS_ANNOTATION, Kind
from emberbox_api.steps import LogPage
from emberbox_api.streams import AT_REST, MESSAGE_LIMIT, Subresource
from emberbox_api.usage import NamespaceUsage, NodeUsage
from emberbox_node.images import Answer, Loan, LoanRequest
from emberbox_node.tickets import BucketTicket, Grant, Ticket, UploadTicket
from emberbox_node.tls import agent_hostname
from emberbox_node.wire import (
    DEFAULT_PEER_PORT,
    DEFAULT_PORT,
    NODE_HEADER,
    Bindings,
    ClusterAddresses,
    Desired,
    Details,
    InspectionAnswer,
    Report,
    Secrets,
)

_REPORT_LIMIT = 64 << 20
STREAM_HEARTBEAT_SECONDS = 300
_WARM_AFTER_SECONDS = 1
_KEEPALIVE_SECONDS = 120
_BULK_SECONDS = 3600


class AgentCallError(Exception):
    """The agent refused a request or did not answer."""


class ContextRefusedError(AgentCallError):
    """No node would take this context."""


def agent_address(node: Mapping[str, Any]) -> str | None:
    """Return the address of the agent on this Node object."""
    if override := node["metadata"].get("annotations", {}).get(AGENT_ADDRESS_ANNOTATION):
        return str(override)
    for entry in node.get("status", {}).get("addresses", []):
        if entry["type"] == "InternalIP":
            host = entry["address"]
            return f"[{host}]:{DEFAULT_PORT}" if ":" in host else f"{host}:{DEFAULT_PORT}"
    return None


def peer_address(node: Mapping[str, Any]) -> str | None:
    """Return the address at which other nodes read this one's checkpoints."""
    if override := node["metadata"].get("annotations", {}).get(PEER_ADDRESS_ANNOTATION):
        return str(override)
    address = agent_address(node)
    return address and f"{address.rpartition(':')[0]}:{DEFAULT_PEER_PORT}"


def agent_session(tls: ssl.SSLContext, timeout: float) -> aiohttp.ClientSession:
    """One session serves any number of agents."""
    connector = aiohttp.TCPConnector(ssl=tls, limit=0, keepalive_timeout=_KEEPALIVE_SECONDS)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=timeout))


class AgentClient:
    def __init__(self, session: aiohttp.ClientSession, node: str, address: str) -> None:
        self.node = node
        self.address = address
        self._session = session
        self._url = f"https://{address}/v1"
        self._headers = {NODE_HEADER: node}
        self._warming: asyncio.Task[None] | None = None

    async def put(self, kind: Kind, desired: Desired) -> None:
        """Return once the agent has stored the desired state. It converges afterwards."""
        await self._request("PUT", f"/{kind.plural}/{desired.uid}", desired.to_json())

    async def put_secrets(self, uid: str, secrets: Secrets) -> None:
        """Send the values from Secrets and ConfigMaps that a sandbox is waiting for."""
        await self._request("PUT", f"/sandboxes/{uid}/secrets", secrets.to_json())

    async def put_bindings(self, uid: str, bindings: Bindings) -> None:
        await self._request("PUT", f"/sandboxes/{uid}/bindings", bindings.to_json())

    async def answer_inspection(self, uid: str, answer: InspectionAnswer) -> None:
        await self._request("PUT", f"/sandboxes/{uid}/inspection", answer.to_json())

    async def put_cluster_addresses(self, addresses: ClusterAddresses) -> None:
        """Add the cluster's addresses to the deny list. Running VMs may follow just after this returns."""
        await self._request("PUT", "/cluster-addresses", addresses.to_json())

    async def delete(self, uid: str) -> bool:
        """Ask the agent to remove a sandbox or checkpoint, and return whether it is gone."""
        return bool((await self._request("DELETE", f"/objects/{uid}"))["gone"])

    async def evict(self, uid: str, epoch: int, durable_at: datetime | None = None) -> None:
        """Have the agent remove a copy of this epoch that is disposable, or is what the bucket has.

        The object may come back there later."""
        query = f"?{urlencode({'durableAt': durable_at.isoformat()})}" if durable_at else ""
        await self._request("DELETE", f"/objects/{uid}/epochs/{epoch}{query}")

    async def details(self, uid: str) -> Details:
        return Details.model_validate(await self._request("GET", f"/objects/{uid}"))

    async def upload(self, uid: str, ticket: UploadTicket) -> None:
        """Return once the agent has accepted it. Its reports show the outcome."""
        await self._request("PUT", f"/objects/{uid}/upload", ticket.to_json())

    async def grant(self, uid: str) -> Grant:
        """Have the agent let whoever has the token read this object's checkpoint, for a while."""
        return Grant.model_validate(await self._request("POST", f"/objects/{uid}/grants"))

    async def put_ticket(self, uid: str, ticket: Ticket | BucketTicket) -> None:
        await self._request("PUT", f"/objects/{uid}/ticket", ticket.to_json())

    async def lend_image(self, table: str, request: LoanRequest) -> Grant:
        return Grant.model_validate(await self._request("POST", f"/images/{table}/loans", request.to_json()))

    async def return_image(self, loan: Loan) -> None:
        await self._request("DELETE", f"/images/{loan.table}/loans/{loan.id}")

    async def answer(self, question: str, answer: Answer) -> None:
        await self._request("PUT", f"/questions/{question}", answer.to_json())

    async def orphan(self, uid: str) -> bool:
        """Tell the agent that this UID's object is gone, and return whether the agent has its data."""
        return bool((await self._request("POST", f"/objects/{uid}/orphan"))["held"])

    async def has_context(self, namespace: str, name: str) -> bool:
        """One that is there counts as used, and so stays for the build that is about to need it."""
        return bool((await self._request("GET", f"/namespaces/{namespace}/contexts/{name}"))["present"])

    async def put_context(self, namespace: str, name: str, pieces: AsyncIterable[bytes]) -> None:
        async with self._bulk("PUT", f"/namespaces/{namespace}/contexts/{name}/content", pieces):
            return

    async def read_context(self, namespace: str, name: str) -> AsyncGenerator[bytes]:
        async with self._bulk("GET", f"/namespaces/{namespace}/contexts/{name}/content") as response:
            async for piece in response.content.iter_any():
                yield piece

    async def build_log(self, namespace: str, uid: str, offset: int, wait: bool) -> LogPage:
        """Return the entries from this one on. With `wait`, give the build a second to add any."""
        path = f"/namespaces/{namespace}/logs/{uid}?offset={offset}" + "&wait" * wait
        return LogPage.model_validate(await self._request("GET", path))

    async def collect(self, request: GcRequest) -> GcReport:
        return GcReport.model_validate(await self._request("POST", "/gc", request.to_json()))

    async def preflight(self) -> PreflightReport:
        return PreflightReport.model_validate(await self._request("GET", "/preflight"))

    async def usage(self) -> NodeUsage:
        return NodeUsage.model_validate(await self._request("GET", "/usage"))

    async def usage_of(self, namespace: str) -> NamespaceUsage:
        return NamespaceUsage.model_validate(await self._request("GET", f"/namespaces/{namespace}/usage"))

    async def suspend(self) -> list[str]:
        """Pause every running sandbox until the agent next starts. Return what could not be paused."""
        return list((await self._request("POST", "/suspend"))["failures"])

    async def unsuspend(self) -> None:
        await self._request("DELETE", "/suspend")

    async def watch(self, answers: bool = False) -> AsyncGenerator[Report]:
        """With `answers`, the agent may wait for the answers to its questions about images."""
        heartbeat = self._session.timeout.total
        with self._translated_errors():
            async with await self._websocket(
                "/watch" + "?answers" * answers, _REPORT_LIMIT, heartbeat
            ) as socket:
                async for message in socket:
                    if message.type is aiohttp.WSMsgType.TEXT:
                        yield Report.model_validate_json(message.data)
        raise AgentCallError(f"the node agent on {self.node} closed the connection")

    async def stream(
        self, uid: str, subresource: Subresource, at_rest: bool = False
    ) -> aiohttp.ClientWebSocketResponse:
        if not self._warming or self._warming.done():
            self._warming = asyncio.create_task(self._warm())
        with self._translated_errors():
            return await self._websocket(
                f"/sandboxes/{uid}/{subresource}" + f"?{AT_REST}=true" * at_rest,
                MESSAGE_LIMIT,
                STREAM_HEARTBEAT_SECONDS,
            )

    async def _warm(self) -> None:
        """Refill the connection pool, since a stream uses one up. The next stream skips the handshake."""
        await asyncio.sleep(_WARM_AFTER_SECONDS)
        with suppress(AgentCallError):
            if not self._session.closed:
                await self._request("GET", "/ping")

    async def _websocket(
        self, path: str, message_limit: int, heartbeat: float | None
    ) -> aiohttp.ClientWebSocketResponse:
        return await self._session.ws_connect(
            self._url + path,
            server_hostname=agent_hostname(self.node),
            headers=self._headers,
            max_msg_size=message_limit,
            heartbeat=heartbeat,
        )

    async def _request(self, method: str, path: str, body: object = None) -> Any:
        with self._translated_errors():
            async with self._session.request(
                method,
                self._url + path,
                json=body,
                server_hostname=agent_hostname(self.node),
                headers=self._headers,
            ) as response:
                if not response.ok:
                    raise AgentCallError(f"the node agent on {self.node} refused: {await response.text()}")
                return await response.json()

    @asynccontextmanager
    async def _bulk(
        self, method: str, path: str, pieces: AsyncIterable[bytes] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        with self._translated_errors():
            async with self._session.request(
                method,
                self._url + path,
                data=pieces,
                server_hostname=agent_hostname(self.node),
                headers=self._headers,
                timeout=aiohttp.ClientTimeout(_BULK_SECONDS, connect=self._session.timeout.total),
            ) as response:
                if response.status == HTTPStatus.UNPROCESSABLE_ENTITY:
                    raise ContextRefusedError(await response.text())
                if not response.ok:
                    raise AgentCallError(f"the node agent on {self.node} refused: {await response.text()}")
                yield response

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = str(error) or "timed out"
            raise AgentCallError(
                f"no answer from the node agent on {self.node} at {self.address}: {cause}"
            ) from error
