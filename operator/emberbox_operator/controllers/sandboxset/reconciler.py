"""Reconciling a SandboxSet. It only makes, changes and deletes objects, which Kubernetes removes with it."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus

from emberbox_api.kube import Json, KubeError
from emberbox_api.names import SET_LABEL, Kind
from emberbox_api.sandbox_set import Failure, SandboxSet, SandboxSetStatus
from emberbox_api.schema import NAME_LIMIT
from emberbox_api.status import Reason
from emberbox_node.wire import Problem
from emberbox_operator.controllers import conditions
from emberbox_operator.controllers.sandboxset import children
from emberbox_operator.controllers.sandboxset.children import Mould
from emberbox_operator.objects import key_of
from emberbox_operator.runtime.cache import View
from emberbox_operator.runtime.errors import SupersededError
from emberbox_operator.runtime.index import Key, owner_of
from emberbox_operator.runtime.queue import RetryError
from emberbox_operator.runtime.writer import Writer

_WRITES_AT_ONCE = 16
_MESSAGE_LIMIT = 300
_PENDING = Problem(reason="Pending", message="")


class Sets:
    def __init__(self, view: View, writer: Writer) -> None:
        self._view = view
        self._writer = writer
        self._turns = asyncio.Semaphore(_WRITES_AT_ONCE)

    async def reconcile(self, body: Json) -> None:
        group = SandboxSet.model_validate(body)
        if group.metadata.deletion_timestamp:
            return
        origin = _origin(group)
        mould = Mould(
            body, {"checkpoint": origin.name} if origin else body["spec"]["template"]["spec"]["source"]
        )
        no_origin = await self._why_no_origin(group, origin) if origin else None
        names = [f"{group.metadata.name}-{index}" for index in range(group.spec.replicas)]
        owned = self._view.owned_by(group.metadata.uid, Kind.SANDBOX)
        surplus = [owned[name] for name in owned.keys() - set(names)]
        await asyncio.gather(*map(self._remove, surplus))
        outcomes = await asyncio.gather(
            *(self._shape(group, mould, index, name, not no_origin) for index, name in enumerate(names))
        )
        problems = {name: problem for name, problem in zip(names, outcomes, strict=True) if problem}
        obstacle = no_origin if set(names) - owned.keys() else None
        # Read anew, with what was just written.
        shaped = (
            self._view.get(Key(Kind.SANDBOX, group.metadata.namespace, name)) for name in owned.keys() & names
        )
        updated = sum(mould.has_reached(child) for child in shaped if child)
        status = _status(group, len(owned), updated, problems, obstacle)
        if origin and group.spec.template.spec.source.sandbox and self._view.get(origin):
            status = status.model_copy(update={"checkpoint": origin.name})
        await self._writer.set_status(group, status)
        if refusal := next((each for each in (no_origin, *problems.values()) if _is_refusal(each)), None):
            raise RetryError(refusal.message)

    async def _why_no_origin(self, group: SandboxSet, origin: Key) -> Problem | None:
        self._view.depend(key_of(group), on=origin)
        source = group.spec.template.spec.source
        if not (body := self._view.get(origin)):
            if not source.sandbox:
                message = (
                    f"There is no Checkpoint {origin.name} in this namespace. This goes on once there is."
                )
                return Problem(reason=Reason.SOURCE_NOT_FOUND, message=message)
            # Another capture would be of another moment, and on our rights in place of its creator's.
            if group.status.checkpoint:
                message = f"Its Checkpoint {origin.name} was deleted. For more children, make another set."
                return Problem(reason=Reason.SOURCE_NOT_FOUND, message=message, stalled=True)
            try:
                await self._writer.create(origin, group, {"source": source.to_json()})
            except KubeError as error:
                return _refusal(error)
        if not (problem := children.why_not_ready(body) if body else _PENDING):
            return None
        is_missing = problem.reason == Reason.SOURCE_NOT_FOUND
        return Problem(
            reason=problem.reason if is_missing else Reason.SOURCE_NOT_READY,
            message=f"Waiting for Checkpoint {origin.name}: {problem.reason}. {problem.message}".strip(),
            stalled=problem.stalled,
        )

    async def _shape(
        self, group: SandboxSet, mould: Mould, index: int, name: str, may_create: bool
    ) -> Problem | None:
        """Make or change one child, and say why it is not ready."""
        key = Key(Kind.SANDBOX, group.metadata.namespace, name)
        child = self._view.get(key)
        if child and owner_of(child) != group.metadata.uid:
            self._view.depend(key_of(group), on=key)
            if "deletionTimestamp" in child["metadata"]:
                return _PENDING
            message = "A Sandbox of that name is not this set's. Delete it, or give the set another name."
            return Problem(reason=Reason.NAME_TAKEN, message=message, stalled=True)
        if child and (mould.fits(child) or "deletionTimestamp" in child["metadata"]):
            return children.why_not_ready(child)
        try:
            async with self._turns:
                if child:
                    child = await self._update(key, child, mould, index)
                elif may_create:
                    # The name may turn out to be a stranger's.
                    self._view.depend(key_of(group), on=key)
                    await self._writer.create(key, group, mould.spec, **mould.marks(index))
        except KubeError as error:
            return _refusal(error)
        return children.why_not_ready(child) if child and mould.has_reached(child) else _PENDING

    async def _update(self, key: Key, child: Json, mould: Mould, index: int) -> Json:
        """Return the child as it is afterwards."""
        version = child["metadata"]["resourceVersion"]
        with suppress(SupersededError):
            if mould.needs_managed_fields(child):
                # The index leaves them out. An empty patch returns this very version, whole.
                child = await self._writer.patch(key, version, {})
            return await self._writer.patch(
                key, child["metadata"]["resourceVersion"], mould.changes(child, index)
            )
        return child

    async def _remove(self, child: Json) -> None:
        if "deletionTimestamp" not in (metadata := child["metadata"]):
            async with self._turns:
                key = Key(Kind.SANDBOX, metadata["namespace"], metadata["name"])
                await self._writer.delete(key, uid=metadata["uid"])


def _origin(group: SandboxSet) -> Key | None:
    """The Checkpoint that the children start from. None for an image."""
    source, about = group.spec.template.spec.source, group.metadata
    own = f"{about.name[: NAME_LIMIT - 9].rstrip('.')}-{about.uid[:8]}"
    name = own if source.sandbox else source.checkpoint
    return Key(Kind.CHECKPOINT, about.namespace, name) if name else None


def _refusal(error: KubeError) -> Problem:
    is_invalid = error.status == HTTPStatus.UNPROCESSABLE_ENTITY
    return Problem(reason=Reason.REFUSED, message=str(error), stalled=is_invalid)


def _is_refusal(problem: Problem | None) -> bool:
    return problem is not None and problem.reason == Reason.REFUSED


def _status(
    group: SandboxSet, existing: int, updated: int, problems: dict[str, Problem], obstacle: Problem | None
) -> SandboxSetStatus:
    wanted = group.spec.replicas
    failed = {name: problem for name, problem in problems.items() if children.is_failure(problem)}
    summary = f"{wanted - len(problems)} of {wanted} are ready."
    if failed:
        stalled = any(each.stalled for each in failed.values())
        message = f"{summary} Failed: {len(failed)}. {_example(failed)}"
        obstacle = Problem(reason=Reason.CHILDREN_FAILED, message=message, stalled=stalled)
    elif not obstacle and (problems or existing > wanted):
        waiting = {name: each for name, each in problems.items() if each.reason in conditions.OBSTACLES}
        message = f"{summary} {_example(waiting)}" if waiting else summary
        obstacle = Problem(reason=Reason.CHILDREN_PENDING, message=message)
    verdicts = conditions.progress(obstacle, "Ready", settled=True, remarks=summary)
    return SandboxSetStatus(
        **conditions.stamped(group.metadata, group.status, verdicts, datetime.now(UTC)),
        replicas=existing,
        updated_replicas=updated,
        ready_replicas=wanted - len(problems),
        failed_replicas=len(failed),
        failures=[
            Failure(name=name, reason=problem.reason, message=problem.message[:_MESSAGE_LIMIT])
            for name, problem in failed.items()
        ]
        or None,
        selector=f"{SET_LABEL}={group.metadata.name}",
        source=str(group.spec.template.spec.source),
        checkpoint=group.status.checkpoint,
    )


def _example(problems: dict[str, Problem]) -> str:
    name, problem = next(iter(problems.items()))
    return f"{name}: {problem.reason}: {problem.message}"
