"""What all the guests of one broker may have at once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus

from emberbox_agent.broker.errors import RefusedError

REQUEST_LIMIT = 1024
MEMORY_LIMIT = 128 << 20


class Budget:
    def __init__(self) -> None:
        self._requests = self._bytes = 0

    @contextmanager
    def request(self) -> Iterator[None]:
        if self._requests >= REQUEST_LIMIT:
            raise _busy(f"{REQUEST_LIMIT} requests")
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1

    @contextmanager
    def memory(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that takes bytes. They are given back after the block."""
        taken = 0

        def take(count: int) -> None:
            nonlocal taken
            if self._bytes + count > MEMORY_LIMIT:
                raise _busy(f"{MEMORY_LIMIT >> 20} MiB of JSON")
            taken, self._bytes = taken + count, self._bytes + count

        try:
            yield take
        finally:
            self._bytes -= taken


def _busy(what: str) -> RefusedError:
    return RefusedError(f"the namespace has {what} under way on this node", HTTPStatus.SERVICE_UNAVAILABLE)
