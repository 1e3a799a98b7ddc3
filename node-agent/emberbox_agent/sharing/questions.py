"""What this node has asked the operator about images."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

from emberbox_node.images import Answer, Question

ANSWER_SECONDS = 30


class Questions:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._open: dict[str, tuple[Question, asyncio.Future[Answer]]] = {}
        self._operators = 0

    @property
    def open(self) -> list[Question]:
        return [
            each.model_copy(update={"is_answered": answer.done()}) for each, answer in self._open.values()
        ]

    @contextmanager
    def being_answered(self) -> Iterator[None]:
        """For as long as an operator watches."""
        self._operators += 1
        try:
            yield
        finally:
            self._operators -= 1

    @asynccontextmanager
    async def asking(self, seconds: float, **fields: Any) -> AsyncIterator[Answer]:
        """The answer is empty if none comes in time. Any loan lasts through the block."""
        answer: asyncio.Future[Answer] = asyncio.Future()
        id = secrets.token_hex(16)
        self._open[id] = Question(id=id, **fields), answer
        try:
            self._on_change()
            if self._operators:
                await asyncio.wait([answer], timeout=seconds)
            self.answer(id, Answer())
            yield answer.result()
        finally:
            del self._open[id]
            self._on_change()

    def answer(self, id: str, answer: Answer) -> None:
        with suppress(KeyError, asyncio.InvalidStateError):
            self._open[id][1].set_result(answer)
            self._on_change()
