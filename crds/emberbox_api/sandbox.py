"""The Sandbox resource."""

from datetime import datetime
from enum import StrEnum
from typing import Literal

from pydantic import ConfigDict, Field

from emberbox_api.credentials import Credential, Credentials
from emberbox_api.durability import Durability
from emberbox_api.history import Branch, History, Point, Rewind, RewindRequest
from emberbox_api.machine import DEFAULT_DISK, EffectiveResources, ImageReference, MachineSpec
from emberbox_api.move import Move
from emberbox_api.names import Kind
from emberbox_api.network import Egress, Ingress, Network
from emberbox_api.references import ObjectName
from emberbox_api.schema import FIXED_SOURCE, Model, exactly_one, rule, rules
from emberbox_api.sizes import cel_at_least
from emberbox_api.status import Metadata, PlacedStatus, Reason
from emberbox_api.stored import StoredCheckpoint
from emberbox_api.ttl import Deadline, Ttl
from emberbox_api.volume import VolumeMounts
from emberbox_api.workload import ONE_COMMAND

COPIED_CREDENTIALS = "The copy has every password and key from the memory and the disk of its source."
DISK_ONLY_GROWS = (
    "a disk can only grow: give at least the size that it had, which status.resources.disk shows"
)


class State(StrEnum):
    RUNNING = "Running"
    PAUSED = "Paused"
    STOPPED = "Stopped"


class OnMemoryLoss(StrEnum):
    STALL = "Stall"
    COLD_BOOT = "ColdBoot"
    REWIND = "Rewind"


class Phase(StrEnum):
    PENDING = "Pending"
    CREATING = "Creating"
    RUNNING = "Running"
    PAUSING = "Pausing"
    PAUSED = "Paused"
    RESUMING = "Resuming"
    STOPPING = "Stopping"
    STOPPED = "Stopped"
    FAILED = "Failed"
    UNKNOWN = "Unknown"
    TERMINATING = "Terminating"


class SandboxSource(Model):
    """What the sandbox starts from: exactly one of these. It cannot change."""

    model_config = ConfigDict(
        json_schema_extra=rules(exactly_one("image", "checkpoint", "sandbox"), FIXED_SOURCE)
    )

    image: ImageReference | None = None
    """An OCI image to boot, such as `python:3.12-slim`."""
    checkpoint: ObjectName | None = None
    """A Checkpoint in this namespace to start from."""
    sandbox: ObjectName | None = None
    """A Sandbox in this namespace to fork. The copy has all that is in its memory and on its disk,
    credentials included. A copy of a stopped one boots from its disk."""

    def __str__(self) -> str:
        ((kind, name),) = self.to_json().items()
        return f"{kind}/{name}"


def cel_has_disk(spec: str) -> str:
    return f"(has({spec}.resources) && has({spec}.resources.disk))"


def _cel_disk(spec: str) -> str:
    return f"({cel_has_disk(spec)} ? {spec}.resources.disk : dyn('{DEFAULT_DISK}'))"


# An image's disk has a default to compare with. A copy's has none: see also the rule in `crd.py`.
_DISK_HAS_NOT_SHRUNK = (
    f"has(self.source.image) || ({cel_has_disk('self')} && {cel_has_disk('oldSelf')})"
    f" ? {cel_at_least(_cel_disk('self'), _cel_disk('oldSelf'))} : true"
)
_FILES_ARE_FIXED = rule(
    "has(self.files) && has(oldSelf.files) ? self.files == oldSelf.files"
    " : (!has(self.files) || size(self.files) == 0) && (!has(oldSelf.files) || size(oldSelf.files) == 0)",
    "files are written once and cannot change: put them back, and use `kubectl sandbox upload`",
    ".files",
)
_VOLUMES_ARE_FIXED = rule(
    "has(self.volumes) && has(oldSelf.volumes) ? self.volumes == oldSelf.volumes"
    " : (!has(self.volumes) || size(self.volumes) == 0)"
    " && (!has(oldSelf.volumes) || size(oldSelf.volumes) == 0)",
    "volumes cannot change: put them back, or fork the sandbox with others",
    ".volumes",
)
_REWINDS_TO_HISTORY = rule(
    "self.onMemoryLoss != 'Rewind' || has(self.history)", "Rewind needs spec.history", ".onMemoryLoss"
)


class SandboxSpec(MachineSpec):
    """What the sandbox should be."""

    model_config = ConfigDict(
        json_schema_extra=rules(
            rule(_DISK_HAS_NOT_SHRUNK, DISK_ONLY_GROWS, ".resources.disk"),
            _FILES_ARE_FIXED,
            ONE_COMMAND,
            _VOLUMES_ARE_FIXED,
            _REWINDS_TO_HISTORY,
        )
    )

    source: SandboxSource
    state: State = State.RUNNING
    """Running. Paused: memory and disk are kept, and no CPU or RAM is held. Stopped: only the disk is
    kept."""
    on_memory_loss: OnMemoryLoss = OnMemoryLoss.STALL
    """What to do when the VM is lost or its checkpoint is unusable. Stall: touch nothing and wait for a
    person. ColdBoot: give up the memory and boot from the sandbox's own disk. Rewind: go back to the newest
    point of its history."""
    durability: Durability | None = None
    """Bucket: each pause and stop is uploaded. Node: nothing is. By default a copy follows its source, and
    any other sandbox has Bucket where the cluster has one."""
    ttl: Ttl | None = None
    history: History | None = None
    rewind: RewindRequest | None = None
    volumes: VolumeMounts | None = None
    """Held from each start until it stops or is deleted. They cannot change."""


