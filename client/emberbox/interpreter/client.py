"""The SDK's side of `run_code`. It speaks HTTP/1.0 to the server, over a forwarded port."""

import asyncio
import base64
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from emberbox.errors import EmberboxError, StreamError
from emberbox.output import printable
from emberbox.streams.connection import Connect, Connection
from emberbox_api.streams import Stream

_START_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class CodeResult:
    """One thing that the code has displayed, in each form that it has."""

    text: str | None = None
    html: str | None = None
    png: bytes | None = field(default=None, repr=False)
    data: Any = None
    """A list or a dict as it is, and a data frame as a dict of columns."""
    is_main: bool = False
    """Whether it is the value of the last expression."""
    formats: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """All of its forms, such as `svg`, `markdown` and `latex`."""


@dataclass(frozen=True)
class CodeError:
    name: str
    value: str
    traceback: str


@dataclass
class Execution:
    results: list[CodeResult] = field(default_factory=list)
    stdout: str = ""
    stderr: str = ""
    error: CodeError | None = None

    @property
    def text(self) -> str | None:
        """The value of the last expression."""
        return next((each.text for each in self.results if each.is_main), None)


class _NoServerError(Exception):
    pass


Start = Callable[[], Awaitable[Callable[[], Awaitable[None]]]]
"""Starts the server, and returns a function that raises if it has failed."""


async def run(
    connect: Connect,
    start: Start,
    request: Mapping[str, object],
    timeout: float | None,
    limit: int,
    on_output: Callable[[Stream, str], None] | None,
) -> Execution:
    """The time-out does not count the start of the server."""
    require_no_failure = None
    while True:
        try:
            async with await connect() as connection:
                return await _exchange(connection, request, timeout, limit, on_output)
        except _NoServerError:
            require_no_failure = require_no_failure or await start()
            await require_no_failure()
            await asyncio.sleep(_START_POLL_SECONDS)
        except (ValueError, KeyError, TypeError) as error:
            raise StreamError(f"the sandbox's answer is malformed: {error!r}"[:200]) from None


async def _exchange(
    connection: Connection,
    request: Mapping[str, object],
    timeout: float | None,
    limit: int,
    on_output: Callable[[Stream, str], None] | None,
) -> Execution:
    body, execution = json.dumps(request).encode(), Execution()
    await connection.write(b"POST /execute HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
    async with aclosing(_lines(connection, limit)) as lines:
        if (status := await anext(lines, None)) is None:
            raise _NoServerError
        while (await anext(lines, b"")).strip():
            pass
        if status.split()[1:2] != [b"200"]:
            raise EmberboxError(printable((await anext(lines, b""))[:500].decode(errors="replace")))
        try:
            async with asyncio.timeout(timeout):
                async for line in lines:
                    if (event := json.loads(line))["type"] == "end":
                        return execution
                    _apply(event, execution, on_output)
        except TimeoutError:
            execution.error = CodeError("TimeoutError", f"It was interrupted after {timeout:g} s.", "")
            return execution
    raise StreamError("the server for run_code has ended")


def _apply(
    event: dict[str, Any], execution: Execution, on_output: Callable[[Stream, str], None] | None
) -> None:
    match kind := event.pop("type"):
        case "stdout" | "stderr":
            setattr(execution, kind, getattr(execution, kind) + event["text"])
            if on_output:
                on_output(Stream[kind.upper()], event["text"])
        case "error":
            execution.error = CodeError(event["name"], event["value"], event["traceback"])
        case "result":
            is_main, extra = event.pop("is_main_result"), event.pop("extra")
            png = base64.b64decode(event["png"]) if "png" in event else None
            data = event.get("data", event.get("json"))
            execution.results.append(
                CodeResult(event.get("text"), event.get("html"), png, data, is_main, event | extra)
            )


async def _lines(connection: Connection, limit: int) -> AsyncGenerator[bytes]:
    pending, total = bytearray(), 0
    while output := await connection.read():
        if output.stream is Stream.STDOUT:
            if (total := total + len(output.data)) > limit:
                raise StreamError(
                    f"the code's output exceeds {limit} bytes, so it was interrupted: raise `limit`"
                )
            *ends, rest = output.data.split(b"\n")
            for end in ends:
                yield bytes(pending + end)
                pending.clear()
            pending += rest
    if pending:
        yield bytes(pending)
