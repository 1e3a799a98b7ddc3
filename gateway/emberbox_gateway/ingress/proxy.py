"""Proxying one request to a guest: check its token, wake the sandbox, and copy the bytes both ways."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from http import HTTPStatus

import aiohttp
from aiohttp import hdrs, web
from multidict import CIMultiDict
from yarl import URL

from emberbox.errors import EmberboxError
from emberbox.streams.connection import Connection
from emberbox_api.ingress import CONTROL_TOKEN_HEADER, INTERPRETER_PORT, TOKEN_HEADER, TOKEN_PARAMETER
from emberbox_api.kube import KubeError
from emberbox_api.sandbox import Phase, Sandbox
from emberbox_api.status import ConditionType
from emberbox_api.streams import Subresource
from emberbox_gateway import relay
from emberbox_gateway.agents import is_running
from emberbox_gateway.context import PublicContext
from emberbox_gateway.errors import HttpError
from emberbox_gateway.ingress import requests, tunnels
from emberbox_gateway.ingress.errors import Cause, IngressError
from emberbox_gateway.ingress.requests import Target
from emberbox_gateway.tokens import Purpose

log = logging.getLogger(__name__)

_MESSAGE_LIMIT = 16 << 20
_HEARTBEAT_SECONDS = 60
_ABOUT_CONTEXTS = re.compile("/contexts(/[-0-9a-z]+(/restart)?)?")
"""For these, E2B's SDKs send only the token for traffic."""
_CAUSES = {HTTPStatus.NOT_FOUND: Cause.UNKNOWN, HTTPStatus.GATEWAY_TIMEOUT: Cause.TIMED_OUT}
_ADDED_BY_AIOHTTP = (hdrs.CONTENT_TYPE, hdrs.SERVER)
_HEADERS_TO_DROP = web.RequestKey("headers to drop", list[str])
_HANDSHAKE_ERROR_HEADERS = ("www-authenticate", "retry-after")


async def drop_added_headers(request: web.Request, response: web.StreamResponse) -> None:
    for name in request.get(_HEADERS_TO_DROP, ()):
        response.headers.popall(name, None)


