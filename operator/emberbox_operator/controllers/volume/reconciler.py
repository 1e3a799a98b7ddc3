"""Reconciles a SandboxVolume. `converge` lists the steps."""

from datetime import UTC, datetime

from emberbox_api.checkpoint import Checkpoint
from emberbox_api.durability import Durability
from emberbox_api.names import FINALIZER, RECOVER_ANNOTATION, Kind
from emberbox_api.sizes import to_mib
from emberbox_api.status import ConditionType, Reason
from emberbox_api.volume import Holder, SandboxVolume
from emberbox_node.wire import Problem, Size
from emberbox_operator.controllers.common import conditions, succession, versions
from emberbox_operator.controllers.common.objects import has_data, has_uid, node_of
from emberbox_operator.controllers.common.reconciler import Reconciler
from emberbox_operator.runtime.errors import ReconcileError, StallError, WaitError
from emberbox_operator.runtime.events import Event
from emberbox_operator.runtime.index import owner_of
from emberbox_operator.runtime.keys import Key, data_key, key_of, namespace_key, node_key, quota_key
from emberbox_operator.runtime.writer import reference_to


class VolumeReconciler(Reconciler[SandboxVolume]):
    model = SandboxVolume

    async def run(self) -> None:
        problem = None
        try:
            await self.drop_absent_holders()
            if self.obj.metadata.deletion_timestamp:
                return await self.finalize()
            await self.converge()
        except ReconcileError as error:
            if not (problem := error.problem):
                raise
        return await self.update_status(problem)

    async def converge(self) -> None:
        if FINALIZER not in (finalizers := self.obj.metadata.finalizers):
            self.obj = await self.ctx.writer.set_finalizers(self.obj, [*finalizers, FINALIZER])
        if not self.obj.status.size:
            self.charge_quota()
            await self._set(**await self.first_content(), size=self.obj.spec.size)
        await self.delete_old_versions()
        self.charge_quota()
        await self._set(size=self.obj.spec.size)
        self.check_content()
        await self.go_back_if_lost()

    async def finalize(self) -> None:
        """Its versions go first, or a new volume of this name would take them over."""
        if holders := self.obj.status.holders:
            raise WaitError(
                Reason.VOLUME_IN_USE, f"It is deleted once Sandbox {holders[0].name} has let it go."
            )
        if clone := versions.waiting_clone(self.ctx, self.key, self.obj):
            raise WaitError(Reason.VOLUME_IN_USE, f"It is deleted once SandboxVolume {clone} has cloned it.")
        for each in (owned := self._versions()):
            await self._delete(each)
        if not owned and FINALIZER in (finalizers := self.obj.metadata.finalizers):
            await self.ctx.writer.set_finalizers(self.obj, [each for each in finalizers if each != FINALIZER])

    async def drop_absent_holders(self) -> None:
        def exists(holder: Holder) -> bool:
            return has_uid(
                self.ctx.watch(self.key, Key(Kind.SANDBOX, self.key.namespace, holder.name)), holder.uid
            )

        writer, readers = self.obj.status.writer, list(filter(exists, self.obj.status.readers or ()))
        is_gone = writer and not exists(writer)
        await self._set(writer=None if is_gone else writer, readers=readers or None)
        if writer and is_gone and not self.obj.metadata.deletion_timestamp:
            message = (
                f"Sandbox {writer.name} is gone, and has given nothing back. The volume is as it was before."
            )
            self.ctx.events.record(self.obj, Event("Warning", "NotSaved", message))

    def charge_quota(self) -> None:
        ctx, namespace, uid = self.ctx, self.key.namespace, self.obj.metadata.uid
        limits = ctx.default_limits.within(ctx.watch(self.key, namespace_key(namespace)))
        if not limits.has_quota:
            return
        quota, size = ctx.quotas.of(namespace), Size(cpu=0, memory_mib=0, disk_mib=to_mib(self.obj.spec.size))
        if why := quota.why_no_disk(uid, size, limits):
            ctx.cache.subscribe(self.key, to=quota_key(namespace))
            raise WaitError(Reason.QUOTA_EXCEEDED, why)
        quota.disk.set(uid, size.disk_mib)

    async def first_content(self) -> dict[str, object]:
        """Return the status's fields for what an earlier volume of this name has left, or for a clone."""
        await self._take_over_predecessor()
        owned = [each for each in self._versions() if has_data(each) or not each.spec.source.checkpoint]
        if newest := max(owned, key=self._number_of, default=None):
            _require_captured(newest)
            return {"checkpoint": newest.metadata.name, "version": self._number_of(newest)}
        if source := self.obj.spec.source:
            await self._clone(source.volume)
        return {}

    async def delete_old_versions(self) -> None:
        """One that the bucket has stays until the bucket has a later one."""
        owned, needed = self._versions(), versions.needed(self.obj)
        durable = self._newest_in_bucket()
        current = self._current()
        is_uploading = current and current.status.condition(ConditionType.DURABLE)
        for each in owned:
            if each.metadata.name not in needed and not (each == durable and is_uploading):
                await self._delete(each)

    def check_content(self) -> None:
        if name := self.obj.status.checkpoint:
            if not (current := self._current()):
                message = (
                    f"Checkpoint {name} had its content, and is gone. Recover that, or delete the volume."
                )
                raise StallError(Reason.SOURCE_NOT_FOUND, message)
            if stalled := current.status.condition(ConditionType.STALLED):
                raise StallError(stalled.reason, f"Checkpoint {name}: {stalled.message}")

    async def go_back_if_lost(self) -> None:
        """Stall if its version was only on a node that is lost. A person may go on with the bucket's."""
        current, older = self._current(), self._newest_in_bucket()
        if not (current and older and (node := node_of(current))) or current.status.durable_at:
            return
        self.ctx.cache.subscribe(self.key, to=node_key(node))
        if not (why := await self.ctx.nodes.why_lost(node)):
            return
        if self.obj.metadata.annotations.get(RECOVER_ANNOTATION) != (name := older.metadata.name):
            raise StallError(
                Reason.NODE_LOST,
                f"{why}, and had its last version. To go on with the one of"
                f" {older.status.durable_at:%Y-%m-%dT%H:%M:%SZ}, run: kubectl -n {self.key.namespace}"
                f" annotate --overwrite sandboxvolume {self.key.name} {RECOVER_ANNOTATION}={name}",
            )
        await self._set(checkpoint=name)

    async def update_status(self, problem: Problem | None) -> None:
        holders, current = self.obj.status.holders, self._current()
        free = conditions.ready("InUse" if holders else "Available", "")
        updates = conditions.not_ready(problem) if problem else free
        if current and (durable := current.status.condition(ConditionType.DURABLE)):
            state = ("False", Reason.CHANGING) if self.obj.status.writer else (durable.status, durable.reason)
            updates.append(conditions.ConditionUpdate(ConditionType.DURABLE, *state))
        moments = (each.status.durable_at for each in self._versions() if each.status.durable_at)
        fields = conditions.status_fields(self.obj, updates, datetime.now(UTC))
        await self._set(**fields, durable_at=max(moments, default=None))

    async def _take_over_predecessor(self) -> None:
        ctx, catalog = self.ctx, self.ctx.catalog
        succession.wait_until_known(ctx, self.key, self.obj.spec.durability)
        for key in {*ctx.nodes.reported_names(), *(catalog.names() if catalog else ()), *ctx.listed_orphans}:
            if key != versions.key_for(self.obj, key.name) or not versions.number_in(self.obj, key.name):
                continue
            ctx.cache.subscribe(self.key, to=data_key(key))
            if not (body := ctx.watch(self.key, key)):
                raise StallError(
                    Reason.PREDECESSOR_FOUND,
                    "An earlier volume of this name was never deleted. To go on with its content, run:"
                    f" kubectl sandbox recover -n {key.namespace} {key.name}. To start anew, add --discard.",
                )
            if owner_of(body) != self.obj.metadata.uid:
                owners = {"/metadata/ownerReferences": [reference_to(self.obj)]}
                await ctx.writer.patch(key, body["metadata"]["resourceVersion"], owners)
            if key.name not in ctx.cache.owned_by(self.obj.metadata.uid, Kind.CHECKPOINT):
                raise WaitError

    async def _clone(self, name: str) -> None:
        """Return only if there is nothing to copy."""
        source = versions.watch(self.ctx, self.key, name)
        if not source:
            raise WaitError(Reason.SOURCE_NOT_FOUND, f"There is no SandboxVolume {name} in this namespace.")
        if not (size := source.status.size):
            raise WaitError(Reason.SOURCE_NOT_READY, f"SandboxVolume {name} is not Ready.")
        if to_mib(size) > to_mib(self.obj.spec.size):
            raise StallError(Reason.VOLUME_UNUSABLE, f"Give it at least its source's size, which is {size}.")
        if source.spec.durability is Durability.NODE and not self.obj.spec.durability:
            raise StallError(Reason.VOLUME_UNUSABLE, "Give it a durability, since its source has Node.")
        if content := source.status.checkpoint:
            own = versions.name_of(self.obj, 1, content)
            if begun := versions.find(self.ctx, self.key, self.obj, own):
                _require_captured(begun)
                raise WaitError
        if writer := source.status.writer:
            raise WaitError(Reason.VOLUME_IN_USE, f"Sandbox {writer.name} is writing to its source {name}.")
        if content:
            await versions.create(self.ctx, self.obj, own, checkpoint=content)
            raise WaitError

    def _versions(self) -> list[Checkpoint]:
        owned = self.ctx.cache.owned_by(self.obj.metadata.uid, Kind.CHECKPOINT)
        return [Checkpoint.model_validate(each) for each in owned.values()]

    def _newest_in_bucket(self) -> Checkpoint | None:
        return max(
            (each for each in self._versions() if each.status.durable_at), key=self._number_of, default=None
        )

    def _current(self) -> Checkpoint | None:
        name = self.obj.status.checkpoint
        return versions.find(self.ctx, self.key, self.obj, name) if name else None

    def _number_of(self, version: Checkpoint) -> int:
        return versions.number_in(self.obj, version.metadata.name) or 0

    async def _delete(self, version: Checkpoint) -> None:
        if not version.metadata.deletion_timestamp:
            await self.ctx.writer.delete(key_of(version), uid=version.metadata.uid)

    async def _set(self, **fields: object) -> None:
        await self.write_status(self.obj.status.model_copy(update=fields))


def _require_captured(version: Checkpoint) -> None:
    if not has_data(version):
        ready = version.status.condition(ConditionType.READY)
        message = f"It waits for Checkpoint {version.metadata.name}. {ready.message if ready else ''}"
        raise WaitError(Reason.VOLUME_NOT_READY, message.strip())
