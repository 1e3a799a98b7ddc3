"""Building a Checkpoint's template, in a Sandbox that the Checkpoint owns.

That Sandbox is placed, capped and timed like any other. Its state is Paused, so it boots, is set up, waits
for its probe and pauses. The Checkpoint then takes that capture as it would any paused sandbox's.
"""

from datetime import UTC, datetime
from http import HTTPStatus

from emberbox_api.checkpoint import Checkpoint, CheckpointStatus, Template
from emberbox_api.kube import KubeError
from emberbox_api.names import Kind
from emberbox_api.sandbox import Sandbox, State
from emberbox_api.status import ConditionType, Reason
from emberbox_node.wire import ObservedCheckpoint
from emberbox_operator.agents.registry import Fleet
from emberbox_operator.controllers.conditions import OBSTACLES
from emberbox_operator.controllers.sandbox.status import Findings, next_status
from emberbox_operator.objects import builder_key, key_of, node_of, resident_id
from emberbox_operator.runtime.cache import View
from emberbox_operator.runtime.errors import BlockedError, BuildFailedError, SupersededError
from emberbox_operator.runtime.index import Key, owner_of
from emberbox_operator.runtime.writer import Writer

_LOST_VM_LIMIT = 3
"""A node may restart during a build. A build may also power its own VM off, every time."""
_VM_WAS_LOST = "its builder's VM was lost"
_AGAIN = "To try again, delete this Checkpoint and apply it anew."


class Templates:
    def __init__(self, view: View, fleet: Fleet, writer: Writer) -> None:
        self._view = view
        self._fleet = fleet
        self._writer = writer

    async def advance(self, checkpoint: Checkpoint) -> None:
        """Return if it has been captured, or if its builder is ready for that."""
        self._view.depend(key_of(checkpoint), on=builder_key(checkpoint))
        builder = self._builder(checkpoint)
        if checkpoint.status.build_failed and (stalled := checkpoint.status.condition(ConditionType.STALLED)):
            await self.remove_builder(checkpoint)
            raise BuildFailedError(stalled.reason, stalled.message)
        if why := await self._why_build_again(checkpoint, builder):
            await self._start_over(checkpoint, why)
        elif checkpoint.status.digests:
            await self.remove_builder(checkpoint)
        elif builder:
            _require_ready(checkpoint, builder)
        else:
            await self._create_builder(checkpoint)
            raise _building(checkpoint, "")

    async def remove_builder(self, checkpoint: Checkpoint) -> None:
        if builder := self._builder(checkpoint):
            await self._writer.delete(key_of(builder), uid=builder.metadata.uid)

    def built_by(self, sandbox: Sandbox) -> Template | None:
        """None unless the sandbox is a builder."""
        owner = sandbox.metadata.controller
        if not owner or owner.kind != Kind.CHECKPOINT:
            return None
        body = self._view.get(Key(owner.kind, sandbox.metadata.namespace, owner.name))
        if not body or body["metadata"]["uid"] != owner.uid:
            raise BlockedError(Reason.SOURCE_NOT_FOUND, f"Checkpoint {owner.name}, which owns it, is gone.")
        return Checkpoint.model_validate(body).spec.source.template

    def _builder(self, checkpoint: Checkpoint) -> Sandbox | None:
        body = self._view.get(builder_key(checkpoint))
        is_ours = (
            body and owner_of(body) == checkpoint.metadata.uid and "deletionTimestamp" not in body["metadata"]
        )
        return Sandbox.model_validate(body) if is_ours else None

    async def _create_builder(self, checkpoint: Checkpoint) -> None:
        template, key = checkpoint.spec.source.template, builder_key(checkpoint)
        assert template
        if (taken := self._view.get(key)) and "deletionTimestamp" not in taken["metadata"]:
            message = f"Sandbox {key.name} has its builder's name, and is not its own. Delete that."
            raise BlockedError(Reason.NAME_TAKEN, message, stalled=True)
        spec = template.model_copy(update={"setup": None, "setup_egress": None}).to_json()
        spec |= {"source": {"image": spec.pop("image")}, "ttl": {"duration": spec.pop("timeout")}}
        try:
            await self._writer.create(key, checkpoint, spec | {"state": State.PAUSED})
        except KubeError as error:
            if error.status == HTTPStatus.UNPROCESSABLE_ENTITY:
                raise BuildFailedError(Reason.REFUSED, f"Its builder was refused: {error}") from error
            raise

    async def _why_build_again(self, checkpoint: Checkpoint, builder: Sandbox | None) -> str | None:
        status = checkpoint.status
        if not (node := node_of(checkpoint) or (builder and node_of(builder))):
            return None
        if not await self._fleet.exists(node):
            return f"{node} is gone"
        if not status.digests:
            if not builder:
                return "its builder was deleted"
            stalled = builder.status.condition(ConditionType.STALLED)
            is_lost = stalled and stalled.reason == Reason.VM_LOST
            return _VM_WAS_LOST if is_lost and (status.lost_builds or 0) < _LOST_VM_LIMIT else None
        link, id = self._fleet.link(node), resident_id(checkpoint)
        if not link or not link.up or id in link.unreadable:
            return None
        if not isinstance(held := link.observed.get(id), ObservedCheckpoint):
            return f"{node} has no trace of it"
        return f"on {node}, {'; '.join(held.differences)}" if held.differences else None

    async def _start_over(self, checkpoint: Checkpoint, why: str) -> None:
        """What the last build left goes first, since the next has other names."""
        await self.remove_builder(checkpoint)
        if (node := node_of(checkpoint)) and (link := self._fleet.link(node)) and link.up:
            await link.agent.delete(resident_id(checkpoint))
        blank = CheckpointStatus(
            conditions=checkpoint.status.conditions,
            rebuilds=(checkpoint.status.rebuilds or 0) + 1,
            rebuilt_because=why,
            lost_builds=(checkpoint.status.lost_builds or 0) + 1 if why == _VM_WAS_LOST else None,
        )
        anew = checkpoint.model_copy(update={"status": blank})
        found = Findings(obstacle=_building(anew, "").problem)
        await self._writer.set_status(checkpoint, next_status(anew, found, datetime.now(UTC)))
        raise SupersededError


def _require_ready(checkpoint: Checkpoint, builder: Sandbox) -> None:
    ready = builder.status.condition(ConditionType.READY)
    if not ready:
        raise _building(checkpoint, "")
    if ready.status == "True" and ready.reason == State.PAUSED:
        return
    if builder.status.holds(ConditionType.STALLED):
        raise BuildFailedError(ready.reason, f"{ready.message}\n{_AGAIN}")
    if (deadline := builder.status.deadline) and deadline.expired_at:
        last = checkpoint.status.condition(ConditionType.READY)
        message = f"It was not captured in time. The last word was: {last.message if last else ''}\n{_AGAIN}"
        raise BuildFailedError(Reason.BUILD_TIMED_OUT, message)
    if ready.reason in OBSTACLES:
        raise BlockedError(ready.reason, ready.message)
    raise _building(checkpoint, ready.message)


def _building(checkpoint: Checkpoint, progress: str) -> BlockedError:
    name, because = builder_key(checkpoint).name, checkpoint.status.rebuilt_because
    if because:
        return BlockedError(
            Reason.REBUILDING, f"Building it again in {name}, because {because}. {progress}".strip()
        )
    return BlockedError(Reason.BUILDING, f"Building it in {name}. {progress}".strip())
