"""The SandboxVolume resource. Its content is in a Checkpoint that it owns, which each writer replaces."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from emberbox_api.durability import Durability
from emberbox_api.names import Kind
from emberbox_api.references import ObjectName
from emberbox_api.schema import Model, keyed_by, rule, rules
from emberbox_api.sizes import cel_at_least, size_schema
from emberbox_api.status import Metadata, Status

VOLUME_LIMIT = 4
"""For one sandbox. A VM has that many drives for them."""
READER_LIMIT = 1000

_IS_PLAIN = rule(
    "!self.contains('/../') && !self.endsWith('/..') && !self.contains('/./') && !self.endsWith('/.')"
    " && !self.matches('^/(proc|sys|dev|run/emberbox)(/|$)') && self != '/run'",
    "give a plain absolute path outside /proc, /sys, /dev and /run/emberbox, such as /cache",
)


class VolumeMount(Model):
    name: ObjectName
    """A SandboxVolume in this namespace."""
    path: Annotated[
        str, Field(max_length=256, pattern=r"^(/[^/\x00]+)+$", json_schema_extra=rules(_IS_PLAIN))
    ]
    """Where the guest has it. The directory is made if it is missing."""
    read_only: bool | None = None
    """A volume has one writer, or many readers."""


VolumeMounts = Annotated[
    list[VolumeMount],
    Field(
        max_length=VOLUME_LIMIT,
        json_schema_extra=keyed_by("name")
        | rules(rule("self.all(a, self.exists_one(b, a.path == b.path))", "give each volume its own path")),
    ),
]


class VolumeSource(Model):
    """What the volume starts with. It cannot change."""

    volume: ObjectName
    """A SandboxVolume in this namespace to clone, once it has no writer."""


class SandboxVolumeSpec(Model):
    """What the volume should be."""

    model_config = ConfigDict(
        json_schema_extra=rules(
            rule(cel_at_least("self.size", "oldSelf.size"), "a volume can only grow", ".size"),
            rule(
                "has(self.source) ? has(oldSelf.source) && self.source == oldSelf.source"
                " : !has(oldSelf.source)",
                "the source cannot change: create another volume",
            ),
        )
    )

    size: Annotated[str, size_schema("64Mi", "1Ti")]
    """It can grow, which its next holder sees."""
    source: VolumeSource | None = None
    durability: Durability | None = None
    """Bucket: each version is uploaded. Node: none is. The default is Bucket where the cluster has one."""


class Holder(Model):
    """A Sandbox that has the volume."""

    name: str
    """Its name."""
    uid: str
    """Its UID."""
    lease: str
    """Names this use of the volume. It begins with the version that the holder got."""
    saving_to: str | None = None
    """The Checkpoint that gets its writes, once it has stopped."""


class SandboxVolumeStatus(Status):
    """What the volume is now."""

    size: str | None = None
    """What its namespace has granted."""
    version: int = 0
    """Rises each time that a writer gives it back."""
    checkpoint: str | None = None
    """The Checkpoint with that version. A volume that has never had a writer has none."""
    durable_at: datetime | None = None
    """The moment that the bucket can bring back."""
    writer: Holder | None = None
    readers: list[Holder] | None = None
    """The sandboxes that have it read-only."""

    @property
    def holders(self) -> list[Holder]:
        return [self.writer] if self.writer else self.readers or []


class SandboxVolume(Model):
    """A disk that outlives sandboxes, and follows its holder to any node."""

    kind: Literal[Kind.VOLUME] = Kind.VOLUME
    metadata: Metadata
    spec: SandboxVolumeSpec
    status: SandboxVolumeStatus = Field(default_factory=SandboxVolumeStatus)
