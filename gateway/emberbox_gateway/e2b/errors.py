"""Any failure as an HTTP status, and as one of the Connect protocol's codes."""

import errno
import logging
from http import HTTPStatus

from aiohttp import web
from pydantic import ValidationError

from emberbox.errors import ApiError, EmberboxError, NotReadyError, StreamError, TransferError
from emberbox_api.kube import Json, KubeError
from emberbox_api.schema import describe
from emberbox_api.status import Reason
from emberbox_gateway.errors import HttpError
from emberbox_node.client import AgentCallError, ContextRefusedError

log = logging.getLogger(__name__)

FAILURES = (HttpError, EmberboxError, KubeError, ValidationError, AgentCallError)

_BY_ERRNO: dict[int | None, HTTPStatus] = {
    errno.ENOENT: HTTPStatus.NOT_FOUND,
    errno.EEXIST: HTTPStatus.CONFLICT,
    errno.ENOSPC: HTTPStatus.INSUFFICIENT_STORAGE,
}
_BY_REASON: dict[str | None, HTTPStatus] = {
    Reason.QUOTA_EXCEEDED: HTTPStatus.TOO_MANY_REQUESTS,
    Reason.VOLUME_IN_USE: HTTPStatus.CONFLICT,
    Reason.UNSCHEDULABLE: HTTPStatus.SERVICE_UNAVAILABLE,
}
_CODES = {
    HTTPStatus.BAD_REQUEST: "invalid_argument",
    HTTPStatus.UNAUTHORIZED: "unauthenticated",
    HTTPStatus.NOT_FOUND: "not_found",
    HTTPStatus.CONFLICT: "already_exists",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "invalid_argument",
    HTTPStatus.TOO_MANY_REQUESTS: "resource_exhausted",
    HTTPStatus.NOT_IMPLEMENTED: "unimplemented",
    HTTPStatus.BAD_GATEWAY: "unavailable",
    HTTPStatus.SERVICE_UNAVAILABLE: "unavailable",
    HTTPStatus.GATEWAY_TIMEOUT: "deadline_exceeded",
}


def to_http_error(error: Exception) -> HttpError:
    match error:
        case HttpError():
            return error
        case ValidationError():
            return HttpError(HTTPStatus.BAD_REQUEST, describe(error))
        case TransferError():
            status = _BY_ERRNO.get(error.errno, HTTPStatus.BAD_REQUEST)
        case NotReadyError():
            status = _BY_REASON.get(error.reason, HTTPStatus.INTERNAL_SERVER_ERROR)
        case StreamError():
            status = HTTPStatus.PRECONDITION_FAILED
        case ApiError() | KubeError() if error.status in (403, 404, 409, 413, 429):
            status = HTTPStatus(error.status)
        case ContextRefusedError():
            status = HTTPStatus.BAD_REQUEST
        case AgentCallError():
            log.warning("an E2B request: %s", error)
            return HttpError(
                HTTPStatus.SERVICE_UNAVAILABLE, "The node that builds does not answer, or has no room."
            )
        case ApiError() | KubeError() if error.status not in (400, 422):
            # The message names addresses inside the cluster, so only log it.
            log.warning("an E2B request: %s", error)
            return HttpError(HTTPStatus.SERVICE_UNAVAILABLE, "The cluster does not answer just now.")
        case _:
            status = HTTPStatus.BAD_REQUEST
    return HttpError(status, str(error))


def unsupported(what: str) -> HttpError:
    return HttpError(HTTPStatus.NOT_IMPLEMENTED, f"Emberbox does not support {what}.")


def as_json(error: Exception) -> Json:
    failure = to_http_error(error)
    return {"code": failure.status.value, "message": str(failure)}


def as_connect_json(error: Exception) -> Json:
    failure = to_http_error(error)
    return {"code": _CODES.get(failure.status, "failed_precondition"), "message": str(failure)}


def response(error: Exception, is_connect: bool = False) -> web.Response:
    failure = to_http_error(error)
    return web.json_response((as_connect_json if is_connect else as_json)(failure), status=failure.status)
