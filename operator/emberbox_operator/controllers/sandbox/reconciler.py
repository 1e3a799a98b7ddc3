"""Reconciles a Sandbox. `converge` lists the steps."""

from collections.abc import Iterable
from datetime import UTC, datetime

from emberbox_api.checkpoint import Checkpoint, Template
from emberbox_api.names import Kind
from emberbox_api.sandbox import Sandbox
from emberbox_api.status import Reason
from emberbox_node.wire import Desired, ObservedSandbox
from emberbox_operator.agents.connection import AgentConnection
from emberbox_operator.controllers.common import source
from emberbox_operator.controllers.common.placed import PlacedReconciler
from emberbox_operator.controllers.sandbox import admission, run_policy, scheduling, secrets, status
from emberbox_operator.controllers.sandbox.desired import desired_state
from emberbox_operator.controllers.sandbox.run_policy import RunPolicy
from emberbox_operator.runtime.errors import WaitError
from emberbox_operator.runtime.events import Event
from emberbox_operator.runtime.keys import Key
from emberbox_operator.scheduling import features
from emberbox_operator.scheduling.inventory import Inventory


class SandboxReconciler(PlacedReconciler[Sandbox, ObservedSandbox]):
    model = Sandbox

    async def converge(self) -> None:
        if run_policy.is_due_for_deletion(self.obj, admission.watch_limits(self.ctx, self.obj), _now()):
            await self.delete_expired()
        await self.add_finalizer()
        if not self.seen.node:
            await self.schedule()
        agent = self.connect()
        await self.check_rollback()
        self.check_data_exists()
        self.resolve_source()
        if not self.is_dispatched(agent):
            await self.commit_admission()
            await self.dispatch(agent)
        await self.send_secrets(agent)
        self.check_agent_features(agent)

    async def finalize(self) -> None:
        await self.delete_from_node()
        self.ctx.quotas.release(self.key.namespace, self.uid)

    async def schedule(self) -> None:
        """Choose a node and write it to the status, so that an operator that dies cannot choose a second."""
        node = scheduling.node_that_has(self.ctx, self.obj)
        if not node:
            self.resolve_source()
            admission.check_quota(self.ctx, self.obj, self.seen.parent)
            node = scheduling.choose_node(self.ctx, self.obj, self.seen.parent)
        self.seen.node = node
        await self.update_status()

    async def commit_admission(self) -> None:
        """Write the status before the agent is told anything that a new operator could not derive again."""
        has_quota = admission.watch_limits(self.ctx, self.obj).has_quota
        if status.must_precede_dispatch(self.obj, self.seen, self._admit(), has_quota):
            await self.update_status()

    async def send_secrets(self, agent: AgentConnection) -> None:
        if (observed := self.seen.observed) and observed.needs:
            await agent.client.put_secrets(self.uid, await secrets.resolve(self.ctx.kube, self.obj, observed))

    def check_agent_features(self, agent: AgentConnection) -> None:
        """Say so if the sandbox runs under an agent that cannot enforce all of its rules."""
        observed = self.seen.observed
        if observed and observed.settled and observed.has_vm and observed.network:
            guest = self.obj.spec.model_copy(update={"network": observed.network})
            needs = features.needed(guest, self.ctx.nodes.addresses.public)
            if why := features.why_too_old(needs, agent.inventory.features):
                raise WaitError(Reason.NODE_OUTDATED, f"{self.seen.node} is {why}. Upgrade that node agent.")

    async def update_status(self) -> None:
        new = status.next_status(self.obj, self.seen, self._admit(), _now())
        if not status.can_be_deferred(self.obj.status, new):
            await self.write_status(new)

    def desired(self) -> Desired:
        return desired_state(self.obj, self.seen.parent, self._template())

    def find_in(self, inventory: Inventory) -> ObservedSandbox | None:
        return inventory.sandboxes.get(self.uid)

    def events(self, before: Sandbox) -> Iterable[Event]:
        return *source.copied_events(before, self.obj), *status.events(before, self.obj)

    def _admit(self) -> RunPolicy | None:
        """A sandbox that is being deleted, or whose node is ahead, keeps its deadline, hold and charges."""
        if self.obj.metadata.deletion_timestamp or self.obj.status.node_ahead:
            return None
        return admission.admit(self.ctx, self.obj, self.seen, _now())

    def _template(self) -> Template | None:
        """Return the template that this sandbox builds, if a Checkpoint owns it."""
        owner = self.obj.metadata.controller
        if not owner or owner.kind != Kind.CHECKPOINT:
            return None
        body = self.ctx.cache.get(Key(owner.kind, self.key.namespace, owner.name))
        if not body or body["metadata"]["uid"] != owner.uid:
            raise WaitError(Reason.SOURCE_NOT_FOUND, f"Checkpoint {owner.name}, which owns it, is gone.")
        return Checkpoint.model_validate(body).spec.source.template


def _now() -> datetime:
    return datetime.now(UTC)
