"""What SDKs take for a daemon inside the sandbox, which they call envd. Its port leads here instead."""

import base64
import hashlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from http import HTTPStatus

from aiohttp import BasicAuth, hdrs, web

from emberbox.errors import ApiError, StreamError
from emberbox_api.ingress import CONTROL_PORT
from emberbox_api.kube import Json
from emberbox_api.sandbox import Sandbox
from emberbox_api.status import ConditionType
from emberbox_gateway import metrics, tokens
from emberbox_gateway.agents import is_running
from emberbox_gateway.e2b import contents, errors, filesystem, processes
from emberbox_gateway.e2b.connect import STREAM_TYPE, Call
from emberbox_gateway.e2b.visit import Visit
from emberbox_gateway.entrance import Entrance
from emberbox_gateway.refusals import RefusalError
from emberbox_gateway.tokens import Purpose

_SOON = timedelta(seconds=5)
_FILES = {hdrs.METH_GET: ("read", contents.download), hdrs.METH_POST: ("write", contents.upload)}
_CALLS: dict[str, Callable[[Visit, Call], Awaitable[Json | None]]] = {
    "/process.Process/Start": processes.start,
    "/process.Process/Connect": processes.connect,
    "/process.Process/List": processes.list_all,
    "/process.Process/Update": processes.update,
    "/process.Process/SendInput": processes.send_input,
    "/process.Process/StreamInput": processes.stream_input,
    "/process.Process/SendSignal": processes.send_signal,
    "/process.Process/CloseStdin": processes.close_stdin,
    "/filesystem.Filesystem/Stat": filesystem.describe,
    "/filesystem.Filesystem/ListDir": filesystem.list_directory,
    "/filesystem.Filesystem/MakeDir": filesystem.make_directory,
    "/filesystem.Filesystem/Move": filesystem.move,
    "/filesystem.Filesystem/Remove": filesystem.remove,
    "/filesystem.Filesystem/WatchDir": filesystem.watch,
    "/filesystem.Filesystem/CreateWatcher": filesystem.create_watcher,
    "/filesystem.Filesystem/GetWatcherEvents": filesystem.drain_watcher,
    "/filesystem.Filesystem/RemoveWatcher": filesystem.remove_watcher,
}


class Envd:
    def __init__(self, entrance: Entrance) -> None:
        self._entrance = entrance

    async def serve(self, request: web.Request, id: str) -> web.StreamResponse:
        if request.path in _CALLS and request.method == hdrs.METH_POST:
            return await self._call(Call(request), id)
        try:
            if request.path == "/health":
                await self._running(await self._admitted(request, id), afresh=True)
                return web.Response(status=HTTPStatus.NO_CONTENT)
            if request.path != "/files" or request.method not in _FILES:
                raise errors.unsupported(f"{request.method} {request.path} on port {CONTROL_PORT}")
            async with self._visit(request, id, request.query.get("username")) as visit:
                return await _FILES[request.method][1](visit, request)
        except errors.FAILURES as error:
            return errors.response(error)

    async def _call(self, call: Call, id: str) -> web.StreamResponse:
        request = call.request
        try:
            if request.content_type not in ("application/json", STREAM_TYPE):
                raise errors.unsupported("any codec but JSON")
            async with self._visit(request, id, _user_of(request)) as visit:
                return await call.finish(await _CALLS[request.path](visit, call))
        except (*errors.FAILURES, ConnectionError) as error:
            return await call.finish(error)

    @asynccontextmanager
    async def _visit(self, request: web.Request, id: str, user: str | None) -> AsyncIterator[Visit]:
        known = await self._admitted(request, id)
        may_have_expired = known.status.expires_at and known.status.expires_at < datetime.now(UTC) + _SOON
        sandbox = await self._running(known, afresh=bool(may_have_expired))
        try:
            with self._entrance.renewer.in_use(sandbox), metrics.STREAMS.track_inprogress():
                yield Visit(await self._entrance.agents.guest(sandbox), user or None)
        except (StreamError, ApiError) as error:
            if not (now := await self._entrance.directory.afresh(sandbox)) or not is_running(now):
                raise _not_running() from error
            raise

    async def _admitted(self, request: web.Request, id: str) -> Sandbox:
        token = request.headers.get("X-Access-Token", "")
        if not (sandbox := await self._entrance.find(id, token, Purpose.CONTROL)):
            raise _not_running()
        expected = self._entrance.tokens.of(sandbox, Purpose.CONTROL)
        if not tokens.same(token, expected) and not _is_signed(request, expected):
            raise RefusalError(HTTPStatus.UNAUTHORIZED, "The access token or the signature is not valid.")
        return sandbox

    async def _running(self, known: Sandbox, afresh: bool) -> Sandbox:
        try:
            sandbox = await self._entrance.awake(known, ConditionType.RUNNING, afresh)
        except RefusalError as error:
            raise _not_running() if error.status is HTTPStatus.NOT_FOUND else error from None
        if not is_running(sandbox):
            raise _not_running()
        return sandbox


def _not_running() -> RefusalError:
    """SDKs look for the words "was not found"."""
    return RefusalError(HTTPStatus.BAD_GATEWAY, "The sandbox was not found, or is paused")


def _user_of(request: web.Request) -> str | None:
    try:
        header = request.headers.get(hdrs.AUTHORIZATION)
        return BasicAuth.decode(header).login if header else None
    except ValueError as error:
        raise RefusalError(HTTPStatus.BAD_REQUEST, "Name the user with Basic authorization.") from error


def _is_signed(request: web.Request, token: str) -> bool:
    """For one path, one user and one direction."""
    query = request.query
    path, user, until = (query.get(name, "") for name in ("path", "username", "signature_expiration"))
    is_current = not until or (until.isdecimal() and float(until) >= time.time())
    # With no path a form may name any file, and a colon would let the fields be split in another way.
    if request.path != "/files" or not path or ":" in user or not is_current:
        return False
    signed = ":".join((path, _FILES[request.method][0], user, token, *filter(None, [until])))
    digest = base64.b64encode(hashlib.sha256(signed.encode(errors="replace")).digest()).decode()
    return tokens.same(query.get("signature", ""), f"v1_{digest.rstrip('=')}")
