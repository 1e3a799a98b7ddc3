"""`autoResume`: use wakes an expired sandbox.

All requests that wait for one sandbox share a task. Several gateways may each ask for the wake, and the
operator still resumes the sandbox once.
"""

import asyncio
from contextlib import aclosing
from http import HTTPStatus

from emberbox_api.deadline.requests import DeadlineRequest
from emberbox_api.kube import Kube, resource_path
from emberbox_api.names import Kind
from emberbox_api.sandbox import Sandbox
from emberbox_api.status import ConditionType, Reason
from emberbox_gateway import deadline
from emberbox_gateway.errors import HttpError
from emberbox_gateway.moves import Moves, is_held_by_move
from emberbox_gateway.renewal import Renewer


class Waker:
    def __init__(self, kube: Kube, renewer: Renewer, moves: Moves, timeout: float) -> None:
        self._moves = moves
        self._kube = kube
        self._renewer = renewer
        self._timeout = timeout
        self._tasks: dict[tuple[str, ConditionType], asyncio.Task[Sandbox]] = {}

    async def wake(self, sandbox: Sandbox, until: ConditionType) -> Sandbox:
        """Wake the sandbox if it has `autoResume`, and return its new version, which may not be running."""
        self._renewer.note_attempt(sandbox)
        sandbox = await self._moves.outlast(sandbox)
        condition = sandbox.status.condition(until)
        awaits_probe = condition and condition.reason in (Reason.PROBE_PENDING, Reason.RESTARTING)
        if not sandbox.wakes_on_use or (_is_awake(sandbox, ConditionType.RUNNING) and not awaits_probe):
            return sandbox
        if (key := (sandbox.metadata.uid, until)) not in self._tasks:
            self._tasks[key] = asyncio.create_task(self._wake(sandbox, until))
            self._tasks[key].add_done_callback(lambda _: self._tasks.pop(key).exception())
        return await asyncio.shield(self._tasks[key])

    async def _wake(self, sandbox: Sandbox, until: ConditionType) -> Sandbox:
        namespace, name, uid = sandbox.metadata.namespace, sandbox.metadata.name, sandbox.metadata.uid
        versions = self._kube.follow(resource_path(Kind.SANDBOX, namespace), name)
        try:
            async with asyncio.timeout(self._timeout), aclosing(versions):
                while (body := await anext(versions)) and body["metadata"]["uid"] == uid:
                    sandbox = Sandbox.model_validate(body)
                    if _is_awake(sandbox, until) or not sandbox.wakes_on_use:
                        return sandbox
                    if sandbox.status.has_expired:
                        await deadline.move(self._kube, namespace, name, DeadlineRequest(wake=True, uid=uid))
                    elif sandbox.status.holds(ConditionType.STALLED):
                        return sandbox
        except TimeoutError:
            message = f"Sandbox {name} has not woken within {self._timeout:g} s."
            raise HttpError(HTTPStatus.GATEWAY_TIMEOUT, message) from None
        raise HttpError(HTTPStatus.NOT_FOUND, f"Sandbox {name} was deleted.")


def _is_awake(sandbox: Sandbox, condition: ConditionType) -> bool:
    status = sandbox.status
    is_up = status.holds(ConditionType.RUNNING) and status.holds(condition)
    return is_up and not (status.has_expired or is_held_by_move(sandbox))
