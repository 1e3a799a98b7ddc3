"""Reconciles a Sandbox. `converge` lists the steps."""

from collections.abc import Iterable
from contextlib import nullcontext, suppress
from datetime import UTC, datetime

from emberbox_api.checkpoint import Contents
from emberbox_api.durability import Durability
from emberbox_api.sandbox import Sandbox
from emberbox_api.status import ConditionType
from emberbox_node.wire import Desired, DesiredVolume, Feature, InspectionAnswer, ObservedSandbox, Source
from emberbox_operator.agents.connection import AgentConnection
from emberbox_operator.controllers.common import source, uploads
from emberbox_operator.controllers.common.objects import (
    epoch_of,
    has_data,
    is_leaving,
    is_rewinding,
    starts_from_point,
)
from emberbox_operator.controllers.common.parking import PARKING, head_to_park_at, must_return
from emberbox_operator.controllers.common.placed import PlacedReconciler
from emberbox_operator.controllers.sandbox import (
    admission,
    branch,
    building,
    credentials,
    epochs,
    fetching,
    history,
    moving,
    parking,
    rewind_plan,
    rewinding,
    run_policy,
    scheduling,
    secrets,
    status,
)
from emberbox_operator.controllers.sandbox.desired import desired_state
from emberbox_operator.controllers.sandbox.run_policy import RunPolicy
from emberbox_operator.controllers.sandbox.volumes import Volumes
from emberbox_operator.runtime.errors import ReconcileError, RetryError, WaitError
from emberbox_operator.runtime.events import Event
from emberbox_operator.scheduling import features
from emberbox_operator.scheduling.inventory import Inventory


