"""Holds requests while their sandbox is between nodes. All that wait for one sandbox share a watch."""

import asyncio
from contextlib import aclosing
from http import HTTPStatus

from emberbox_api.kube import Kube, resource_path
from emberbox_api.names import Kind
from emberbox_api.sandbox import Phase, Sandbox, State
from emberbox_gateway.errors import HttpError


def is_held_by_move(sandbox: Sandbox) -> bool:
    status, move = sandbox.status, sandbox.status.move
    if (
        not move
        or status.hold
        or sandbox.spec.state is not State.RUNNING
        or sandbox.metadata.deletion_timestamp
    ):
        return False
    return move.is_between_nodes or (move.is_under_way and status.phase is Phase.RESUMING)


class Moves:
    def __init__(self, kube: Kube, timeout: float) -> None:
        self._kube = kube
        self._timeout = timeout
        self._tasks: dict[str, asyncio.Task[Sandbox]] = {}

    async def outlast(self, sandbox: Sandbox) -> Sandbox:
        """Return the sandbox as it is when no move keeps it from running."""
        if not is_held_by_move(sandbox):
            return sandbox
        if (uid := sandbox.metadata.uid) not in self._tasks:
            self._tasks[uid] = asyncio.create_task(self._follow(sandbox))
            self._tasks[uid].add_done_callback(lambda _: self._tasks.pop(uid).exception())
        return await asyncio.shield(self._tasks[uid])

    async def _follow(self, sandbox: Sandbox) -> Sandbox:
        namespace, name, uid = sandbox.metadata.namespace, sandbox.metadata.name, sandbox.metadata.uid
        versions = self._kube.follow(resource_path(Kind.SANDBOX, namespace), name)
        try:
            async with asyncio.timeout(self._timeout), aclosing(versions):
                while (body := await anext(versions)) and body["metadata"]["uid"] == uid:
                    if not is_held_by_move(sandbox := Sandbox.model_validate(body)):
                        return sandbox
        except TimeoutError:
            message = f"Sandbox {name} is still moving after {self._timeout:g} s."
            raise HttpError(HTTPStatus.GATEWAY_TIMEOUT, message) from None
        raise HttpError(HTTPStatus.NOT_FOUND, f"Sandbox {name} was deleted.")
