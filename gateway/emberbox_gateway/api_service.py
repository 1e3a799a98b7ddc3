"""The aggregated API `connect.emberbox.dev`. Its requests come through the API server."""

import asyncio
import logging
import re
from contextlib import nullcontext
from http import HTTPStatus
from importlib import metadata

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import NonNegativeInt, TypeAdapter

from emberbox_api import telemetry
from emberbox_api.checkpoint import Checkpoint
from emberbox_api.deadline.requests import DeadlineRequest
from emberbox_api.ingress import Admission
from emberbox_api.kube import Kube, resource_path
from emberbox_api.maintenance import GcRequest
from emberbox_api.names import CONNECT_GROUP, VERSION, Kind
from emberbox_api.references import ObjectName
from emberbox_api.sandbox import Phase, Sandbox
from emberbox_api.status import ConditionType
from emberbox_api.streams import AT_REST, MESSAGE_LIMIT, Subresource
from emberbox_gateway import auth, deadline, errors, metrics, relay
from emberbox_gateway.agents import Agents
from emberbox_gateway.builds import Builds
from emberbox_gateway.context import PublicContext
from emberbox_gateway.errors import HttpError, require_uid
from emberbox_gateway.renewal import Renewer
from emberbox_gateway.tokens import Purpose
from emberbox_gateway.waking import Waker
from emberbox_node.client import STREAM_HEARTBEAT_SECONDS
from emberbox_node.wire import sandbox_id

log = logging.getLogger(__name__)

_ROOT = f"/apis/{CONNECT_GROUP}/{VERSION}"
_SUCCESS = {"kind": "Status", "apiVersion": "v1", "status": "Success"}
_DISCOVERY = {
    "kind": "APIResourceList",
    "apiVersion": "v1",
    "groupVersion": f"{CONNECT_GROUP}/{VERSION}",
    # Every user may read this document, and clients ignore what they do not know.
    "emberboxVersion": metadata.version("emberbox"),
    "resources": [
        {"name": name, "singularName": "", "namespaced": namespaced, "kind": kind, "verbs": verbs}
        for name, namespaced, kind, verbs in (
            ("sandboxes/exec", True, "Exec", ["create", "get"]),
            ("sandboxes/files", True, "Files", ["create", "get"]),
            ("sandboxes/portforward", True, "PortForward", ["create", "get"]),
            ("sandboxes/log", True, "Log", ["get"]),
            ("sandboxes/deadline", True, "Deadline", ["create"]),
            ("sandboxes/token", True, "Admission", ["create"]),
            ("checkpoints/log", True, "LogPage", ["get"]),
            ("contexts", True, "Context", ["create", "get"]),
            ("usage", True, "NamespaceUsage", ["get"]),
            ("nodes/usage", False, "NodeUsage", ["get"]),
            ("nodes/gc", False, "GcReport", ["create"]),
            ("nodes/preflight", False, "PreflightReport", ["get"]),
        )
    ],
}


@web.middleware
async def _set_log_subject(request: web.Request, handler: Handler) -> web.StreamResponse:
    if "/sandboxes/" in request.path and (namespace := request.match_info.get("namespace")):
        telemetry.set_log_subject(Kind.SANDBOX, namespace, request.match_info["name"])
    return await handler(request)


