"""The gateway's public port, which anyone may be able to reach."""

from http import HTTPStatus

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from emberbox_api.ingress import CONTROL_PORT, CONTROL_TOKEN_HEADER, PORT_HEADER, SANDBOX_HEADER
from emberbox_gateway import metrics
from emberbox_gateway.context import PublicContext
from emberbox_gateway.e2b import envd, errors
from emberbox_gateway.e2b.api import Api
from emberbox_gateway.e2b.tenants import Keys
from emberbox_gateway.errors import HttpError
from emberbox_gateway.ingress.errors import Cause, IngressError
from emberbox_gateway.ingress.proxy import Proxy, drop_added_headers
from emberbox_gateway.ingress.requests import Target, token_of
from emberbox_gateway.throttle import RETRY_SECONDS, Throttle
from emberbox_gateway.tokens import Purpose

_THROTTLED = "This request has no valid key or token, and there have been too many such requests."
_IF_UNSIGNED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.NOT_IMPLEMENTED, HTTPStatus.BAD_GATEWAY)
"""The statuses that `/files` gives to a request with no valid signature."""


class _Router:
    """Takes a request to a guest's port, to envd or to the E2B API, and counts what each refuses."""

    def __init__(self, context: PublicContext, proxy: Proxy, keys: Keys) -> None:
        self._context = context
        self._proxy = proxy
        self._keys = keys
        self._envd = envd.Envd(context)
        self._throttle = Throttle()

    @web.middleware
    async def route(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        domain, target = self._context.url.host, None
        try:
            if target := Target.of(request, self._context.domains):
                if target.port == CONTROL_PORT:
                    return await self._to_envd(request, target.id)
                response = await self._proxy.serve(request, target)
                metrics.REQUESTS.labels("Served").inc()
                return response
            if request.path == "/files" and "signature" in request.query:
                return await self._to_envd(request, await self._envd.signer_of(request))
            if request.match_info.http_exception and "X-API-Key" not in request.headers:
                message = f"Ask for the host PORT-ID.{domain}, or send {SANDBOX_HEADER} and {PORT_HEADER}."
                raise IngressError(Cause.UNKNOWN, message)
        except HttpError as error:
            return _throttled() if await self._throttle.is_over_limit() else errors.response(error)
        except IngressError as error:
            return await self._refuse_ingress(request, target, error)
        return await self._to_api(request, handler)

    async def _refuse_ingress(
        self, request: web.Request, target: Target | None, error: IngressError
    ) -> web.StreamResponse:
        # A guest that fails to answer is not a refusal.
        is_counted = error.cause.value[1] < HTTPStatus.INTERNAL_SERVER_ERROR and (
            not target
            or await self._context.is_anonymous(target.id, token_of(request, target), Purpose.TRAFFIC)
        )
        if is_counted and await self._throttle.is_over_limit():
            error = IngressError(Cause.THROTTLED, f"{_THROTTLED} {error}")
        metrics.REQUESTS.labels(error.cause.value[0]).inc()
        return _retry_later(error.response()) if error.cause is Cause.THROTTLED else error.response()

    async def _to_envd(self, request: web.Request, id: str) -> web.StreamResponse:
        if not await self._context.is_anonymous(
            id, request.headers.get(CONTROL_TOKEN_HEADER, ""), Purpose.CONTROL
        ):
            return await self._envd.serve(request, id)
        if request.path == "/files":
            response = await self._envd.serve(request, id)
            is_over_limit = response.status in _IF_UNSIGNED and await self._throttle.is_over_limit()
            return _throttled() if is_over_limit else response
        # This request will be refused. Count it first, because a stream's answer cannot be replaced.
        if await self._throttle.is_over_limit():
            return _throttled(is_connect=request.method == hdrs.METH_POST)
        return await self._envd.serve(request, id)

    async def _to_api(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        response: web.StreamResponse
        if request.match_info.http_exception:
            response = errors.response(errors.unsupported(f"{request.method} {request.path}"))
            is_counted = not await self._keys.key_of(request)
        else:
            response = await handler(request)
            is_counted = response.status == HTTPStatus.UNAUTHORIZED
        return _throttled() if is_counted and await self._throttle.is_over_limit() else response


def _throttled(is_connect: bool = False) -> web.Response:
    return _retry_later(errors.response(HttpError(HTTPStatus.TOO_MANY_REQUESTS, _THROTTLED), is_connect))


def _retry_later(response: web.Response) -> web.Response:
    response.headers[hdrs.RETRY_AFTER] = str(RETRY_SECONDS)
    return response


def application(context: PublicContext, proxy: Proxy, keys: Keys, api: Api) -> web.Application:
    app = web.Application(middlewares=[_Router(context, proxy, keys).route])
    app.on_response_prepare.append(drop_added_headers)
    app.add_routes(api.routes())
    return app
