"""The steps that Sandboxes and Checkpoints share, since both are placed on a node and kept by its agent."""

from abc import abstractmethod
from typing import Generic, TypeVar, cast

from emberbox_api.kube import Json
from emberbox_api.names import FINALIZER
from emberbox_api.status import Reason
from emberbox_node.client import AgentCallError
from emberbox_node.wire import Desired, Feature
from emberbox_operator.agents.connection import AgentConnection
from emberbox_operator.controllers.common import objects, rollback, source
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.controllers.common.desired import has_reached_node, with_stamp
from emberbox_operator.controllers.common.objects import Placed, node_of, uid_on_node
from emberbox_operator.controllers.common.observation import Observation, Reported
from emberbox_operator.controllers.common.reconciler import Reconciler
from emberbox_operator.runtime.errors import ReconcileError, RetryError, StallError, WaitError
from emberbox_operator.runtime.keys import node_key
from emberbox_operator.scheduling.features import why_too_old
from emberbox_operator.scheduling.inventory import Inventory

P = TypeVar("P", bound=Placed)


class PlacedReconciler(Reconciler[P], Generic[P, Reported]):
    """Steps note what they learn in `seen`, or raise a ReconcileError. `update_status` comes last."""

    def __init__(self, ctx: Context, body: Json) -> None:
        super().__init__(ctx, body)
        self.uid = uid_on_node(self.obj)
        self.seen: Observation[Reported] = Observation(node_of(self.obj))

    @abstractmethod
    async def converge(self) -> None:
        """Take the steps that bring the object to its spec."""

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
        self.ctx.nodes.track(self.key, self.uid)
        try:
            if not self.obj.metadata.deletion_timestamp:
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
        if FINALIZER not in (finalizers := self.obj.metadata.finalizers):
            self.obj = await self.ctx.writer.set_finalizers(self.obj, [*finalizers, FINALIZER])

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
        """Stall if the node has a later version of the object than the API server has."""
        if not (observed := self.seen.observed):
            return
        if (status := rollback.next_status(self.obj, observed)) != self.obj.status:
            await self.write_status(status)
            raise WaitError
        if status.node_ahead:
            raise rollback.stall(self.obj, observed)

    def check_data_exists(self) -> None:
        """Stall if the node has lost the object's data, so that it is never replaced with a blank one."""
        if not self.seen.observed and objects.has_data(self.obj):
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
        parent = source.require_ready(self.obj, key, objects.parse(body) if body else None)
        if objects.is_template(parent) and (agent := self.ctx.nodes.connect(node_of(parent) or "")):
            source.require_restorable(key, agent.inventory.checkpoints.get(uid_on_node(parent)))
        self.seen.parent = parent

    def require_features(self, agent: AgentConnection, needs: list[Feature]) -> None:
        if why := why_too_old(needs, agent.inventory.features):
            raise WaitError(Reason.NODE_OUTDATED, f"{self.seen.node} is {why}. Upgrade that node agent.")

    def is_dispatched(self, agent: AgentConnection) -> bool:
        observed, keeps_stamps = self.seen.observed, Feature.STAMPS in agent.inventory.features
        return bool(observed and has_reached_node(self._request(agent), observed, keeps_stamps))

    async def dispatch(self, agent: AgentConnection) -> None:
        """Send the desired state, and end this reconcile. The agent's report starts the next."""
        await agent.send(self.obj.kind, self._request(agent))
        raise WaitError

    async def delete_expired(self) -> None:
        """Delete the object, unless its node shows that a restore of etcd has revived an old deadline."""
        if self.seen.node and await self.ctx.nodes.exists(self.seen.node):
            self.connect()
            await self.check_rollback()
        # By version, so that a new deadline that the cache has not seen yet saves the object.
        await self.ctx.writer.delete(self.key, resourceVersion=self.obj.metadata.resource_version)
        raise WaitError

    async def delete_from_node(self) -> None:
        """Have the agents delete the data, and wait until they have. A deleted Node is not waited for."""
        node = self.seen.node
        others = [self.ctx.nodes.agents[name] for name in self.ctx.nodes.copies(self.uid) if name != node]
        if not all([await agent.client.delete(self.uid) for agent in others]):
            raise WaitError
        for name in objects.other_nodes_of(self.obj):
            if name in self.ctx.nodes.known and not self.ctx.nodes.reachable(name):
                self.ctx.cache.subscribe(self.key, to=node_key(name))
                raise WaitError(Reason.NODE_UNREACHABLE, f"Cannot reach {name}, which has a copy.")
        if node and await self.ctx.nodes.exists(node) and not await self.connect().client.delete(self.uid):
            self._observe()
            await self.update_status()
            raise WaitError

    def _request(self, agent: AgentConnection) -> Desired:
        return with_stamp(self.desired(), self.obj, agent.inventory.features)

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
