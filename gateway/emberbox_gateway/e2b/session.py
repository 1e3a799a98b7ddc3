"""The streams that one request opens to a guest, as one of the guest's users."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, TypeVar

from emberbox.streams.connection import Connection
from emberbox.streams.transfer import ToolOutput
from emberbox_api.streams import Subresource, Verb
from emberbox_gateway.agents import Guest
from emberbox_gateway.errors import HttpError

_FIELD_LIMIT = 64 << 10
_ANSWER_LIMIT = 8 << 20

Record = TypeVar("Record")


@dataclass(frozen=True)
class GuestSession:
    guest: Guest
    user: str | None

    async def process(self, **fields: Any) -> Connection:
        return await self.guest.open(Subresource.EXEC, **fields)

    async def files(self, what: str, **fields: Any) -> Connection:
        request = {"user": self.user, "expandHome": True, **fields}
        return await self.guest.open(Subresource.FILES, owned=True, **{what: request})

    async def file_op(
        self, verb: Verb, parse: Callable[..., Record], width: int, **fields: Any
    ) -> list[Record]:
        """Run a file operation, and return its records. `parse` gets the `width` fields of each."""
        async with await self.files("file_op", verb=verb, **fields) as connection:
            parsed, size = [], 0
            async for record in read_records(connection, width):
                if (size := size + sum(map(len, record)) + width) > _ANSWER_LIMIT:
                    message = f"The answer has more than {_ANSWER_LIMIT} bytes: ask for less."
                    raise HttpError(HTTPStatus.BAD_REQUEST, message)
                try:
                    parsed.append(parse(*record))
                except (ValueError, OverflowError, OSError) as error:
                    raise malformed_output() from error
            return parsed


async def read_records(connection: Connection, width: int) -> AsyncIterator[list[str]]:
    output, record = ToolOutput(connection), []
    while (field := await output.field(_FIELD_LIMIT)) is not None:
        record.append(field.decode(errors="replace"))
        if len(record) == width:
            yield record
            record = []


def malformed_output() -> HttpError:
    return HttpError(HTTPStatus.INTERNAL_SERVER_ERROR, "The guest's answer is malformed.")
