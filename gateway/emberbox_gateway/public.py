"""The gateway's public port, which anyone may be able to reach."""

from aiohttp import web
from aiohttp.typedefs import Handler

from emberbox_api.ingress import CONTROL_PORT, PORT_HEADER, SANDBOX_HEADER
from emberbox_gateway import metrics
from emberbox_gateway.e2b import envd, errors
from emberbox_gateway.e2b.api import Api
from emberbox_gateway.entrance import Entrance
from emberbox_gateway.ingress.errors import Cause, IngressError
from emberbox_gateway.ingress.proxy import Proxy, drop_added_headers
from emberbox_gateway.ingress.requests import Target


def application(entrance: Entrance, proxy: Proxy, api: Api) -> web.Application:
    domain = entrance.url.host or ""
    daemon = envd.Envd(entrance)

    @web.middleware
    async def to_guests(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if target := Target.of(request, domain):
                if target.port == CONTROL_PORT:
                    return await daemon.serve(request, target.id)
                response = await proxy.serve(request, target)
                metrics.REQUESTS.labels("Served").inc()
                return response
            if request.match_info.http_exception:
                if "X-API-Key" in request.headers:
                    return errors.response(errors.unsupported(f"{request.method} {request.path}"))
                message = f"Ask for the host PORT-ID.{domain}, or send {SANDBOX_HEADER} and {PORT_HEADER}."
                raise IngressError(Cause.UNKNOWN, message)
        except IngressError as error:
            metrics.REQUESTS.labels(error.cause.value[0]).inc()
            return error.response()
        return await handler(request)

    app = web.Application(middlewares=[to_guests])
    app.on_response_prepare.append(drop_added_headers)
    app.add_routes(api.routes())
    return app