class ApiService:
    def __init__(
        self,
        kube: Kube,
        front_proxy: auth.FrontProxy,
        agents: Agents,
        builds: Builds,
        waker: Waker,
        renewer: Renewer,
        context: PublicContext | None,
    ) -> None:
        self._builds = builds
        self._waker = waker
        self._renewer = renewer
        self._context = context
        self._kube = kube
        self._front_proxy = front_proxy
        self._agents = agents

    def application(self) -> web.Application:
        app = web.Application(middlewares=[_set_log_subject, errors.as_status])
        app.router.add_get(_ROOT, self._discover)
        app.router.add_get(_ROOT + "/namespaces/{namespace}/sandboxes/{name}/{subresource}", self._stream)
        app.router.add_post(_ROOT + "/namespaces/{namespace}/sandboxes/{name}/deadline", self._move_deadline)
        app.router.add_post(_ROOT + "/namespaces/{namespace}/sandboxes/{name}/token", self._token)
        app.router.add_get(_ROOT + "/namespaces/{namespace}/checkpoints/{name}/log", self._build_log)
        app.router.add_get(_ROOT + "/namespaces/{namespace}/contexts/{name}", self._upload)
        app.router.add_get(_ROOT + "/namespaces/{namespace:[a-z0-9][-a-z0-9]*}/usage/{name}", self._usage)
        app.router.add_get(_ROOT + "/nodes/{name}/usage", self._usage)
        app.router.add_post(_ROOT + "/nodes/{name}/gc", self._collect)
        app.router.add_get(_ROOT + "/nodes/{name}/preflight", self._preflight)
        return app

    async def _discover(self, request: web.Request) -> web.Response:
        return web.json_response(_DISCOVERY)

    async def _collect(self, request: web.Request) -> web.Response:
        # The API server has checked the verb `create`, as for any request that is not a WebSocket.
        user, name = self._front_proxy.user_of(request), request.match_info["name"]
        body = GcRequest.model_validate_json(await request.read())
        log.info("%r collects on %s: %s", user["user"], name, body)
        return web.json_response((await (await self._agents.on(name)).collect(body)).to_json())

    async def _preflight(self, request: web.Request) -> web.Response:
        self._front_proxy.user_of(request)
        agent = await self._agents.on(request.match_info["name"])
        return web.json_response((await agent.preflight()).to_json())

    async def _usage(self, request: web.Request) -> web.Response:
        self._front_proxy.user_of(request)
        agent, namespace = (
            await self._agents.on(request.match_info["name"]),
            request.match_info.get("namespace"),
        )
        return web.json_response(
            (await (agent.usage_of(namespace) if namespace else agent.usage())).to_json()
        )

    async def _move_deadline(self, request: web.Request) -> web.Response:
        user = self._front_proxy.user_of(request)
        namespace, name = request.match_info["namespace"], request.match_info["name"]
        body = DeadlineRequest.model_validate_json(await request.read())
        log.info("%r moves the deadline of %s/%s: %s", user["user"], namespace, name, body.to_json())
        await deadline.move(self._kube, namespace, name, body)
        return web.json_response(_SUCCESS)

    async def _token(self, request: web.Request) -> web.Response:
        user = self._front_proxy.user_of(request)
        namespace, name = request.match_info["namespace"], request.match_info["name"]
        if not self._context:
            message = (
                "This gateway has no public URL, so it serves no sandbox's ports. Ask its administrator."
            )
            raise HttpError(HTTPStatus.NOT_IMPLEMENTED, message)
        sandbox = await self._sandbox(namespace, name)
        log.info("%r gets the token of %s/%s", user["user"], namespace, name)
        admission = Admission(
            id=sandbox_id(sandbox.metadata.uid),
            token=self._context.tokens.of(sandbox, Purpose.TRAFFIC),
            public=sandbox.ingress.allow_public_traffic,
            gateway=str(self._context.url),
        )
        return web.json_response(admission.to_json())

    async def _build_log(self, request: web.Request) -> web.Response:
        self._front_proxy.user_of(request)
        path = resource_path(Kind.CHECKPOINT, request.match_info["namespace"], request.match_info["name"])
        checkpoint = Checkpoint.model_validate(await self._kube.request("GET", path))
        offset = TypeAdapter(NonNegativeInt).validate_python(request.query.get("offset", 0))
        return web.json_response(
            (await self._builds.log(checkpoint, offset, "wait" in request.query)).to_json()
        )

    async def _upload(self, request: web.Request) -> web.StreamResponse:
        user = self._front_proxy.user_of(request)
        namespace, name = request.match_info["namespace"], request.match_info["name"]
        await auth.require_create(self._kube, user, namespace, name, "contexts")
        if not re.fullmatch("sha256:[0-9a-f]{64}", name):
            raise HttpError(HTTPStatus.BAD_REQUEST, "A context's name is sha256: and its digest.")
        TypeAdapter(ObjectName).validate_python(namespace)
        log.info("%r offers the context %s/%s", user["user"], namespace, name)
        return await self._builds.receive(request, namespace, name)

    async def _sandbox(self, namespace: str, name: str) -> Sandbox:
        return Sandbox.model_validate(
            await self._kube.request("GET", resource_path(Kind.SANDBOX, namespace, name))
        )

    async def _stream(self, request: web.Request) -> web.StreamResponse:
        namespace, name, subresource = (
            request.match_info[part] for part in ("namespace", "name", "subresource")
        )
        user = self._front_proxy.user_of(request)
        # Read during the access review, to save a round trip. Only a user who passes it learns the result.
        reading, is_use = asyncio.create_task(self._sandbox(namespace, name)), subresource != Subresource.LOG
        reading.add_done_callback(lambda _: reading.cancelled() or reading.exception())
        if is_use:
            await auth.require_create(self._kube, user, namespace, name, f"sandboxes/{subresource}")
        if subresource not in list(Subresource):
            raise HttpError(HTTPStatus.NOT_FOUND, f"sandboxes have no subresource {subresource}")
        sandbox = await reading
        require_uid(sandbox, request.query.get("uid"))
        if is_use:
            sandbox = await self._waker.wake(sandbox, ConditionType.RUNNING)
        at_rest = AT_REST in request.query and sandbox.status.phase in (
            Phase.PAUSED,
            Phase.STOPPED,
            Phase.FAILED,
        )
        agent = await (self._agents.that_stores if at_rest else self._agents.of)(sandbox)
        async with await agent.stream(sandbox.metadata.uid, Subresource(subresource), at_rest) as upstream:
            client = web.WebSocketResponse(
                max_msg_size=MESSAGE_LIMIT, compress=False, heartbeat=STREAM_HEARTBEAT_SECONDS
            )
            if not client.can_prepare(request):
                # With a plain GET, a client asks whether the stream would be allowed.
                return web.json_response(_SUCCESS | {"details": {"uid": sandbox.metadata.uid}})
            await client.prepare(request)
            log.info("%r opens %s of %s/%s", user["user"], subresource, namespace, name)
            with (
                metrics.STREAMS.track_inprogress(),
                self._renewer.in_use(sandbox) if is_use and not at_rest else nullcontext(),
            ):
                await relay.join(client, upstream)
            await client.close()
            return client
