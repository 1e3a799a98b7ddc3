"""Reconciling a Sandbox or a Checkpoint, from its present state and never from an event."""

from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime

from emberbox_api.checkpoint import Checkpoint
from emberbox_api.durations import to_timedelta
from emberbox_api.kube import Kube
from emberbox_api.names import FINALIZER, SOURCE_UID_ANNOTATION
from emberbox_api.sandbox import Phase, Sandbox, SandboxStatus
from emberbox_api.status import ConditionType, Reason
from emberbox_node.client import AgentCallError
from emberbox_node.wire import Desired, Feature, ObservedCheckpoint, ObservedSandbox, Problem
from emberbox_operator import objects
from emberbox_operator.agents.connection import Link
from emberbox_operator.agents.registry import Fleet
from emberbox_operator.controllers import rollback
from emberbox_operator.controllers.checkpoint.build import Templates
from emberbox_operator.controllers.sandbox import secrets
from emberbox_operator.controllers.sandbox.run_policy import Terms, Warden
from emberbox_operator.controllers.sandbox.status import Findings, next_status
from emberbox_operator.objects import Object, is_template, key_of, node_of, resident_id
from emberbox_operator.runtime.cache import View, node_key
from emberbox_operator.runtime.errors import BlockedError, BuildFailedError, SupersededError
from emberbox_operator.runtime.index import Key
from emberbox_operator.runtime.writer import Writer


