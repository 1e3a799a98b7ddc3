"""The SandboxSet resource."""

from typing import Annotated, Literal

from pydantic import Field

from emberbox_api.machine import Labels
from emberbox_api.names import Kind
from emberbox_api.sandbox import SandboxSpec
from emberbox_api.schema import NAME_LIMIT, Model
from emberbox_api.status import Metadata, Status

REPLICA_LIMIT = 1000
SET_NAME_LIMIT = NAME_LIMIT - len(f"-{REPLICA_LIMIT - 1}")


class ChildMetadata(Model):
    """Each child's labels and annotations."""

    labels: Labels | None = None
    """Added to the labels that name its set and its index."""
    annotations: Annotated[dict[str, Annotated[str, Field(max_length=4096)]], Field(max_length=32)] | None = (
        None
    )
    """Its annotations."""


class ChildTemplate(Model):
    """What each child should be. A change reaches the children that exist, in the fields that changed."""

    metadata: ChildMetadata | None = None
    spec: SandboxSpec


class SandboxSetSpec(Model):
    """What the set should be."""

    replicas: Annotated[int, Field(ge=0, le=REPLICA_LIMIT)] = 1
    """How many children: NAME-0, NAME-1 and so on. Scaling down deletes the last ones, with their disks."""
    template: ChildTemplate


class Failure(Model):
    name: str
    """The child's name."""
    reason: str
    """A stable word for the cause."""
    message: str
    """The start of the child's own message."""


class SandboxSetStatus(Status):
    """What the set is now."""

    replicas: int = 0
    """The children that exist."""
    updated_replicas: int = 0
    """The children that have the current template."""
    ready_replicas: int = 0
    """The children that are Ready and match the template."""
    failed_replicas: int = 0
    """The children that have failed, or could not be created."""
    failures: list[Failure] | None = None
    """Each failed child, with its cause."""
    selector: str | None = None
    """The label selector of the children."""
    source: str | None = None
    """The template's source in one word, for tables."""
    checkpoint: str | None = None
    """If that source is a Sandbox, the set's own Checkpoint of it, which all children start from."""


class SandboxSet(Model):
    """Numbered Sandboxes that all start from one moment, or from one image."""

    kind: Literal[Kind.SANDBOX_SET] = Kind.SANDBOX_SET
    metadata: Metadata
    spec: SandboxSetSpec
    status: SandboxSetStatus = Field(default_factory=SandboxSetStatus)
