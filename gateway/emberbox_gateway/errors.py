"""Errors that have an HTTP status, and their form as a Kubernetes `Status`."""

from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError

from emberbox_api.kube import KubeError
from emberbox_api.sandbox import Sandbox
from emberbox_api.schema import describe, shortened
from emberbox_node.client import AgentCallError


class HttpError(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(shortened(message))
        self.status = status


@web.middleware
async def as_status(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except HttpError as error:
        return _status(error.status, str(error))
    except ValidationError as error:
        return _status(HTTPStatus.BAD_REQUEST, describe(error))
    except KubeError as error:
        missing = error.status == HTTPStatus.NOT_FOUND
        return _status(HTTPStatus.NOT_FOUND if missing else HTTPStatus.SERVICE_UNAVAILABLE, str(error))
    except AgentCallError as error:
        return _status(HTTPStatus.SERVICE_UNAVAILABLE, str(error))


def _status(code: HTTPStatus, message: str) -> web.Response:
    body = {"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code}
    body |= {"message": shortened(message), "reason": code.phrase.replace(" ", "")}
    return web.json_response(body, status=code)


def require_uid(sandbox: Sandbox, uid: str | None) -> None:
    if uid not in (None, sandbox.metadata.uid):
        message = f"Sandbox {sandbox.metadata.name} was deleted, and another has its name."
        raise HttpError(HTTPStatus.CONFLICT, message)