class Reconciler:
    def __init__(
        self,
        kube: Kube,
        view: View,
        fleet: Fleet,
        writer: Writer,
        warden: Warden,
        remind: Callable[[Key, datetime | None], None],
    ) -> None:
        self._kube = kube
        self._view = view
        self._fleet = fleet
        self._writer = writer
        self._warden = warden
        self._remind = remind
        self._templates = Templates(view, fleet, writer)

    async def reconcile(self, obj: Object) -> None:
        self._fleet.track(key_of(obj), resident_id(obj))
        try:
            if obj.metadata.deletion_timestamp:
                await self._finalize(obj)
            elif self._is_due_for_deletion(obj):
                await self._delete_expired(obj)
            else:
                await self._advance(obj)
        except BlockedError as blocked:
            await self._explain(obj, blocked.problem, isinstance(blocked, BuildFailedError))
        except secrets.UnresolvedError as error:
            await self._explain(obj, error.problem)
            raise
        except AgentCallError as error:
            await self._explain(obj, Problem(reason=Reason.NODE_ERROR, message=str(error)))
            raise

    async def _advance(self, obj: Object) -> None:
        if FINALIZER not in obj.metadata.finalizers:
            obj = await self._writer.set_finalizers(obj, [*obj.metadata.finalizers, FINALIZER])
        if is_template(obj):
            await self._templates.advance(obj)
        if not node_of(obj):
            # Committed first, so that an operator that dies now cannot place it a second time.
            obj = await self._write_status(obj, self._place(obj))
        link = self._link(obj)
        await self._require_node_not_ahead(obj, link)
        observed = link.observed.get(resident_id(obj))
        if not observed and objects.has_had_content(obj):
            message = f"{link.agent.node} has no trace of it. Put that node's store back, or delete this."
            raise BlockedError(Reason.VM_LOST, message, stalled=True)

        needs_source = not (observed and observed.has_content)
        found = Findings(node_of(obj), self._parent(obj) if needs_source else None, observed)
        keeps_stamps = Feature.STAMPS in link.features
        if not observed or not objects.has_reached_node(self._desired(obj, found), observed, keeps_stamps):
            await self._dispatch(obj, found, link)
            return
        if isinstance(obj, Sandbox) and isinstance(observed, ObservedSandbox):
            if observed.needs:
                await link.agent.give(obj.metadata.uid, await secrets.resolve(self._kube, obj, observed))
            found = replace(found, obstacle=self._why_outdated(link, observed))
        await self._write_status(obj, found)

    async def _dispatch(self, obj: Object, found: Findings, link: Link) -> None:
        if isinstance(obj, Sandbox) and self._must_commit_first(obj, found):
            obj = await self._write_status(obj, found)
        await link.send(obj.kind, self._desired(obj, found))

    async def _require_node_not_ahead(self, obj: Object, link: Link) -> None:
        if not (observed := link.observed.get(resident_id(obj))):
            return
        if (status := rollback.next_status(obj, observed)) != obj.status:
            await self._writer.set_status(obj, status)
            raise SupersededError
        if status.node_ahead:
            raise rollback.stall(obj, observed)

    def _why_outdated(self, link: Link, observed: ObservedSandbox) -> Problem | None:
        if not (observed.settled and observed.has_vm and observed.network):
            return None
        if not (why := self._fleet.why_too_old(link, observed.network.egress)):
            return None
        return Problem(
            reason=Reason.NODE_OUTDATED, message=f"{link.agent.node} is {why}. Upgrade that agent."
        )

    async def _delete_expired(self, obj: Object) -> None:
        """Only the node can show that the deadline is not one that a restore of etcd has brought back."""
        if (node := node_of(obj)) and await self._fleet.exists(node):
            await self._require_node_not_ahead(obj, self._link(obj))
        # By version, so that a new deadline that we have not seen yet saves it.
        await self._writer.delete(key_of(obj), resourceVersion=obj.metadata.resource_version)

    async def _finalize(self, obj: Object) -> None:
        if FINALIZER not in obj.metadata.finalizers:
            return
        if is_template(obj):
            await self._templates.remove_builder(obj)
        node = node_of(obj)
        if node and await self._fleet.exists(node):
            link = self._link(obj)
            if not await link.agent.delete(resident_id(obj)):
                await self._write_status(obj, Findings(node, observed=link.observed.get(resident_id(obj))))
                return
        self._warden.release(obj.metadata.namespace, obj.metadata.uid)
        await self._writer.set_finalizers(
            obj, [name for name in obj.metadata.finalizers if name != FINALIZER]
        )

    def _is_due_for_deletion(self, obj: Object) -> bool:
        if isinstance(obj, Sandbox):
            return self._warden.is_due_for_deletion(obj)
        after, captured_at = obj.spec.delete_after, obj.status.captured_at
        due = captured_at + to_timedelta(after) if after and captured_at else None
        if due and due <= datetime.now(UTC):
            return True
        self._remind(key_of(obj), due)
        return False

    def _place(self, obj: Object) -> Findings:
        if isinstance(obj, Sandbox) and (holder := self._fleet.holder(obj)):
            return Findings(holder)
        parent = self._parent(obj)
        if not isinstance(obj, Sandbox):
            return Findings(node_of(parent) if parent else None, parent)
        why = None if parent else self._warden.why_over_cap(obj)
        if why := why or self._warden.why_no_disk(obj, parent.status.resources if parent else None):
            raise BlockedError(Reason.QUOTA_EXCEEDED, why)
        if not parent:
            return Findings(self._fleet.place(obj))
        if node := node_of(parent):
            inherited, own = objects.lineage_from(parent).egress, obj.spec.network and obj.spec.network.egress
            self._fleet.require_open(node, obj, own.resolved(inherited) if own else inherited)
        return Findings(node, parent)

    def _parent(self, obj: Object) -> Object | None:
        if not (key := objects.source_key(obj)):
            return None
        self._view.depend(key_of(obj), on=key)
        body = self._view.get(key)
        if not body or (parent := objects.parse(body)).metadata.deletion_timestamp:
            message = f"There is no {key.kind} {key.name} in this namespace. This goes on once there is."
            raise BlockedError(Reason.SOURCE_NOT_FOUND, message)
        if obj.metadata.annotations.get(SOURCE_UID_ANNOTATION) not in (None, parent.metadata.uid):
            message = (
                f"{key.kind} {key.name} was deleted, and another has its name."
                f" To copy that one, remove the annotation {SOURCE_UID_ANNOTATION}."
            )
            raise BlockedError(Reason.SOURCE_NOT_FOUND, message)
        if not objects.can_be_copied(parent):
            needed = "Running or Paused" if isinstance(parent, Sandbox) else "Ready"
            message = (
                f"{key.kind} {key.name} is {parent.status.phase or 'new'}. This goes on once it is {needed}."
            )
            raise BlockedError(Reason.SOURCE_NOT_READY, message, parent.status.holds(ConditionType.STALLED))
        if objects.has_network_pending(parent):
            raise BlockedError(Reason.SOURCE_NOT_READY, f"Sandbox {key.name} is changing its network rules.")
        if is_template(parent) and self._no_longer_fits(parent):
            raise BlockedError(Reason.SOURCE_NOT_READY, f"Checkpoint {key.name} is about to be built again.")
        if node_of(obj) not in (None, node_of(parent)):
            message = f"{key.kind} {key.name} is now on another node. Delete this object and apply it again."
            raise BlockedError(Reason.SOURCE_ON_OTHER_NODE, message, stalled=True)
        return parent

    def _no_longer_fits(self, template: Checkpoint) -> bool:
        link = self._fleet.link(node_of(template) or "")
        held = link.observed.get(resident_id(template)) if link else None
        return isinstance(held, ObservedCheckpoint) and bool(held.differences)

    def _link(self, obj: Object) -> Link:
        node = node_of(obj)
        assert node
        self._view.depend(key_of(obj), on=node_key(node))
        link = self._fleet.link(node)
        if not link or link.error:
            why = link.error if link else "there is no such Node, or it has no address"
            raise BlockedError(
                Reason.NODE_UNREACHABLE, f"Cannot reach {node}: {why}. Nothing is started elsewhere."
            )
        if not link.up:
            raise SupersededError
        if unreadable := link.unreadable.get(resident_id(obj)):
            raise BlockedError(Reason.RECORD_UNREADABLE, f"On {node}, {unreadable.message}", stalled=True)
        return link

    def _desired(self, obj: Object, found: Findings) -> Desired:
        template = self._templates.built_by(obj) if isinstance(obj, Sandbox) else None
        return objects.desired_state(obj, found.parent, template)

    def _must_commit_first(self, sandbox: Sandbox, found: Findings) -> bool:
        """What the node is told comes from the status, and a charge must outlast this operator."""
        if self._terms(sandbox, found).differ_from_status(sandbox):
            return True
        if found.lineage(sandbox) != sandbox.status.lineage:
            return True
        is_unseen = sandbox.status.observed_generation != sandbox.metadata.generation
        return is_unseen and self._warden.limits(sandbox).has_caps

    def _terms(self, sandbox: Sandbox, found: Findings) -> Terms:
        observed = found.observed if isinstance(found.observed, ObservedSandbox) else None
        return self._warden.review(sandbox, found.node, observed, found.resources(sandbox))

    async def _explain(self, began_with: Object, obstacle: Problem, is_final: bool = False) -> None:
        if not (body := self._view.get(key_of(began_with))):
            return
        obj = objects.parse(body)
        if (resident_id(obj), obj.metadata.generation) != (
            resident_id(began_with),
            began_with.metadata.generation,
        ):
            return
        node = node_of(obj)
        link = self._fleet.link(node) if node else None
        observed = link.observed.get(resident_id(obj)) if link and link.up else None
        await self._write_status(obj, Findings(node, None, observed, obstacle, build_failed=is_final))

    async def _write_status(self, obj: Object, found: Findings) -> Object:
        if isinstance(obj, Sandbox) and not obj.metadata.deletion_timestamp and not obj.status.node_ahead:
            found = replace(found, terms=self._terms(obj, found))
        status = next_status(obj, found, datetime.now(UTC))
        if isinstance(obj, Sandbox) and isinstance(status, SandboxStatus) and _can_wait(obj.status, status):
            return obj
        return await self._writer.set_status(obj, status)


def _can_wait(before: SandboxStatus, after: SandboxStatus) -> bool:
    """What is learnt halfway through a creation can go into the write at its end."""
    urgent = ("conditions", "expires_at", "deadline", "hold_changes", "lineage")
    return before.phase is Phase.CREATING and all(
        getattr(before, each) == getattr(after, each) for each in urgent
    )
