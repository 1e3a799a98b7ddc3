"""Why a request did not reach a guest. A header names the cause, and no guest can set that one."""

from enum import Enum
from http import HTTPStatus

from aiohttp import web

from emberbox_api.ingress import ERROR_HEADER
from emberbox_api.schema import shortened


class Cause(Enum):
    BAD_REQUEST = "BadRequest", HTTPStatus.BAD_REQUEST
    FORBIDDEN = "Forbidden", HTTPStatus.FORBIDDEN
    UNKNOWN = "Unknown", HTTPStatus.NOT_FOUND
    PAUSED = "Paused", HTTPStatus.CONFLICT
    THROTTLED = "Throttled", HTTPStatus.TOO_MANY_REQUESTS
    REFUSED = "Refused", HTTPStatus.BAD_GATEWAY
    UNAVAILABLE = "Unavailable", HTTPStatus.SERVICE_UNAVAILABLE
    TIMED_OUT = "TimedOut", HTTPStatus.GATEWAY_TIMEOUT


class IngressError(Exception):
    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(shortened(message))
        self.cause = cause

    def response(self) -> web.Response:
        word, status = self.cause.value
        body = {"error": word, "message": str(self)}
        return web.json_response(
            body, status=status, headers={ERROR_HEADER: word, "Cache-Control": "no-store"}
        )