class SandboxReconciler(PlacedReconciler[Sandbox, ObservedSandbox]):
    model = Sandbox
    _source = Source()
    """What the agent is to copy, until it has."""
    _authority: str | None = None
    """The broker's certificate, if the guest needs it."""
    _volumes: list[DesiredVolume] | None = None

    async def converge(self) -> None:
        # First, so that nothing else that stalls the sandbox can put off a revocation.
        unusable_credential = await self.bind_credentials()
        await self.apply_deadline()
        await self.add_finalizer()
        await self.admit_post_mortem()
        await self.write_status(rewind_plan.with_request(self.obj))
        await self.check_predecessor()
        await self.locate()
        if not self.seen.node and not await self.schedule():
            return
        await self.connect_and_check()
        agent = await self.move()
        self.seen.in_bucket = await uploads.tend(self.ctx, self.obj, agent, self.seen.observed)
        if not is_leaving(self.obj):
            await self.fetch_source(agent)
        await self.prepare_credentials()
        await self.rewind(agent)
        volumes = Volumes(self.ctx, self.obj, self.seen.observed)
        self._volumes = await volumes.tend(agent.client.node)
        if volumes.has_one_for_node_only():
            # Each capture of a sandbox has its volumes.
            await self.write_status(
                self.obj.status.model_copy(update={"inherited_durability": Durability.NODE})
            )
        if not self.is_dispatched(agent):
            if built := building.checkpoint_of(self.ctx, self.obj):
                needs = features.needed_to_build(built.spec.source.template)
                self.require_features(
                    agent, needs + [Feature.TRAVEL] * (built.spec.contents is Contents.DISK)
                )
            await self.commit_admission()
            await self.dispatch(agent)
        self.bring_contexts(agent)
        await self.send_secrets(agent)
        await history.tend(self.ctx, self.obj, self.seen.observed)
        if volumes.error:
            raise volumes.error
        self.check_agent_features(agent)
        self.check_credentials(unusable_credential)
        await self.park()

    async def outlasts_deletion(self) -> bool:
        return await Volumes(self.ctx, self.obj, None).must_be_saved()

    async def finalize(self) -> None:
        self.ctx.move_turns.release(self.key)
        await self.delete_from_node()
        self.ctx.quotas.release(self.key.namespace, self.uid)
        self.delete_from_bucket()

    async def apply_deadline(self) -> None:
        is_due = run_policy.is_due_for_deletion(self.obj, admission.watch_limits(self.ctx, self.obj), _now())
        if is_due and not self.obj.metadata.deletion_timestamp:
            await self.delete_expired()

    async def bind_credentials(self) -> ReconcileError | None:
        agent = self.ctx.nodes.reachable(self.seen.node)
        observed = self.find_in(agent.inventory) if agent else None
        if not (agent and observed and observed.has_vm and (self.obj.credentials or observed.bindings)):
            return None
        if Feature.CREDENTIALS in agent.inventory.features:
            return await credentials.bind(self.ctx, self.obj, agent, observed)
        return None

    async def admit_post_mortem(self) -> None:
        """Early, since a sandbox that is stalled is the likeliest to be read. The status has it first."""
        agent = self.ctx.nodes.reachable(self.seen.node)
        if self.seen.node and not agent:
            return
        observed = self.find_in(agent.inventory) if agent else None
        wanted = observed.inspection if observed else None
        charged, refusal = admission.admit_post_mortem(self.ctx, self.obj, wanted)
        await self.write_status(self.obj.status.model_copy(update={"post_mortem": charged}))
        if agent and wanted and not wanted.is_admitted:
            await agent.client.answer_inspection(self.uid, InspectionAnswer(id=wanted.id, refusal=refusal))

    async def prepare_credentials(self) -> None:
        """A new sandbox waits for its Secrets. A template gets the authority for its copies' sake."""
        await self.keep_inherited_credentials()
        if self.obj.credentials or building.checkpoint_of(self.ctx, self.obj):
            # One that has its data can come to rest without it, and `bind_credentials` reports the cause.
            with suppress(RetryError) if has_data(self.obj) else nullcontext():
                self._authority = (await self.ctx.authorities.of(self.key.namespace)).certificate
        is_new = self.obj.credentials and not (self.seen.observed or self.obj.status.parked)
        if is_new and (error := (await credentials.resolve(self.ctx, self.obj, is_fresh=True)).error):
            raise error

    async def locate(self) -> None:
        """Correct the status if the sandbox is elsewhere than it says, or if its node is lost."""
        await self.place(epochs.latest_epoch(self.ctx, self.obj))
        await self.place(parking.status_by_head(self.ctx, self.obj, _now()))
        await self.place(await parking.status_after_loss(self.ctx, self.obj, _now()))
        await self.place(parking.status_while_parked(self.ctx, self.obj, _now()))
        if starts_from_point(self.obj):
            agent, points = self.ctx.nodes.reachable(self.seen.node), history.points_of(self.ctx, self.obj)
            observed = self.find_in(agent.inventory) if agent else None
            known = branch.with_origin(self.ctx, self.obj, points)
            await self.write_status(rewind_plan.with_older_point(self.obj, observed, known))

    async def schedule(self) -> bool:
        """Choose a node and write it to the status, so that an operator that dies cannot choose a second.

        Return False for a parked sandbox that needs none."""
        if self.obj.status.epoch:
            self.ctx.move_turns.release(self.key)
            await epochs.remove_stale_copies(self.ctx, self.obj, None)
        if self.obj.status.parked:
            return await self.unpark()
        node = scheduling.node_that_has(self.ctx, self.obj)
        if not node:
            self.resolve_source()
            admission.check_quota(self.ctx, self.obj, self.seen.parent)
            node = scheduling.choose_node(self.ctx, self.obj, self.seen.parent)
        self.seen.node = node
        await self.update_status()
        await self.place(epochs.latest_epoch(self.ctx, self.obj))
        return True

    async def unpark(self) -> bool:
        await self.rest_in_bucket()
        policy = self._admit()
        if parking.can_stay_parked(self.obj, policy.hold if policy else None) and not must_return(
            self.ctx, self.obj
        ):
            return False
        self.seen.node = scheduling.choose_for_parked(self.ctx, self.obj)
        placed = status.next_status(self.obj, self.seen, self._admit(), _now())
        await self.write_status(placed.model_copy(update={"epoch": epoch_of(self.obj) + 1}))
        return True

    async def park(self) -> None:
        """Take the sandbox from a node that should drop it, once the bucket has all that it has."""
        seen, is_drained, move = self.seen, self.seen.moving is PARKING, self.obj.status.move
        if not (observed := seen.observed) or (move and move.is_under_way) or is_rewinding(self.obj):
            return
        if is_drained and not observed.has_content:
            await self.place(parking.unassigned(self.obj, _now()))
            raise WaitError
        is_durable = seen.in_bucket and seen.in_bucket.is_current
        if is_durable and (head := head_to_park_at(self.ctx, self.obj, observed, is_drained)):
            await self.update_status()
            await self.leave_to_bucket(parking.parked(self.obj, head, _now()))

    async def move(self) -> AgentConnection:
        """Take a move as far as it can go now. Return the agent of the node that has the sandbox then."""
        while True:
            agent = self.connect()
            new = await moving.Mover(self.ctx, self.obj, self.seen, _now()).next_status()
            if new == self.obj.status:
                await epochs.remove_stale_copies(self.ctx, self.obj, self.seen.observed)
                return agent
            if new.move and not new.move.is_under_way:
                # Requests are held until the move ends, so its end must come with the phase that follows.
                self.seen.moving = None
                new = status.next_status(
                    self.obj.model_copy(update={"status": new}), self.seen, self._admit(), _now()
                )
            # Each step is stored before any node hears of it, so that another operator can go on from there.
            await self.write_status(new)

    async def rewind(self, agent: AgentConnection) -> None:
        """Take a rewind as far as it can go now. Each step is stored before the node hears of it."""
        while (
            new := await rewinding.next_status(self.ctx, self.obj, agent, self.seen.observed)
        ) != self.obj.status:
            await self.write_status(new)

    async def fetch_source(self, agent: AgentConnection) -> None:
        if arrival := await self.arrive(agent):
            self._source = arrival
            return
        self.resolve_source()
        if parent := self.seen.parent:
            self._source = await fetching.bring_source(self.ctx, self.obj, parent, agent.client.node)

    async def commit_admission(self) -> None:
        """Write the status before the agent is told anything that a new operator could not derive again."""
        seen = self.seen
        is_durable = (
            seen.in_bucket.is_current if seen.in_bucket else self.obj.status.holds(ConditionType.DURABLE)
        )
        if is_durable and seen.observed and seen.observed.has_content:
            seen.in_bucket = uploads.changing(self.obj.status.durable_at)
        has_quota = admission.watch_limits(self.ctx, self.obj).has_quota
        if status.must_precede_dispatch(self.obj, self.seen, self._admit(), has_quota):
            await self.update_status()

    async def send_secrets(self, agent: AgentConnection) -> None:
        if (observed := self.seen.observed) and observed.needs:
            template = building.template_of(self.ctx, self.obj)
            values = await secrets.resolve(self.ctx.kube, self.obj, template, observed)
            await agent.client.put_secrets(self.uid, values)

    def check_agent_features(self, agent: AgentConnection) -> None:
        """Say so if the sandbox runs under an agent that cannot enforce all of its rules."""
        observed = self.seen.observed
        if observed and observed.settled and observed.has_vm and observed.network:
            guest = self.obj.spec.model_copy(
                update={"network": observed.network, "credentials": self.obj.credentials}
            )
            self.require_features(agent, features.needed(guest, self.ctx.nodes.addresses.public))

    def check_credentials(self, unusable: ReconcileError | None) -> None:
        """A running sandbox is Ready only once its node has reported that it has the values."""
        observed = self.seen.observed
        is_running = self.obj.credentials and observed and observed.settled and observed.has_vm
        if observed and is_running and (unusable or not observed.bindings):
            raise unusable or WaitError

    async def update_status(self) -> None:
        points = history.points_of(self.ctx, self.obj)
        self.seen.notice = history.why_behind(points)
        new = status.next_status(self.obj, self.seen, self._admit(), _now())
        new = new.model_copy(update={"history": history.listed(points)})
        if not status.can_be_deferred(self.obj.status, new):
            await self.write_status(new)

    def desired(self) -> Desired:
        built = building.checkpoint_of(self.ctx, self.obj)
        fields = building.desired_fields(self.ctx, self.obj, built)
        is_capped = admission.watch_limits(self.ctx, self.obj).caps_vms or None
        return desired_state(self.obj, self._source, built).model_copy(
            update=fields | {"authority": self._authority, "volumes": self._volumes, "is_capped": is_capped}
        )

    def find_in(self, inventory: Inventory) -> ObservedSandbox | None:
        return inventory.sandboxes.get(self.uid)

    def events(self, before: Sandbox) -> Iterable[Event]:
        return (
            *source.copied_events(before, self.obj),
            *status.events(before, self.obj),
            *moving.events(before, self.obj),
        )

    def _admit(self) -> RunPolicy | None:
        """A sandbox that is being deleted, or whose node is ahead, keeps its deadline, hold and charges."""
        if self.obj.metadata.deletion_timestamp or self.obj.status.node_ahead:
            return None
        return admission.admit(self.ctx, self.obj, self.seen, _now())


def _now() -> datetime:
    return datetime.now(UTC)