class Proxy:
    def __init__(self, context: PublicContext, guests: aiohttp.ClientSession, timeout: float) -> None:
        """`timeout` is how long a guest may take to begin its answer."""
        self._context = context
        self._guests = guests
        self._timeout = timeout

    async def serve(self, request: web.Request, target: Target) -> web.StreamResponse:
        try:
            sandbox = await self._authorized(request, target)
            if requests.is_opened_in_browser(request, target):
                return self._move_token_to_cookie(request)
            sandbox = await self._running(sandbox, request, target)
            tunnels.dial.set(lambda: self._dial(sandbox, request, target))
            with self._context.renewer.in_use(sandbox):
                return await self._exchange(request, target, sandbox)
        except HttpError as error:
            raise IngressError(_CAUSES.get(error.status, Cause.UNAVAILABLE), str(error)) from error
        except (KubeError, EmberboxError) as error:
            # The message names addresses inside the cluster, so only log it.
            log.warning("a request for sandbox %s: %s", target.id, error)
            raise IngressError(Cause.UNAVAILABLE, "The sandbox cannot be reached just now.") from error

    async def _authorized(self, request: web.Request, target: Target) -> Sandbox:
        token = requests.token_of(request, target)
        if not (sandbox := await self._context.find(target.id, token, Purpose.TRAFFIC)):
            raise IngressError(Cause.UNKNOWN, "There is no sandbox with this id.")
        is_public = sandbox.ingress.allow_public_traffic
        if target.port == INTERPRETER_PORT:
            # It runs code, which takes more than the token that opens a sandbox's pages.
            if self._context.tokens.is_valid(
                request.headers.get(CONTROL_TOKEN_HEADER, ""), sandbox, Purpose.CONTROL
            ):
                return sandbox
            if not _ABOUT_CONTEXTS.fullmatch(request.raw_path):
                raise IngressError(
                    Cause.FORBIDDEN, f"This port needs the access token, in {CONTROL_TOKEN_HEADER}."
                )
            is_public = False
        if not is_public and not self._context.tokens.is_valid(token, sandbox, Purpose.TRAFFIC):
            message = f"This sandbox is private. Send the token from `kubectl sandbox url` in {TOKEN_HEADER}."
            raise IngressError(Cause.FORBIDDEN, message)
        return sandbox

    def _move_token_to_cookie(self, request: web.Request) -> web.Response:
        scheme = "https" if request.secure else self._context.url.scheme
        here = f"{scheme}://{request.host}{requests.path_for_guest(request)}"
        response = web.Response(status=HTTPStatus.SEE_OTHER, headers={hdrs.LOCATION: here})
        token, is_secure = request.query[TOKEN_PARAMETER], scheme == "https"
        response.set_cookie(TOKEN_PARAMETER, token, httponly=True, secure=is_secure, samesite="Lax")
        return response

    async def _running(
        self, known: Sandbox, request: web.Request, target: Target, reread: bool = False
    ) -> Sandbox:
        is_anonymous = not self._context.tokens.is_valid(
            requests.token_of(request, target), known, Purpose.TRAFFIC
        )
        sandbox = await self._context.wake(known, ConditionType.READY, reread, is_anonymous)
        if not is_running(sandbox):
            phase = sandbox.status.phase or Phase.PENDING
            raise IngressError(
                Cause.PAUSED, f"The sandbox is {phase}. Only autoResume wakes one that has expired."
            )
        return sandbox

    async def _dial(self, sandbox: Sandbox, request: web.Request, target: Target) -> Connection:
        async def connect(to: Sandbox) -> Connection:
            guest = await self._context.agents.guest(to)
            return await guest.open(Subresource.PORT_FORWARD, port=target.port, owned=True)

        try:
            return await connect(sandbox)
        except EmberboxError:
            # The sandbox may have just expired.
            return await connect(await self._running(sandbox, request, target, reread=True))

    async def _exchange(self, request: web.Request, target: Target, sandbox: Sandbox) -> web.StreamResponse:
        # The host only keys the pool of connections. The guest sees the request's own.
        url = URL.build(
            scheme="http",
            host=target.id,
            port=target.port,
            path=requests.path_for_guest(request),
            encoded=True,
        )
        headers = requests.headers_for_guest(
            request, self._context.url.scheme, requests.masked_host(sandbox, target.port)
        )
        try:
            if web.WebSocketResponse().can_prepare(request):
                return await self._forward_websocket(request, url, headers)
            return await self._forward(request, url, headers)
        except TimeoutError as error:
            message = f"Port {target.port} has not answered within {self._timeout:g} s."
            raise IngressError(Cause.TIMED_OUT, message) from error
        except aiohttp.ClientError as error:
            message = f"Nothing in the sandbox answers HTTP on port {target.port}."
            raise IngressError(Cause.REFUSED, message) from error

    async def _forward(self, request: web.Request, url: URL, headers: CIMultiDict[str]) -> web.StreamResponse:
        async def body() -> AsyncIterator[bytes]:
            async for piece in request.content.iter_any():
                with suppress(RuntimeError):
                    limit.reschedule(asyncio.get_running_loop().time() + self._timeout)
                yield piece

        async with asyncio.timeout(self._timeout) as limit:
            answer = await self._guests.request(
                request.method,
                url,
                headers=headers,
                data=body() if request.body_exists else None,
                allow_redirects=False,
            )
        tunnel = answer.connection and answer.connection.protocol
        async with answer:
            headers = requests.headers_for_client(answer.headers)
            response = web.StreamResponse(status=answer.status, reason=answer.reason, headers=headers)
            request[_HEADERS_TO_DROP] = [str(name) for name in _ADDED_BY_AIOHTTP if name not in headers]
            try:
                await response.prepare(request)
                async for piece in answer.content.iter_any():
                    await response.write(piece)
                is_framed = hdrs.CONTENT_LENGTH in answer.headers or hdrs.TRANSFER_ENCODING in answer.headers
                if not is_framed and tunnels.has_broken(tunnel):
                    raise ConnectionResetError
            except (aiohttp.ClientError, ConnectionError):
                # Abort, so that the client does not take half an answer for a whole one.
                if request.transport:
                    request.transport.abort()
            return response

    async def _forward_websocket(
        self, request: web.Request, url: URL, headers: CIMultiDict[str]
    ) -> web.StreamResponse:
        offered = headers.popall(hdrs.SEC_WEBSOCKET_PROTOCOL, [])
        for name in (hdrs.SEC_WEBSOCKET_KEY, hdrs.SEC_WEBSOCKET_VERSION, hdrs.SEC_WEBSOCKET_EXTENSIONS):
            headers.popall(name, None)
        protocols = [each.strip() for line in offered for each in line.split(",")]
        try:
            async with asyncio.timeout(self._timeout):
                guest = await self._guests.ws_connect(
                    url, headers=headers, protocols=protocols, max_msg_size=_MESSAGE_LIMIT
                )
        except aiohttp.WSServerHandshakeError as refusal:
            if refusal.status < HTTPStatus.BAD_REQUEST:
                raise
            return web.Response(
                status=refusal.status,
                headers={
                    name: value
                    for name, value in (refusal.headers or {}).items()
                    if name.lower() in _HANDSHAKE_ERROR_HEADERS
                },
            )
        async with guest:
            client = web.WebSocketResponse(
                protocols=[guest.protocol] if guest.protocol else (),
                max_msg_size=_MESSAGE_LIMIT,
                heartbeat=_HEARTBEAT_SECONDS,
                compress=False,
            )
            await client.prepare(request)
            code, reason = await relay.join(client, guest)
            await asyncio.gather(
                client.close(code=code, message=reason), guest.close(code=code, message=reason)
            )
            return client
