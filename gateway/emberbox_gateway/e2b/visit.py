"""One request's dealings with one guest, as one of its users."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, TypeVar

from emberbox._stream import Connection
from emberbox._transfer import Answer
from emberbox_api.streams import Subresource, Verb
from emberbox_gateway.agents import Guest
from emberbox_gateway.refusals import RefusalError

_FIELD_LIMIT = 64 << 10
_ANSWER_LIMIT = 8 << 20

Record = TypeVar("Record")


@dataclass(frozen=True)
class Visit:
    guest: Guest
    user: str | None

    async def process(self, **fields: Any) -> Connection:
        return await self.guest._connect(Subresource.EXEC, **fields)

    async def files(self, what: str, **fields: Any) -> Connection:
        request = {"user": self.user, "expandHome": True, **fields}
        return await self.guest._connect(Subresource.FILES, owned=True, **{what: request})

    async def errand(
        self, verb: Verb, parse: Callable[..., Record], width: int, **fields: Any
    ) -> list[Record]:
        """`parse` gets the `width` fields of each record."""
        async with await self.files("errand", verb=verb, **fields) as connection:
            parsed, size = [], 0
            async for record in records(connection, width):
                if (size := size + sum(map(len, record)) + width) > _ANSWER_LIMIT:
                    message = f"The answer has more than {_ANSWER_LIMIT} bytes: ask for less."
                    raise RefusalError(HTTPStatus.BAD_REQUEST, message)
                try:
                    parsed.append(parse(*record))
                except (ValueError, OverflowError, OSError) as error:
                    raise malformed() from error
            return parsed


async def records(connection: Connection, width: int) -> AsyncIterator[list[str]]:
    answer, record = Answer(connection), []
    while (field := await answer.field(_FIELD_LIMIT)) is not None:
        record.append(field.decode(errors="replace"))
        if len(record) == width:
            yield record
            record = []


def malformed() -> RefusalError:
    return RefusalError(HTTPStatus.INTERNAL_SERVER_ERROR, "The guest's answer makes no sense.")
