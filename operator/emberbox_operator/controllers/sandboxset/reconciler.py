"""Reconciles a SandboxSet. `run` lists the steps.

A set only creates, patches and deletes objects that it owns, so it needs no finalizer. Children fail alone:
a step returns what is wrong with each, and the others go on.
"""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus

from emberbox_api.kube import Json, KubeError
from emberbox_api.names import Kind
from emberbox_api.sandbox_set import SandboxSet
from emberbox_api.schema import NAME_LIMIT
from emberbox_api.status import Reason
from emberbox_node.wire import Problem
from emberbox_operator.controllers.common import source
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.controllers.common.reconciler import Reconciler
from emberbox_operator.controllers.sandboxset import status
from emberbox_operator.controllers.sandboxset.child_template import ChildTemplate
from emberbox_operator.controllers.sandboxset.status import PENDING, why_not_ready
from emberbox_operator.runtime.errors import ConflictError, RetryError
from emberbox_operator.runtime.index import owner_of
from emberbox_operator.runtime.keys import Key, key_of_body


class SandboxSetReconciler(Reconciler[SandboxSet]):
    model = SandboxSet

    def __init__(self, ctx: Context, body: Json) -> None:
        super().__init__(ctx, body)
        self._checkpoint = _checkpoint_key(self.obj)
        self._template = ChildTemplate(body, self._checkpoint and self._checkpoint.name)
        self._names = [f"{self.key.name}-{index}" for index in range(self.obj.spec.replicas)]

    async def run(self) -> None:
        if self.obj.metadata.deletion_timestamp:
            return
        source_problem = await self.ensure_checkpoint(self._checkpoint) if self._checkpoint else None
        owned = self.ctx.cache.owned_by(self.obj.metadata.uid, Kind.SANDBOX)
        await self.delete_surplus(owned)
        problems = await self.sync_children(may_create=not source_problem)
        await self.update_status(owned, problems, source_problem)
        for problem in (source_problem, *problems.values()):
            if problem and problem.reason == Reason.REFUSED:
                raise RetryError(message=problem.message)

    async def ensure_checkpoint(self, key: Key) -> Problem | None:
        """Capture a source Sandbox, once. Return why children cannot start from the Checkpoint yet."""
        if body := self.ctx.watch(self.key, key):
            return status.waiting_for(key.name, why_not_ready(body))
        if not (set_source := self.obj.spec.template.spec.source).sandbox:
            return Problem(reason=Reason.SOURCE_NOT_FOUND, message=source.missing(key))
        # A second capture would be of another moment, and made with our rights in place of the creator's.
        if self.obj.status.checkpoint:
            message = f"Its Checkpoint {key.name} was deleted. For more children, make another set."
            return Problem(reason=Reason.SOURCE_NOT_FOUND, message=message, stalled=True)
        try:
            await self.ctx.writer.create(key, self.obj, {"source": set_source.to_json()})
        except KubeError as error:
            return _refused(error)
        return status.waiting_for(key.name, PENDING)

    async def delete_surplus(self, owned: dict[str, Json]) -> None:
        await asyncio.gather(*(self._delete_child(owned[name]) for name in owned.keys() - set(self._names)))

    async def sync_children(self, may_create: bool) -> dict[str, Problem]:
        """Create or patch each child, and return why each that is not ready is not."""
        syncs = (self._sync_child(index, name, may_create) for index, name in enumerate(self._names))
        results = zip(self._names, await asyncio.gather(*syncs), strict=True)
        return {name: problem for name, problem in results if problem}

    async def update_status(
        self, owned: dict[str, Json], problems: dict[str, Problem], source_problem: Problem | None
    ) -> None:
        # Read again, to count the patches that were just made.
        children = [self.ctx.cache.get(self._child_key(name)) for name in owned.keys() & self._names]
        key = self._checkpoint
        is_captured = key and self.obj.spec.template.spec.source.sandbox and self.ctx.cache.get(key)
        seen = status.Children(
            existing=len(owned),
            updated=sum(self._template.is_applied_to(child) for child in children if child),
            problems=problems,
            source_problem=source_problem if len(children) < len(self._names) else None,
            checkpoint=key.name if key and is_captured else self.obj.status.checkpoint,
        )
        await self.write_status(status.next_status(self.obj, seen, datetime.now(UTC)))

    async def _sync_child(self, index: int, name: str, may_create: bool) -> Problem | None:
        key, template = self._child_key(name), self._template
        child = self.ctx.cache.get(key)
        is_deleted = child and "deletionTimestamp" in child["metadata"]
        if child and owner_of(child) != self.obj.metadata.uid:
            self.ctx.cache.subscribe(self.key, to=key)
            message = "A Sandbox of that name is not this set's. Delete it, or give the set another name."
            return PENDING if is_deleted else Problem(reason=Reason.NAME_TAKEN, message=message, stalled=True)
        if child and (is_deleted or not template.needs_patch(child)):
            return why_not_ready(child)
        try:
            async with self.ctx.child_writes:
                if child:
                    child = await self._patch_child(key, child, index)
                elif may_create:
                    # The name may turn out to be taken by a Sandbox that is not ours.
                    self.ctx.cache.subscribe(self.key, to=key)
                    await self.ctx.writer.create(key, self.obj, template.spec, **template.metadata(index))
        except KubeError as error:
            return _refused(error)
        return why_not_ready(child) if child and template.is_applied_to(child) else PENDING

    async def _patch_child(self, key: Key, child: Json, index: int) -> Json:
        """Return the child as it is afterwards."""
        with suppress(ConflictError):
            if self._template.needs_managed_fields(child):
                # The cache leaves them out. An empty patch returns this very version, whole.
                child = await self.ctx.writer.patch(key, child["metadata"]["resourceVersion"], {})
            changes = self._template.changes(child, index)
            return await self.ctx.writer.patch(key, child["metadata"]["resourceVersion"], changes)
        return child

    async def _delete_child(self, child: Json) -> None:
        if "deletionTimestamp" not in child["metadata"]:
            async with self.ctx.child_writes:
                await self.ctx.writer.delete(key_of_body(child), uid=child["metadata"]["uid"])

    def _child_key(self, name: str) -> Key:
        return Key(Kind.SANDBOX, self.key.namespace, name)


def _checkpoint_key(sandbox_set: SandboxSet) -> Key | None:
    """The Checkpoint that the children start from: the set's own for a Sandbox, and None for an image."""
    set_source, metadata = sandbox_set.spec.template.spec.source, sandbox_set.metadata
    own = f"{metadata.name[: NAME_LIMIT - 9].rstrip('.')}-{metadata.uid[:8]}"
    name = own if set_source.sandbox else set_source.checkpoint
    return Key(Kind.CHECKPOINT, metadata.namespace, name) if name else None


def _refused(error: KubeError) -> Problem:
    is_invalid = error.status == HTTPStatus.UNPROCESSABLE_ENTITY
    return Problem(reason=Reason.REFUSED, message=str(error), stalled=is_invalid)
