"""A sandbox takes its volumes before it starts, and gives them back once it has stopped.

The volume's status names its holders, and is written before any node hears of one. A holder writes only to a
file of its own, which becomes the volume by one more write to that status. So there are never two writers.
"""

import secrets

from emberbox_api.durability import Durability
from emberbox_api.names import Kind
from emberbox_api.sandbox import Phase, Sandbox
from emberbox_api.sizes import to_mib
from emberbox_api.status import ConditionType, Reason
from emberbox_api.volume import READER_LIMIT, Holder, SandboxVolume, VolumeMount
from emberbox_node.wire import DesiredVolume, ObservedSandbox, Source
from emberbox_operator.controllers.common import parking, transit, versions
from emberbox_operator.controllers.common.conditions import WARNING_REASONS
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.controllers.common.desired import common_state
from emberbox_operator.controllers.common.objects import has_data, is_arriving, is_rewinding, is_to_stop
from emberbox_operator.controllers.sandbox.run_policy import is_current
from emberbox_operator.runtime.errors import ReconcileError, StallError, WaitError
from emberbox_operator.runtime.keys import Key, key_of


class Volumes:
    def __init__(self, ctx: Context, sandbox: Sandbox, observed: ObservedSandbox | None) -> None:
        self.error: ReconcileError | None = None
        """Why the sandbox is not Ready. Its node is still told the rest."""
        self._ctx, self._sandbox, self._observed, self._key = ctx, sandbox, observed, key_of(sandbox)
        self._mounts = sorted(sandbox.spec.volumes or (), key=lambda each: each.name)
        self._unsaved = observed.unsaved_volumes if observed else {}

    async def tend(self, node: str) -> list[DesiredVolume] | None:
        for mount in self._mounts:
            await self._release_if_done(mount)
        try:
            await self._acquire()
        except ReconcileError as error:
            if not error.problem:
                raise
            self.error = self.error or error
        return [await self._desired(each, node) for each in self._mounts] or None

    def has_one_for_node_only(self) -> bool:
        volumes = (self._volume(each) for each in self._mounts)
        return any(each and each.spec.durability is Durability.NODE for each in volumes)

    async def must_be_saved(self) -> bool:
        """For a sandbox that is being deleted. Not if its data is lost, or nobody will read the volume."""
        sandbox, status = self._sandbox, self._sandbox.status
        volumes = (
            versions.watch(self._ctx, self._key, each.name) for each in self._mounts if not each.read_only
        )
        if not any(each and self._holder(each) and self._has_a_future(each) for each in volumes):
            return False
        if not has_data(sandbox) or not (node := status.node_name):
            return bool(status.parked)
        agent, uid = self._ctx.nodes.reachable(node), sandbox.metadata.uid
        is_missing = agent and not (agent.inventory.get(uid) or uid in agent.inventory.unreadable)
        is_lost = is_missing or await self._ctx.nodes.why_lost(node)
        return not is_lost or bool(status.parked) or status.holds(ConditionType.DURABLE)

    def _has_a_future(self, volume: SandboxVolume) -> bool:
        return not volume.metadata.deletion_timestamp or bool(
            versions.waiting_clone(self._ctx, self._key, volume)
        )

    async def _acquire(self) -> None:
        """All or none, and in order of name, so that two sandboxes never wait for each other."""
        sandbox, observed = self._sandbox, self._observed
        if sandbox.metadata.deletion_timestamp or (
            is_arriving(sandbox) and not (observed and observed.has_content)
        ):
            return
        wanted = (each for each in self._mounts if not is_to_stop(sandbox) or each.name in self._unsaved)
        lacking = [(each, self._available(each)) for each in wanted if not self._holder(self._volume(each))]
        for mount, volume in lacking:
            status = volume.status
            token = "read" if mount.read_only else secrets.token_hex(8)
            lease = self._unsaved.get(mount.name) or f"{status.version}-{token}"
            holder = Holder(name=self._key.name, uid=sandbox.metadata.uid, lease=lease)
            fields = {"readers": [*status.holders, holder]} if mount.read_only else {"writer": holder}
            await self._write(volume, **fields)

    def _available(self, mount: VolumeMount) -> SandboxVolume:
        name, volume = f"SandboxVolume {mount.name}", versions.watch(self._ctx, self._key, mount.name)
        if not volume or volume.metadata.deletion_timestamp:
            message = f"There is no {name} in this namespace. Create it, and this will go on by itself."
            raise WaitError(Reason.SOURCE_NOT_FOUND, message)
        status = volume.status
        if not status.size or status.holds(ConditionType.STALLED):
            ready = status.condition(ConditionType.READY)
            raise WaitError(
                Reason.VOLUME_NOT_READY, f"{name} is not Ready. {ready.message if ready else ''}".strip()
            )
        if status.holders and (status.writer or not mount.read_only or len(status.holders) >= READER_LIMIT):
            others = f" and {len(status.holders) - 1} more" if status.holders[1:] else ""
            message = (
                f"{name} is held by Sandbox {status.holders[0].name}{others}, until that stops or is deleted."
            )
            raise WaitError(Reason.VOLUME_IN_USE, message)
        if self._is_stale(volume):
            message = (
                f"It has writes to an earlier version of {name}, which has had another writer since. Fork the"
                " sandbox to get at them, and then delete it."
            )
            raise StallError(Reason.VOLUME_UNUSABLE, message)
        return volume

    def _is_stale(self, volume: SandboxVolume) -> bool:
        """Whether its writes were made to an earlier version, as after a recovery from an old pause."""
        lease, status = self._unsaved.get(volume.metadata.name), volume.status
        return bool(lease and status.checkpoint and not lease.startswith(f"{status.version}-"))

    async def _release_if_done(self, mount: VolumeMount) -> None:
        sandbox, observed = self._sandbox, self._observed
        if not (volume := self._volume(mount)) or not (holder := self._holder(volume)):
            return None
        if (
            not observed
            or is_rewinding(sandbox)
            or (sandbox.status.move and sandbox.status.move.is_under_way)
        ):
            return None
        is_unsaved = mount.name in self._unsaved
        if self._is_stale(volume):
            return await self._let_go(volume, holder)
        if holder.saving_to:
            # It has been recovered from a moment before that stop.
            if observed.phase is Phase.PAUSED or (
                observed.has_content and mount.name not in observed.volumes
            ):
                await self._write(volume, writer=holder.model_copy(update={"saving_to": None}))
                raise WaitError
            return await self._save(volume, holder.saving_to)
        is_at_rest = observed.phase is Phase.STOPPED or (
            sandbox.metadata.deletion_timestamp and not is_unsaved
        )
        if not (is_to_stop(sandbox) and is_current(sandbox, observed) and is_at_rest):
            return None
        if not is_unsaved:
            return await self._let_go(volume, holder)
        name = versions.name_of(volume, volume.status.version + 1, holder.lease)
        await self._write(volume, writer=holder.model_copy(update={"saving_to": name}))
        # The next reconcile makes the version. Its node would refuse that until this one has told it.
        return None

    async def _let_go(self, volume: SandboxVolume, holder: Holder) -> None:
        readers = [each for each in volume.status.readers or () if each != holder]
        await self._write(volume, writer=None, readers=readers or None)

    async def _save(self, volume: SandboxVolume, name: str) -> None:
        version = versions.find(self._ctx, self._key, volume, name)
        if version and has_data(version):
            await self._write(volume, writer=None, checkpoint=name, version=volume.status.version + 1)
            return
        if not version:
            await versions.create(self._ctx, volume, name, sandbox=self._key.name)
        ready = version and version.status.condition(ConditionType.READY)
        message = f"It is saving the volume {volume.metadata.name}."
        if ready and ready.reason in WARNING_REASONS:
            self.error = WaitError(Reason.VOLUME_NOT_READY, f"{message} {ready.message}")
        elif not self.error:
            is_deleted = self._sandbox.metadata.deletion_timestamp
            self.error = WaitError(Phase.TERMINATING if is_deleted else Phase.STOPPING, message)

    async def _desired(self, mount: VolumeMount, node: str) -> DesiredVolume:
        desired, volume = DesiredVolume(**dict(mount)), self._volume(mount)
        if not volume or not (holder := self._holder(volume)):
            return desired
        fields = {
            "lease": holder.lease,
            "is_releasing": bool(holder.saving_to),
            "is_empty": not volume.status.checkpoint,
            "size_mib": to_mib(volume.status.size or ""),
        }
        is_attached = self._observed and mount.name in self._observed.volumes
        if (name := volume.status.checkpoint) and not (is_attached or is_to_stop(self._sandbox)):
            if not (uid := await self._bring(volume, name, node)):
                return desired
            fields["checkpoint"] = uid
        return desired.model_copy(update=fields)

    async def _bring(self, volume: SandboxVolume, name: str, node: str) -> str | None:
        """Return the UID of the version's pin on that node. The agent waits while that is filled."""
        version = versions.find(self._ctx, self._key, volume, name)
        if version:
            parking.note_need(self._ctx, key_of(version), bool(version.status.parked))
        if not version or version.status.parked:
            why = "is on its way from the bucket" if version else f"has lost its Checkpoint {name}"
            self.error = WaitError(Reason.VOLUME_NOT_READY, f"SandboxVolume {volume.metadata.name} {why}.")
            return None
        await transit.ask_for_replica(self._ctx, common_state(version, Source()), node)
        return version.metadata.uid

    def _volume(self, mount: VolumeMount) -> SandboxVolume | None:
        body = self._ctx.cache.get(Key(Kind.VOLUME, self._key.namespace, mount.name))
        return SandboxVolume.model_validate(body) if body else None

    def _holder(self, volume: SandboxVolume | None) -> Holder | None:
        holders = volume.status.holders if volume else []
        return next((each for each in holders if each.uid == self._sandbox.metadata.uid), None)

    async def _write(self, volume: SandboxVolume, **fields: object) -> SandboxVolume:
        # After a conflict, that is what starts the next reconcile.
        self._ctx.cache.subscribe(self._key, to=key_of(volume))
        return await self._ctx.writer.set_status(volume, volume.status.model_copy(update=fields))
