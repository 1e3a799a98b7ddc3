"""envd, which E2B runs inside each sandbox. Here the gateway answers on that port instead."""

import asyncio
import base64
import hashlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from http import HTTPStatus

from aiohttp import BasicAuth, hdrs, web

from emberbox.errors import ApiError, StreamError
from emberbox_api.ingress import CONTROL_PORT, CONTROL_TOKEN_HEADER
from emberbox_api.kube import Json
from emberbox_api.sandbox import Sandbox
from emberbox_api.status import ConditionType
from emberbox_gateway import metrics, tokens
from emberbox_gateway.agents import is_running
from emberbox_gateway.context import PublicContext
from emberbox_gateway.e2b import errors, files, filesystem, processes
from emberbox_gateway.e2b.rpc import STREAM_TYPE, Call
from emberbox_gateway.e2b.session import GuestSession
from emberbox_gateway.errors import HttpError
from emberbox_gateway.tokens import Purpose

_SOON = timedelta(seconds=5)
_WAITING_SEARCH_LIMIT, _SEARCH_STRIDE, _SEARCH_REST = 64, 250, 0.005
"""Anyone can cause a search, so one runs at a time, and leaves most of the CPU to other requests."""
_FILES = {hdrs.METH_GET: ("read", files.download), hdrs.METH_POST: ("write", files.upload)}
_CALLS: dict[str, Callable[[GuestSession, Call], Awaitable[Json | None]]] = {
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
    def __init__(self, context: PublicContext) -> None:
        self._context = context
        self._searching = asyncio.Semaphore(_WAITING_SEARCH_LIMIT)
        self._search_turn = asyncio.Lock()

    async def signer_of(self, request: web.Request) -> str:
        """Return the id of the sandbox that has signed a URL. With E2B_SANDBOX_URL, no URL names it."""
        if self._searching.locked():
            raise HttpError(
                HTTPStatus.TOO_MANY_REQUESTS, "Use the host that get_host(49983) gives, or try later."
            )
        async with self._searching, self._search_turn:
            candidates = self._context.sandboxes.token_versions() if request.method in _FILES else []
            for count, (id, version) in enumerate(reversed(candidates), 1):
                if _is_signed(request, self._context.tokens.derive(id, Purpose.CONTROL, version)):
                    return id
                if count % _SEARCH_STRIDE == 0:
                    await asyncio.sleep(_SEARCH_REST)
        raise HttpError(HTTPStatus.UNAUTHORIZED, "The signature is not valid, or has expired.")

    async def serve(self, request: web.Request, id: str) -> web.StreamResponse:
        if request.path in _CALLS and request.method == hdrs.METH_POST:
            return await self._call(Call(request), id)
        try:
            if request.path == "/health":
                await self._running(await self._authorized(request, id), reread=True)
                return web.Response(status=HTTPStatus.NO_CONTENT)
            if request.path != "/files" or request.method not in _FILES:
                raise errors.unsupported(f"{request.method} {request.path} on port {CONTROL_PORT}")
            async with self._session(request, id, request.query.get("username")) as session:
                return await _FILES[request.method][1](session, request)
        except errors.FAILURES as error:
            return errors.response(error)

    async def _call(self, call: Call, id: str) -> web.StreamResponse:
        request = call.request
        try:
            if request.content_type not in ("application/json", STREAM_TYPE):
                raise errors.unsupported("any codec but JSON")
            async with self._session(request, id, _user_of(request)) as session:
                return await call.finish(await _CALLS[request.path](session, call))
        except (*errors.FAILURES, ConnectionError) as error:
            return await call.finish(error)

    @asynccontextmanager
    async def _session(self, request: web.Request, id: str, user: str | None) -> AsyncIterator[GuestSession]:
        known = await self._authorized(request, id)
        may_have_expired = known.status.expires_at and known.status.expires_at < datetime.now(UTC) + _SOON
        sandbox = await self._running(known, reread=bool(may_have_expired))
        try:
            with self._context.renewer.in_use(sandbox), metrics.STREAMS.track_inprogress():
                yield GuestSession(await self._context.agents.guest(sandbox), user or None)
        except (StreamError, ApiError) as error:
            now = await self._context.sandboxes.read_latest(sandbox)
            if not now or now.metadata.deletion_timestamp or not is_running(now):
                # With other words than theirs, the SDKs ask for the sandbox's health and say what happened.
                cut = HttpError(HTTPStatus.BAD_GATEWAY, "The connection to the sandbox has ended")
                raise (
                    cut
                    if request.content_type == STREAM_TYPE and request.writer.output_size
                    else _not_running()
                ) from error
            raise

    async def _authorized(self, request: web.Request, id: str) -> Sandbox:
        token = request.headers.get(CONTROL_TOKEN_HEADER, "")
        if not (sandbox := await self._context.find(id, token, Purpose.CONTROL)):
            raise _not_running()
        expected = self._context.tokens.of(sandbox, Purpose.CONTROL)
        if not tokens.same(token, expected) and not _is_signed(request, expected):
            raise HttpError(HTTPStatus.UNAUTHORIZED, "The access token or the signature is not valid.")
        return sandbox

    async def _running(self, known: Sandbox, reread: bool) -> Sandbox:
        try:
            sandbox = await self._context.wake(known, ConditionType.RUNNING, reread)
        except HttpError as error:
            raise _not_running() if error.status is HTTPStatus.NOT_FOUND else error from None
        if not is_running(sandbox) or sandbox.metadata.deletion_timestamp:
            raise _not_running()
        return sandbox


def _not_running() -> HttpError:
    # E2B's SDKs look for the words "was not found".
    return HttpError(HTTPStatus.BAD_GATEWAY, "The sandbox was not found, or is paused")


def _user_of(request: web.Request) -> str | None:
    try:
        header = request.headers.get(hdrs.AUTHORIZATION)
        return BasicAuth.decode(header).login if header else None
    except ValueError as error:
        raise HttpError(HTTPStatus.BAD_REQUEST, "Name the user with Basic authorization.") from error


def _is_signed(request: web.Request, token: str) -> bool:
    """Whether the URL has a valid signature, which covers one path, one user and one direction."""
    query = request.query
    path, user, until = (query.get(name, "") for name in ("path", "username", "signature_expiration"))
    is_current = not until or (until.isdecimal() and float(until) >= time.time())
    # With no path a form may name any file, and a colon would let the fields be split in another way.
    if request.path != "/files" or not path or ":" in user or not is_current:
        return False
    signed = ":".join((path, _FILES[request.method][0], user, token, *filter(None, [until])))
    digest = base64.b64encode(hashlib.sha256(signed.encode(errors="replace")).digest()).decode()
    return tokens.same(query.get("signature", ""), f"v1_{digest.rstrip('=')}")
