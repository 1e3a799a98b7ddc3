"""Routes, and who may call them."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import aclosing, nullcontext, suppress
from datetime import datetime
from functools import partial
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import TypeAdapter, ValidationError

from emberbox_agent.errors import AgentError
from emberbox_agent.lifecycle import exporting
from emberbox_agent.lifecycle.node import Node, OutdatedError
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.maintenance import gc, preflight, top
from emberbox_agent.maintenance.deny_list import DenyList
from emberbox_agent.programs import ProgramError
from emberbox_agent.server import builds, images, streams
from emberbox_api.maintenance import GcRequest
from emberbox_api.names import GATEWAY, OPERATOR
from emberbox_api.schema import Model, describe
from emberbox_api.steps import CONTEXT_PATTERN
from emberbox_api.streams import Subresource
from emberbox_node import tls
from emberbox_node.tickets import BucketTicket, Ticket, UploadTicket
from emberbox_node.wire import (
    NODE_HEADER,
    SECRETS_LIMIT,
    UID_PATTERN,
    Bindings,
    ClusterAddresses,
    Desired,
    DesiredSandbox,
    InspectionAnswer,
    Secrets,
)

_NODE = web.AppKey("node", Node)
_DENY_LIST = web.AppKey("deny_list", DenyList)
_HEARTBEAT_SECONDS = 300
_TICKET: TypeAdapter[Ticket | BucketTicket] = TypeAdapter(Ticket | BucketTicket)
_MOMENT: TypeAdapter[datetime | None] = TypeAdapter(datetime | None)

M = TypeVar("M", bound=Model)


def create(node: Node, deny_list: DenyList) -> web.Application:
    app = web.Application(middlewares=[_translate_errors], client_max_size=2 * SECRETS_LIMIT)
    app[_NODE], app[_DENY_LIST] = node, deny_list
    uid = "{uid:" + UID_PATTERN + "}"
    namespace = "/v1/namespaces/{namespace:[a-z0-9][-a-z0-9]*}"
    context, both = namespace + "/contexts/{name:" + CONTEXT_PATTERN + "}", (OPERATOR, GATEWAY)
    loans = "/v1/images/{table:[0-9a-f]{64}}/loans"
    routes: list[tuple[str | tuple[str, ...], str, str, Handler]] = [
        (OPERATOR, "GET", "/v1/watch", _watch),
        (OPERATOR, "PUT", f"/v1/sandboxes/{uid}", _put(DesiredSandbox)),
        (
            OPERATOR,
            "PUT",
            f"/v1/sandboxes/{uid}/secrets",
            _deliver(Secrets, lambda each: each.secrets.deliver),
        ),
        (OPERATOR, "PUT", f"/v1/sandboxes/{uid}/bindings", _deliver(Bindings, lambda each: each.bind)),
        (
            OPERATOR,
            "PUT",
            f"/v1/sandboxes/{uid}/inspection",
            _deliver(InspectionAnswer, lambda each: each.inspection_requests.deliver),
        ),
        (OPERATOR, "PUT", f"/v1/checkpoints/{uid}", _put(Desired)),
        (OPERATOR, "PUT", "/v1/cluster-addresses", _put_cluster_addresses),
        (OPERATOR, "GET", f"/v1/objects/{uid}", _details),
        (OPERATOR, "DELETE", f"/v1/objects/{uid}", _delete),
        (OPERATOR, "DELETE", f"/v1/objects/{uid}/epochs/{{epoch:[0-9]+}}", _evict),
        (OPERATOR, "POST", f"/v1/objects/{uid}/grants", _grant),
        (OPERATOR, "PUT", f"/v1/objects/{uid}/ticket", _put_ticket),
        (OPERATOR, "PUT", f"/v1/objects/{uid}/upload", _upload),
        (OPERATOR, "POST", f"/v1/objects/{uid}/orphan", _orphan),
        (OPERATOR, "POST", loans, partial(images.lend, node)),
        (OPERATOR, "DELETE", loans + "/{id:[0-9a-f]{32}}", partial(images.take_back, node)),
        (OPERATOR, "PUT", "/v1/questions/{id}", partial(images.answer, node)),
        (OPERATOR, "POST", "/v1/suspend", _suspend),
        (OPERATOR, "DELETE", "/v1/suspend", _unsuspend),
        (both, "GET", context, partial(builds.has_context, node)),
        (both, "GET", f"{context}/content", partial(builds.get_context, node)),
        (both, "PUT", f"{context}/content", partial(builds.put_context, node)),
        (GATEWAY, "GET", namespace + "/logs/{name:" + UID_PATTERN + "}", partial(builds.get_log, node)),
        (GATEWAY, "GET", f"{namespace}/usage", _usage),
        (GATEWAY, "GET", "/v1/usage", _usage),
        (GATEWAY, "GET", "/v1/ping", _ping),
        (GATEWAY, "POST", "/v1/gc", _collect),
        (GATEWAY, "GET", "/v1/preflight", _preflight),
        *((GATEWAY, "GET", f"/v1/sandboxes/{uid}/{each}", _stream(each)) for each in Subresource),
    ]
    for caller, method, path, handler in routes:
        app.router.add_route(
            method, path, _only_for([caller] if isinstance(caller, str) else caller, handler)
        )
    return app


def _only_for(callers: Sequence[str], handler: Handler) -> Handler:
    async def guarded(request: web.Request) -> web.StreamResponse:
        if tls.common_name(request.get_extra_info("peercert")) not in callers:
            raise web.HTTPForbidden(text=f"only {' and '.join(callers)} may call this")
        # A certificate that all agents share does not show that an address has passed to another node.
        if (own := request.app[_NODE].deps.settings.node_name) and request.headers.get(NODE_HEADER) != own:
            raise web.HTTPMisdirectedRequest(text=f"this is the agent of {own}")
        return await handler(request)

    return guarded


@web.middleware
async def _translate_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ValidationError as error:
        raise web.HTTPBadRequest(text=describe(error)) from error
    except OutdatedError as error:
        raise web.HTTPConflict(text=str(error)) from error
    except (AgentError, OSError, ProgramError) as error:
        raise web.HTTPServiceUnavailable(text=str(error)) from error


def _put(model: type[Desired]) -> Handler:
    async def put(request: web.Request) -> web.StreamResponse:
        desired = model.model_validate_json(await request.read())
        if desired.uid != request.match_info["uid"]:
            raise web.HTTPBadRequest(text="the UIDs in the path and in the body differ")
        await request.app[_NODE].put(desired)
        return web.json_response({})

    return put


def _deliver(model: type[M], to: Callable[[SandboxWorker], Callable[[M], None]]) -> Handler:
    """What comes for a sandbox that is not here is dropped."""

    async def deliver(request: web.Request) -> web.StreamResponse:
        message = model.model_validate_json(await request.read())
        sandbox = request.app[_NODE].find(request.match_info["uid"])
        if isinstance(sandbox, SandboxWorker):
            to(sandbox)(message)
        return web.json_response({})

    return deliver


async def _put_cluster_addresses(request: web.Request) -> web.StreamResponse:
    await request.app[_DENY_LIST].set_cluster(ClusterAddresses.model_validate_json(await request.read()))
    return web.json_response({})


async def _delete(request: web.Request) -> web.StreamResponse:
    return web.json_response({"gone": await request.app[_NODE].delete(request.match_info["uid"])})


async def _evict(request: web.Request) -> web.StreamResponse:
    durable_at = _MOMENT.validate_python(request.query.get("durableAt"))
    await request.app[_NODE].evict(request.match_info["uid"], int(request.match_info["epoch"]), durable_at)
    return web.json_response({})


async def _grant(request: web.Request) -> web.StreamResponse:
    grant = await exporting.grant(request.app[_NODE].find(request.match_info["uid"]))
    return web.json_response(grant.to_json())


async def _put_ticket(request: web.Request) -> web.StreamResponse:
    ticket = _TICKET.validate_json(await request.read())
    if worker := request.app[_NODE].find(request.match_info["uid"]):
        worker.deliver(ticket)
    return web.json_response({})


async def _details(request: web.Request) -> web.StreamResponse:
    details = await exporting.details(request.app[_NODE].find(request.match_info["uid"]))
    return web.json_response(details.to_json())


async def _upload(request: web.Request) -> web.StreamResponse:
    ticket, node = UploadTicket.model_validate_json(await request.read()), request.app[_NODE]
    if worker := node.find(request.match_info["uid"]):
        node.uploader.accept(worker, ticket)
    return web.json_response({})


async def _orphan(request: web.Request) -> web.StreamResponse:
    return web.json_response({"held": await request.app[_NODE].orphan(request.match_info["uid"])})


async def _suspend(request: web.Request) -> web.StreamResponse:
    return web.json_response({"failures": await request.app[_NODE].suspend()})


async def _unsuspend(request: web.Request) -> web.StreamResponse:
    request.app[_NODE].set_suspended(False)
    return web.json_response({})


async def _ping(_: web.Request) -> web.StreamResponse:
    return web.json_response({})


async def _collect(request: web.Request) -> web.StreamResponse:
    report = await gc.collect(request.app[_NODE], GcRequest.model_validate_json(await request.read()))
    return web.json_response(report.to_json())


async def _preflight(request: web.Request) -> web.StreamResponse:
    return web.json_response((await preflight.report(request.app[_NODE])).to_json())


async def _usage(request: web.Request) -> web.StreamResponse:
    node, namespace = request.app[_NODE], request.match_info.get("namespace")
    return web.json_response(
        (await (top.of_namespace(node, namespace) if namespace else top.of_node(node))).to_json()
    )


def _stream(subresource: Subresource) -> Handler:
    async def stream(request: web.Request) -> web.StreamResponse:
        return await streams.serve(request, subresource, request.app[_NODE], request.match_info["uid"])

    return stream


async def _watch(request: web.Request) -> web.StreamResponse:
    socket = web.WebSocketResponse(heartbeat=_HEARTBEAT_SECONDS, compress=False)
    await socket.prepare(request)

    async def report() -> None:
        questions = request.app[_NODE].deps.exchange.questions
        with (
            suppress(ConnectionError),
            questions.being_answered() if "answers" in request.query else nullcontext(),
        ):
            async with aclosing(request.app[_NODE].watch()) as reports:
                async for each in reports:
                    await socket.send_str(each.model_dump_json(exclude_none=True))

    async with asyncio.TaskGroup() as tasks:
        reporting = tasks.create_task(report())
        # The operator sends nothing, but reading is what answers its pings and notices that it has gone.
        async for _ in socket:
            pass
        reporting.cancel()
    return socket
