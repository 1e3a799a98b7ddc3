"""Reconciles a Checkpoint. `converge` lists the steps."""

from collections.abc import Iterable
from datetime import UTC, datetime
from http import HTTPStatus

from emberbox_api.checkpoint import Checkpoint, Contents, Template
from emberbox_api.durability import Durability
from emberbox_api.durations import to_timedelta
from emberbox_api.kube import KubeError
from emberbox_api.sandbox import Sandbox
from emberbox_api.status import ConditionType, Reason
from emberbox_node.wire import Desired, Feature, ObservedCheckpoint, Source
from emberbox_operator.agents.connection import AgentConnection
from emberbox_operator.controllers.checkpoint import build, parking, replicas, status
from emberbox_operator.controllers.checkpoint.build import BuildFailedError
from emberbox_operator.controllers.common import source, transit, uploads, versions
from emberbox_operator.controllers.common.desired import common_state, source_of, warm_guests_of
from emberbox_operator.controllers.common.objects import (
    builder_key,
    durability_of,
    has_data,
    is_arriving,
    is_template,
    node_of,
    parse,
    twin_key,
)
from emberbox_operator.controllers.common.parking import PARKING, head_to_park_at, is_way_out
from emberbox_operator.controllers.common.placed import PlacedReconciler
from emberbox_operator.runtime.errors import StallError, WaitError
from emberbox_operator.runtime.events import Event
from emberbox_operator.runtime.index import owner_of
from emberbox_operator.runtime.keys import key_of
from emberbox_operator.scheduling.inventory import Inventory


