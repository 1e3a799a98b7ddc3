"""The steps that Sandboxes and Checkpoints share, since both are placed on a node and kept by its agent."""

from abc import abstractmethod
from typing import Generic, NoReturn, TypeVar, cast

from emberbox_api.kube import Json
from emberbox_api.names import FINALIZER
from emberbox_api.status import Reason, Status
from emberbox_node.client import AgentCallError
from emberbox_node.wire import Desired, Feature, Observed, Source, sandbox_id
from emberbox_operator.agents.connection import AgentConnection
from emberbox_operator.bucket.heads import Head
from emberbox_operator.controllers.common import (
    objects,
    parking,
    rollback,
    source,
    succession,
    uploads,
    vouchers,
)
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.controllers.common.desired import has_reached_node, original_of, with_stamp
from emberbox_operator.controllers.common.objects import Placed, node_of, uid_on_node
from emberbox_operator.controllers.common.observation import Observation, Reported
from emberbox_operator.controllers.common.reconciler import Reconciler
from emberbox_operator.runtime.errors import ReconcileError, RetryError, StallError, WaitError
from emberbox_operator.runtime.events import Event
from emberbox_operator.runtime.keys import BUCKET, node_key
from emberbox_operator.scheduling.features import why_too_old
from emberbox_operator.scheduling.inventory import Inventory

P = TypeVar("P", bound=Placed)