class Hold(Model):
    """What keeps the sandbox from following `spec.state`."""

    reason: Literal[Reason.EXPIRED, Reason.NODE_MAINTENANCE, Reason.QUOTA_EXCEEDED, Reason.POWERED_OFF]
    """Its deadline, its node's maintenance, its namespace's caps, or its guest's `poweroff`."""
    state: Literal[State.PAUSED, State.STOPPED] | None = None
    """The state that the sandbox is held in. If there is none, it is only kept from starting."""


class Parent(Model):
    """The object that this sandbox was copied from. It may since have been deleted."""

    kind: Literal[Kind.SANDBOX, Kind.CHECKPOINT]
    """Sandbox or Checkpoint."""
    name: str
    """Its name."""
    uid: str
    """Its UID."""


class Lineage(Model):
    """Where a fork or restore came from."""

    parent: Parent
    sandbox: str | None = None
    """The Sandbox whose memory this one started with: the parent, or the parent's source."""
    egress: Egress | None = None
    """The parent's rules at the time of the copy. The spec's own rules are merged over them."""
    credentials: Credentials | None = None
    """The parent's at the time of the copy. They apply unless the spec has a list of its own."""


class PostMortem(Model):
    """The VM in which it is being read, while that counts against its namespace's caps."""

    cpu: int
    """Virtual CPUs."""
    memory: str
    """RAM."""


class SandboxStatus(PlacedStatus):
    """What the sandbox is now."""

    phase: Phase | None = None
    """The stage of its lifecycle."""
    source: str | None = None
    """The source in one word, for tables."""
    node_name: str | None = None
    """The node that holds the sandbox. A move changes it, and a parked sandbox has none."""
    epoch: int | None = None
    """Rises with each move. Only the node that has the sandbox at this epoch may run it."""
    move: Move | None = None
    image_digest: str | None = None
    """The digest of the image under the sandbox's disk."""
    resources: EffectiveResources | None = None
    network: Network | None = None
    """The rules in force, with what is inherited."""
    restarts: int | None = None
    """How often memory was lost and the sandbox was booted from its disk, as `onMemoryLoss` allows."""
    went_back_to: datetime | None = None
    """The moment that it last went on from after its node or memory was lost. What it did later is gone."""
    history: list[Point] | None = None
    """The points that it can be rewound to, the oldest first."""
    rewind: Rewind | None = None
    branch: Branch | None = None
    powered_off_at: datetime | None = None
    """When its guest last powered itself off."""
    exit_code: int | None = None
    """The command's exit code, as a shell would report it, once the command has ended."""
    command_restarts: int | None = None
    """How often `restartPolicy` has started the command again."""
    lineage: Lineage | None = None
    checkpoint: StoredCheckpoint | None = None
    """While paused, the checkpoint that the sandbox will resume from."""
    expires_at: datetime | None = None
    """The deadline. It is set once the VM is up."""
    deadline: Deadline | None = None
    extensions: int | None = None
    """How often a deadline that would stop or delete the sandbox has been put off."""
    hold: Hold | None = None
    post_mortem: PostMortem | None = None
    disk_capped_at: str | None = None
    """The size that the disk stays at while its namespace's cap has no room for the spec's."""
    stopped_for_maintenance_at: datetime | None = None
    """When its node's maintenance last cost it its memory. Setting `state` to Stopped clears this."""
    hold_changes: int | None = None
    """Rises with each change of `hold` or `diskCappedAt`, and with each rewind. With the generation, it
    orders the node's requests."""

    @property
    def has_expired(self) -> bool:
        return bool(self.deadline and self.deadline.expired_at)

    @property
    def is_powered_off(self) -> bool:
        return bool(self.hold and self.hold.reason is Reason.POWERED_OFF)

    @property
    def is_between_nodes(self) -> bool:
        return bool(self.move and self.move.is_between_nodes)

    @property
    def has_default_deadline(self) -> bool:
        return bool(self.deadline and self.deadline.renews_for)


class Sandbox(Model):
    """A Firecracker microVM that can be paused with its memory, resumed and forked."""

    kind: Literal[Kind.SANDBOX] = Kind.SANDBOX
    metadata: Metadata
    spec: SandboxSpec
    status: SandboxStatus = Field(default_factory=SandboxStatus)

    @property
    def ingress(self) -> Ingress:
        """The rules in force. The spec comes first, so that closing a sandbox need not wait for its node."""
        sections = (each.ingress for each in (self.spec.network, self.status.network) if each)
        ingress = next(filter(None, sections), Ingress())
        return Ingress() if ingress.model_extra else ingress

    @property
    def credentials(self) -> list[Credential]:
        """Its own, or else those that it has inherited."""
        if self.spec.credentials is not None:
            return self.spec.credentials
        return (self.status.lineage.credentials if self.status.lineage else None) or []

    @property
    def wakes_on_use(self) -> bool:
        is_wanted = self.spec.state is State.RUNNING and not self.metadata.deletion_timestamp
        return is_wanted and self.ingress.auto_resume and not self.status.is_powered_off