class CheckpointReconciler(PlacedReconciler[Checkpoint, ObservedCheckpoint]):
    model = Checkpoint
    _arrival: Source | None = None

    async def converge(self) -> None:
        await self.apply_delete_after()
        await self.add_finalizer()
        await self.check_predecessor()
        await self.elect_home()
        await self.place(await parking.status_after_loss(self.ctx, self.obj))
        if self.obj.status.parked and not await self.unpark():
            return
        if (template := self.obj.spec.source.template) and not is_arriving(self.obj):
            await self.build(template)
        await self.leave_lost_node()
        if not self.seen.node:
            await self.schedule()
        agent = await self.connect_and_check()
        self._arrival = await self.arrive(agent)
        if not self._arrival:
            await self.follow_source(agent)
            self.resolve_source()
        await self.keep_inherited_credentials()
        if not self.is_dispatched(agent):
            self.require_features(agent, [Feature.TRAVEL] if self.obj.spec.contents is Contents.DISK else [])
            await self.dispatch(agent)
        if self.obj.point_cause and not has_data(self.obj) and (sandbox := source.key_of(self.obj)):
            # A rewind waits for this pin, which need not show in the status.
            self.ctx.queue.add(sandbox)
        self.bring_contexts(agent)
        await self.tend_replicas(agent)
        await self.tend_bucket(agent)

    async def outlasts_deletion(self) -> bool:
        name = self.obj.spec.volume
        volume = versions.watch(self.ctx, self.key, name) if name else None
        return bool(
            volume and not volume.metadata.deletion_timestamp and self.key.name in versions.needed(volume)
        )

    async def finalize(self) -> None:
        if is_template(self.obj):
            await self._delete_builder()
        await self.delete_from_node()
        self.delete_from_bucket()

    async def apply_delete_after(self) -> None:
        after, captured_at = self.obj.spec.delete_after, self.obj.status.captured_at
        due = captured_at + to_timedelta(after) if after and captured_at else None
        if due and due <= datetime.now(UTC):
            await self.delete_expired()
        self.ctx.queue.add_at(self.key, due)

    async def elect_home(self) -> None:
        """Make a replica the original if the node that has that is being drained, is away, or has lost it."""
        nodes = replicas.nodes_after_election(self.ctx, self.obj)
        await self.place(self.obj.status.model_copy(update={"nodes": nodes}))

    async def unpark(self) -> bool:
        """Give a parked Checkpoint a node, if it needs one. Return whether it has one."""
        if is_template(self.obj) and parking.is_beyond_the_bucket(self.ctx, self.obj):
            await self._start_over("its copy in the bucket is damaged")
        if not self.seen.node:
            await self.place(parking.status_with_copy(self.ctx, self.obj))
        if not self.seen.node:
            await parking.evict_copies(self.ctx, self.obj, await self.rest_in_bucket())
            if home := parking.next_home(self.ctx, self.obj):
                await self.place(self.obj.status.model_copy(update={"nodes": [home]}))
        return bool(self.seen.node)

    async def tend_bucket(self, agent: AgentConnection) -> None:
        """Have it uploaded, and park it if its node should then drop it."""
        seen, observed = self.seen, self.seen.observed
        if not observed or not observed.has_content:
            return
        seen.in_bucket = await uploads.tend(self.ctx, self.obj, agent, observed)
        is_stuck = (
            self.ctx.is_draining(node := agent.client.node)
            and seen.moving
            and seen.moving.reason == Reason.UNSCHEDULABLE
        )
        if (
            is_stuck
            and durability_of(self.obj) is not Durability.NODE
            and is_way_out(self.ctx, node, observed)
        ):
            seen.moving = PARKING
        is_durable = seen.in_bucket and seen.in_bucket.is_current
        if is_durable and (head := head_to_park_at(self.ctx, self.obj, observed, seen.moving is PARKING)):
            await self.leave_to_bucket(parking.parked(self.obj, head))

    async def leave_lost_node(self) -> None:
        """Go after a source that was recovered elsewhere before it could be captured."""
        node, key = self.seen.node, source.key_of(self.obj)
        if not (node and key) or has_data(self.obj) or is_arriving(self.obj) or is_template(self.obj):
            return
        body = self.ctx.watch(self.key, key)
        if body and node_of(parse(body)) != node and await self.ctx.nodes.why_lost(node):
            await self.place(self.obj.status.model_copy(update={"nodes": None}))

    async def follow_source(self, agent: AgentConnection) -> None:
        """Leave a node that the source has left before it could be captured."""
        observed, key = self.seen.observed, source.key_of(self.obj)
        if (observed and observed.has_content) or not key or not agent.inventory.can_travel:
            return
        body = self.ctx.watch(self.key, key)
        if not body or node_of(parse(body)) != self.seen.node:
            await agent.client.evict(self.uid, 0)
            await self.write_status(self.obj.status.model_copy(update={"nodes": None}))
            raise WaitError

    async def tend_replicas(self, agent: AgentConnection) -> None:
        if (original := self.seen.observed) and transit.is_sound(original) and self.obj.status.digests:
            others = replicas.Replicas(self.ctx, self.obj, agent.client.node, original)
            self.seen.replicas, self.seen.moving = others.nodes(), await others.tend()

    async def build(self, template: Template) -> None:
        """Return once the template has been captured, or its builder is ready to be captured."""
        self.ctx.cache.subscribe(self.key, to=builder_key(self.obj))
        builder = self._builder()
        if self.obj.status.build_failed and (stalled := self.obj.status.condition(ConditionType.STALLED)):
            await self._delete_builder()
            raise BuildFailedError(stalled.reason, stalled.message)
        if (twin := twin_key(self.obj)) and not self.obj.status.digests:
            body = self.ctx.watch(self.key, twin)
            if why := build.why_twin_is_unusable(self.obj, Checkpoint.model_validate(body) if body else None):
                await self._start_over(why)
        elif why := await self._why_rebuild(builder):
            await self._start_over(why)
        elif self.obj.status.digests:
            await self._delete_builder()
        elif builder:
            if node := node_of(builder):
                await self.write_status(self.obj.status.model_copy(update={"built_on": node}))
            build.require_built(self.obj, builder)
        else:
            await self._create_builder(template)

    async def schedule(self) -> None:
        """Write the source's node to the status, since a capture is made where the sandbox is."""
        self.resolve_source()
        self.seen.node = node_of(self.seen.parent) if self.seen.parent else None
        await self.update_status()

    async def update_status(self) -> None:
        await self.write_status(status.next_status(self.obj, self.seen, datetime.now(UTC)))

    def desired(self) -> Desired:
        spec = self.obj.spec
        fields = {
            "contents": spec.contents or Contents.FULL,
            "point": self.obj.point_cause,
            "volume": spec.volume,
            "warm": warm_guests_of(self.obj),
            "contexts": (spec.source.template and spec.source.template.contexts) or None,
        }
        return common_state(self.obj, self._arrival or source_of(self.seen.parent)).model_copy(update=fields)

    def find_in(self, inventory: Inventory) -> ObservedCheckpoint | None:
        return inventory.checkpoints.get(self.uid)

    def events(self, before: Checkpoint) -> Iterable[Event]:
        return source.copied_events(before, self.obj)

    def _builder(self) -> Sandbox | None:
        body = self.ctx.cache.get(builder_key(self.obj))
        if not body or owner_of(body) != self.obj.metadata.uid or "deletionTimestamp" in body["metadata"]:
            return None
        return Sandbox.model_validate(body)

    async def _create_builder(self, template: Template) -> None:
        key = builder_key(self.obj)
        if (taken := self.ctx.cache.get(key)) and "deletionTimestamp" not in taken["metadata"]:
            message = (
                f"Sandbox {key.name} has the name that this template's builder needs. Delete that Sandbox."
            )
            raise StallError(Reason.NAME_TAKEN, message)
        try:
            await self.ctx.writer.create(key, self.obj, build.builder_spec(template))
        except KubeError as error:
            if error.status == HTTPStatus.UNPROCESSABLE_ENTITY:
                raise BuildFailedError(Reason.REFUSED, f"Its builder was refused: {error}") from error
            raise
        raise build.building(self.obj)

    async def _delete_builder(self) -> None:
        if builder := self._builder():
            await self.ctx.writer.delete(key_of(builder), uid=builder.metadata.uid)

    async def _why_rebuild(self, builder: Sandbox | None) -> str | None:
        if not (node := self.seen.node or (builder and node_of(builder))):
            return None
        if why := await self.ctx.nodes.why_lost(node):
            return why
        if not self.obj.status.digests:
            return build.why_builder_is_lost(self.obj, builder)
        agent = self.ctx.nodes.reachable(node)
        if not agent or self.uid in agent.inventory.unreadable:
            return None
        return build.why_capture_is_unusable(node, self.find_in(agent.inventory))

    async def _start_over(self, why: str) -> None:
        """Delete what the last build left, and only then count a new one, which has another name and UID."""
        self.delete_from_bucket()
        await self._delete_builder()
        for node in {self.seen.node, *self.ctx.nodes.copies(self.uid)}:
            if agent := self.ctx.nodes.reachable(node):
                await agent.client.delete(self.uid)
        await self.write_status(status.status_for_rebuild(self.obj, why, datetime.now(UTC)))
        raise WaitError