class PlacedReconciler(Reconciler[P], Generic[P, Reported]):
    """Steps note what they learn in `seen`, or raise a ReconcileError. `update_status` comes last."""

    def __init__(self, ctx: Context, body: Json) -> None:
        super().__init__(ctx, body)
        self.uid = uid_on_node(self.obj)
        self.seen: Observation[Reported] = Observation(node_of(self.obj))
        self._voucher: str | None = None

    @abstractmethod
    async def converge(self) -> None:
        """Take the steps that bring the object to its spec."""

    @abstractmethod
    async def outlasts_deletion(self) -> bool:
        """Whether a deleted object must go on as before for now, since a volume needs its data."""

    @abstractmethod
    async def finalize(self) -> None:
        """Take the steps that must come before the finalizer is removed."""

    @abstractmethod
    async def update_status(self) -> None:
        """Derive the status and its conditions from `seen`, and write them."""

    @abstractmethod
    def desired(self) -> Desired:
        """What the agent should be told."""

    @abstractmethod
    def find_in(self, inventory: Inventory) -> Reported | None:
        """What the agent last reported of this object."""

    async def run(self) -> None:
        if self.obj.status.id not in (None, sandbox_id(self.obj.metadata.uid)):
            # A backup tool has given it the status of the object that it was made from.
            await self.write_status(type(self.obj.status)())
            raise WaitError
        self.ctx.nodes.track(self.key, self.uid)
        try:
            if not self.obj.metadata.deletion_timestamp or await self.outlasts_deletion():
                await self.converge()
                await self.update_status()
            elif FINALIZER in (finalizers := self.obj.metadata.finalizers):
                await self.finalize()
                await self.ctx.writer.set_finalizers(self.obj, [f for f in finalizers if f != FINALIZER])
        except AgentCallError as error:
            await self._report(retry := RetryError(Reason.NODE_ERROR, str(error)))
            raise retry from error
        except ReconcileError as error:
            await self._report(error)
            raise

    async def add_finalizer(self) -> None:
        finalizers = self.obj.metadata.finalizers
        if FINALIZER not in finalizers and not self.obj.metadata.deletion_timestamp:
            self.obj = await self.ctx.writer.set_finalizers(self.obj, [*finalizers, FINALIZER])

    async def check_predecessor(self) -> None:
        """Stall if the object is new and its name has data already, unless it is to take that over."""
        await self.place(succession.next_status(self.ctx, self.obj))
        succession.take_over_head(self.ctx, self.obj)

    async def place(self, status: Status) -> None:
        """Write a status that may name another node, or none."""
        await self.write_status(status)
        if self.seen.node != node_of(self.obj):
            self.seen = Observation(node_of(self.obj))

    async def leave_to_bucket(self, parked: Status) -> NoReturn:
        """A copy that still waits for it sees this, and says so again."""
        self.ctx.needed_at.pop(self.key, None)
        await self.place(parked)
        raise WaitError

    async def rest_in_bucket(self) -> Head:
        """For a parked object that has no node. Return its head."""
        head = parking.required_head(self.ctx, self.obj)
        await self.check_rollback()
        uploads.refresh(parking.loaded_catalog(self.ctx, self.key), self.obj, head)
        self.seen.in_bucket = uploads.durable(head)
        return head

    async def arrive(self, agent: AgentConnection) -> Source | None:
        """Return where the agent is to get the object's data, unless that is its source or it has them."""
        observed = self.seen.observed
        if observed and observed.has_content:
            return None
        if not (self.obj.status.parked or (observed and observed.source.bucket)):
            predecessor = self.obj.status.recovered_from
            self.require_features(agent, [Feature.TRAVEL] if predecessor else [])
            return Source(predecessor=predecessor) if predecessor else None
        self.require_features(agent, [Feature.BUCKET])
        catalog = parking.loaded_catalog(self.ctx, self.key)
        # An older etcd may yet say that it is parked. The bucket must then know where it has gone.
        if not uploads.refresh(catalog, self.obj, parking.required_head(self.ctx, self.obj)):
            raise parking.waiting_for(catalog)
        if observed and observed.needs_ticket:
            await parking.send_ticket(self.ctx, self.obj, agent, observed)
        return Source(bucket=True)

    async def connect_and_check(self) -> AgentConnection:
        """Connect, and stall unless the node has what the status says that it has."""
        agent = self.connect()
        await self.check_rollback()
        self.check_data_exists()
        return agent

    def connect(self) -> AgentConnection:
        """Return the agent of the object's node, and note what it has reported of the object."""
        node = node_of(self.obj)
        assert node
        self.ctx.cache.subscribe(self.key, to=node_key(node))
        agent = self.ctx.nodes.connect(node)
        if not agent or agent.error:
            why = agent.error if agent else "there is no such Node, or it has no address"
            message = f"Cannot reach {node}: {why}. Nothing is started elsewhere."
            raise WaitError(Reason.NODE_UNREACHABLE, message)
        if not agent.up:
            raise WaitError
        if unreadable := agent.inventory.unreadable.get(self.uid):
            raise StallError(Reason.RECORD_UNREADABLE, f"On {node}, {unreadable.message}")
        self._observe()
        return agent

    async def check_rollback(self) -> None:
        """Stall if the node, or else the bucket, has a later version of the object than the API server."""
        observed: Observed | Head | None = self.seen.observed
        if not observed and objects.has_data(self.obj):
            observed = parking.head_if_any(self.ctx, self.obj)
        if not observed:
            return
        if (status := rollback.next_status(self.obj, observed)) != self.obj.status:
            await self.write_status(status)
            raise WaitError
        if status.node_ahead:
            raise rollback.stall(self.obj, observed)

    def check_data_exists(self) -> None:
        """Stall if the node has lost the object's data, so that it is never replaced with a blank one."""
        if not self.seen.observed and objects.has_data(self.obj) and not self.obj.status.parked:
            kind = self.obj.kind
            raise StallError(
                Reason.VM_LOST,
                f"{kind} {self.key.name}'s data is missing on {self.seen.node}."
                f" Restore the node agent's data directory, or delete the {kind}.",
            )

    def resolve_source(self) -> None:
        """Note the object that this one is copied from, for as long as the agent has not made the copy."""
        if (self.seen.observed and self.seen.observed.has_content) or not (key := source.key_of(self.obj)):
            return
        body = self.ctx.watch(self.key, key)
        if body:
            parking.note_need(self.ctx, key, "parked" in body["status"])
        parent = source.require_ready(self.obj, key, objects.parse(body) if body else None)
        if objects.is_template(parent) and (agent := self.ctx.nodes.connect(node_of(parent) or "")):
            source.require_restorable(key, agent.inventory.checkpoints.get(uid_on_node(parent)))
        self.seen.parent = parent

    async def keep_inherited_credentials(self) -> None:
        """Have the node keep them, and take them from there if the status has lost them."""
        predecessors = self.ctx.nodes.copies(self.obj.status.recovered_from or "").values()
        kept = (each.voucher for each in (self.seen.observed, *predecessors) if each and each.voucher)
        self._voucher, credentials = next(kept, None), vouchers.inherited(self.obj)
        if bool(credentials) == bool(self._voucher):
            return
        authority = await self.ctx.authorities.of(self.key.namespace)
        if credentials:
            self._voucher = vouchers.issue(authority, self.obj, credentials)
        elif credentials := vouchers.redeem(authority, self.obj, self._voucher or ""):
            await self.update_status()
            await self.write_status(vouchers.status_with(self.obj, credentials))
        else:
            self._voucher = None
            message = "The credentials that it had inherited were lost with the Secret emberbox-broker."
            self.ctx.events.record(self.obj, Event("Warning", Reason.CREDENTIAL_UNUSABLE, message))

    def bring_contexts(self, agent: AgentConnection) -> None:
        if (observed := self.seen.observed) and observed.lacks_contexts:
            self.ctx.contexts.bring(self.ctx.nodes, agent.client.node, self.desired())

    def require_features(self, agent: AgentConnection, needs: list[Feature]) -> None:
        if why := why_too_old(needs, agent.inventory.features):
            raise WaitError(Reason.NODE_OUTDATED, f"{self.seen.node} is {why}. Upgrade that node agent.")

    def is_dispatched(self, agent: AgentConnection) -> bool:
        observed, keeps_stamps = self.seen.observed, Feature.STAMPS in agent.inventory.features
        return bool(observed and has_reached_node(self._request(agent), observed, keeps_stamps))

    async def dispatch(self, agent: AgentConnection) -> None:
        """Send the desired state, and end this reconcile. The agent's report starts the next."""
        await agent.send(
            self.obj.kind, self._request(agent).model_copy(update={"original": original_of(self.obj)})
        )
        raise WaitError

    async def delete_expired(self) -> None:
        """Delete the object, unless its node shows that a restore of etcd has revived an old deadline."""
        if self.seen.node and not await self.ctx.nodes.why_lost(self.seen.node):
            self.connect()
        await self.check_rollback()
        # By version, so that a new deadline that the cache has not seen yet saves the object.
        await self.ctx.writer.delete(self.key, resourceVersion=self.obj.metadata.resource_version)
        raise WaitError

    async def delete_from_node(self) -> None:
        """Have the agents delete the data, and wait until they have. A lost node is not waited for."""
        node = self.seen.node
        others = [self.ctx.nodes.agents[name] for name in self.ctx.nodes.copies(self.uid) if name != node]
        if not all([await agent.client.delete(self.uid) for agent in others]):
            raise WaitError
        for name in objects.other_nodes_of(self.obj):
            if not self.ctx.nodes.reachable(name) and not await self.ctx.nodes.why_lost(name):
                self.ctx.cache.subscribe(self.key, to=node_key(name))
                raise WaitError(Reason.NODE_UNREACHABLE, f"Cannot reach {name}, which has a copy.")
        if (
            node
            and not await self.ctx.nodes.why_lost(node)
            and not await self.connect().client.delete(self.uid)
        ):
            self._observe()
            await self.update_status()
            raise WaitError

    def delete_from_bucket(self) -> None:
        """Wait until the bucket has the tombstone, or the data would come back as an orphan."""
        catalog = self.ctx.catalog
        if (
            catalog
            and not catalog.forget(self.key, self.uid)
            and (catalog.is_loaded or self.obj.status.durable_at)
        ):
            self.ctx.cache.subscribe(self.key, to=BUCKET)
            raise parking.waiting_for(catalog)

    def _request(self, agent: AgentConnection) -> Desired:
        desired = self.desired().model_copy(update={"voucher": self._voucher})
        return with_stamp(desired, self.obj, agent.inventory.features)

    def _observe(self, error: ReconcileError | None = None) -> None:
        agent = self.ctx.nodes.reachable(node := node_of(self.obj))
        observed = self.find_in(agent.inventory) if agent else None
        self.seen = Observation(node, observed, error=error, moving=self.seen.moving)

    async def _report(self, error: ReconcileError) -> None:
        """Put an error into the conditions, unless the spec has changed while the step ran."""
        if not error.problem or not (body := self.ctx.cache.get(self.key)):
            return
        latest = cast(P, objects.parse(body))
        if uid_on_node(latest) == self.uid and latest.metadata.generation == self.obj.metadata.generation:
            self.obj = latest
            self._observe(error)
            await self.update_status()
