"""Reading a request's JSON, within a limit."""

import json
from http import HTTPStatus
from typing import TypeVar

from aiohttp import web
from pydantic import BaseModel

from emberbox_gateway.errors import HttpError

LIMIT = 1 << 20

Body = TypeVar("Body", bound=BaseModel)


async def read(request: web.Request, model: type[Body], limit: int = LIMIT) -> Body:
    require_within(request.content_length or 0, limit)
    data = bytearray()
    async for piece in request.content.iter_any():
        data += piece
        require_within(len(data), limit)
    return parse(bytes(data), model)


def parse(data: bytes, model: type[Body]) -> Body:
    """Parse with `json`, because pydantic's parser refuses half of a surrogate pair."""
    try:
        fields = json.loads(data or b"{}")
    except (ValueError, RecursionError) as error:
        raise HttpError(HTTPStatus.BAD_REQUEST, f"The body is not JSON: {error}") from error
    return model.model_validate(fields)


def require_within(length: int, limit: int) -> None:
    if length > limit:
        raise HttpError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"The body has more than {limit} bytes.")
