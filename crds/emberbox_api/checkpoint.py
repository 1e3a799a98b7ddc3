"""The Checkpoint resource."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from emberbox_api.credentials import Credential, Credentials
from emberbox_api.durability import Durability
from emberbox_api.durations import Duration
from emberbox_api.history import PointCause
from emberbox_api.machine import EffectiveResources, ImageReference, MachineSpec
from emberbox_api.names import POINT_LABEL, Kind
from emberbox_api.network import Egress, Network
from emberbox_api.references import ObjectName
from emberbox_api.schema import FIXED_SOURCE, Model, Text, exactly_one, rule, rules
from emberbox_api.status import Metadata, PlacedStatus
from emberbox_api.steps import Stages, Step, Steps
from emberbox_api.stored import Compatibility, Digests
from emberbox_api.workload import ONE_COMMAND

TRY_AGAIN = "To try again, delete this Checkpoint and apply it again."

_Script = Annotated[Text, Field(max_length=32768)]


class CheckpointPhase(StrEnum):
    PENDING = "Pending"
    CAPTURING = "Capturing"
    READY = "Ready"
    FAILED = "Failed"


class Contents(StrEnum):
    FULL = "Full"
    DISK = "Disk"


class Template(MachineSpec):
    """A guest to build in a temporary Sandbox, and to capture once its probe has passed."""

    model_config = ConfigDict(json_schema_extra=rules(ONE_COMMAND))

    image: ImageReference
    """An OCI image to boot, such as `python:3.12-slim`."""
    stages: Stages | None = None
    """Built first and in order, for `steps` to copy from."""
    steps: Steps | None = None
    """Changes to the image, made in order and cached one by one. The guest then boots from the result."""
    setup: Annotated[list[_Script], Field(max_length=64)] | None = None
    """Scripts for `sh -c`, run in order as `user`, after `files` and before `command`."""
    setup_egress: Egress | None = None
    """What `steps` and `setup` may reach, in place of `network.egress`. No sandbox inherits it."""
    wait_for: _Script | None = None
    """A script that is run each second once `command` has started. The capture waits until it succeeds."""
    timeout: Duration = "1h"
    """The longest that the build may take, from the boot to the capture."""

    @property
    def all_steps(self) -> list[Step]:
        return [*(step for stage in self.stages or () for step in stage.steps or ()), *(self.steps or ())]

    @property
    def contexts(self) -> list[str]:
        copies = (each.copy_files for each in self.all_steps)
        return sorted({each.context for each in copies if each and each.context})

    @property
    def is_captured_starting(self) -> bool:
        """Nothing makes its capture wait for its command."""
        return bool(self.command or self.run_entrypoint) and not (self.wait_for or self.readiness_probe)

    @property
    def skips_cache(self) -> bool:
        return any(each.cache is False for each in self.all_steps)


class CheckpointSource(Model):
    """What to capture: exactly one of these. It cannot change."""

    model_config = ConfigDict(
        json_schema_extra=rules(exactly_one("sandbox", "template", "checkpoint"), FIXED_SOURCE)
    )

    sandbox: ObjectName | None = None
    """A Sandbox in this namespace. It is captured once: with its memory if it is running or paused, or
    as a disk if it is running or stopped."""
    template: Template | None = None
    checkpoint: ObjectName | None = None
    """Another Checkpoint in this namespace, whose content it shares."""

    def __str__(self) -> str:
        if self.template:
            return f"template/{self.template.image}"
        return f"sandbox/{self.sandbox}" if self.sandbox else f"checkpoint/{self.checkpoint}"


class Prefetch(Model):
    """Keep a copy ready on each matching node. Without this, copies are made when they are needed."""

    node_selector: Annotated[dict[str, str], Field(max_length=64)] | None = None
    """The labels that a node must have. With none, every node that can restore it matches."""


_CONTENTS_ARE_FIXED = rule(
    "(has(self.contents) && self.contents == 'Disk')"
    " == (has(oldSelf.contents) && oldSelf.contents == 'Disk')",
    "contents cannot change: put it back, or create another Checkpoint",
    ".contents",
)
_WARM_NEEDS_MEMORY = rule(
    "!has(self.warm) || self.warm == 0 || !has(self.contents) || self.contents != 'Disk'",
    "a warm guest needs memory, and contents: Disk has none",
    ".warm",
)


class CheckpointSpec(Model):
    """What the checkpoint should hold."""

    model_config = ConfigDict(json_schema_extra=rules(_CONTENTS_ARE_FIXED, _WARM_NEEDS_MEMORY))

    source: CheckpointSource
    contents: Contents | None = None
    """Full, the default, is memory and disk. Disk has no memory, and boots on any node."""
    durability: Durability | None = None
    """Bucket: it is uploaded. Node: it is not. By default it follows its source, and a template has Bucket
    where the cluster has one."""
    volume: ObjectName | None = None
    """Set by the operator on a Checkpoint that has this SandboxVolume's content, and no machine."""
    prefetch: Prefetch | None = None
    warm: Annotated[int, Field(ge=0, le=32)] | None = None
    """How many restored guests wait on each node that has a copy, so that starts are quicker. By default a
    template gets a few while it is in steady use, unless it has a command and no probe or `waitFor`."""
    delete_after: Duration | None = None
    """Delete the object this long after its capture."""


class CheckpointStatus(PlacedStatus):
    """What the checkpoint holds now."""

    phase: CheckpointPhase | None = None
    """The stage of its lifecycle."""
    source: str | None = None
    """The source in one word, for tables."""
    nodes: list[str] | None = None
    """The nodes that have a copy. The first one's copy never expires."""
    bytes: Annotated[int, Field(json_schema_extra={"format": "int64"})] | None = None
    """The space its files take, counting blocks that it shares with others."""
    digests: Digests | None = None
    compatibility: Compatibility | None = None
    resources: EffectiveResources | None = None
    network: Network | None = None
    """The rules that a sandbox made from it inherits."""
    credentials: Credentials | None = None
    """Those that a sandbox made from it inherits."""
    captured_at: datetime | None = None
    """When it became Ready."""
    built_on: str | None = None
    """The node that has the log of a template's build."""
    rebuilds: int | None = None
    """How often a template has been built again, because its node was gone or had changed."""
    rebuilt_because: str | None = None
    """The cause of the latest rebuild."""
    lost_builds: int | None = None
    """How many builds in a row have lost their VM."""
    build_failed: bool | None = None
    """True once a template's build has been given up. The Stalled condition says why."""


class Checkpoint(Model):
    """A sandbox's memory and disk at one moment. It outlives the sandbox, and any number can start
    from it."""

    kind: Literal[Kind.CHECKPOINT] = Kind.CHECKPOINT
    metadata: Metadata
    spec: CheckpointSpec
    status: CheckpointStatus = Field(default_factory=CheckpointStatus)

    @property
    def point_cause(self) -> PointCause | None:
        """Why it was taken, if it is a point of a sandbox's history."""
        owner, cause = self.metadata.controller, self.metadata.labels.get(POINT_LABEL, "")
        is_point = owner and (owner.kind, owner.name) == (Kind.SANDBOX, self.spec.source.sandbox)
        return PointCause(cause) if is_point and cause in list(PointCause) else None

    @property
    def credentials(self) -> list[Credential]:
        return self.status.credentials or []
