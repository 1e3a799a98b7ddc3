"""The routes for contexts and for the logs of builds."""

from functools import partial

from aiohttp import web
from pydantic import NonNegativeInt, TypeAdapter

from emberbox_agent.builds import contexts
from emberbox_agent.builds.entries import ArchiveError
from emberbox_agent.lifecycle.node import Node
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_api.sizes import MIB

_OFFSET_LIMIT = 1 << 31


async def has_context(node: Node, request: web.Request) -> web.StreamResponse:
    return web.json_response({"present": bool(node.deps.builds.use(*_names(request)))})


async def get_context(node: Node, request: web.Request) -> web.StreamResponse:
    if not (path := node.deps.builds.use(*_names(request))):
        raise web.HTTPNotFound(text="there is no such context")
    return web.FileResponse(path)


async def put_context(node: Node, request: web.Request) -> web.StreamResponse:
    namespace, name = _names(request)
    pieces, make_room = request.content.iter_chunked(MIB), partial(node.make_room_for_build, namespace)
    try:
        await contexts.receive(node.deps.builds, namespace, name, pieces, make_room)
    except ArchiveError as error:
        raise web.HTTPUnprocessableEntity(text=f"The context {error}.") from error
    for worker in node.workers:
        if worker.namespace == namespace and name in (worker.desired.contexts or ()):
            # Waking a builder that is at work would only repeat its output.
            (worker.wake if isinstance(worker, SandboxWorker) and worker.problem else worker.announce)()
    return web.json_response({})


async def get_log(node: Node, request: web.Request) -> web.StreamResponse:
    offset = min(TypeAdapter(NonNegativeInt).validate_python(request.query.get("offset")), _OFFSET_LIMIT)
    page = await node.deps.build_logs.read(*_names(request), offset, "wait" in request.query)
    return web.json_response(page.to_json())


def _names(request: web.Request) -> tuple[str, str]:
    return request.match_info["namespace"], request.match_info["name"]
