"""What `nodes/gc` and `nodes/preflight` in `connect.emberbox.dev` take and give."""

from pydantic import ConfigDict, Field

from emberbox_api.names import Kind
from emberbox_api.schema import Model


class GcRequest(Model):
    # A misspelled `dryRun` must not delete anything.
    model_config = ConfigDict(extra="forbid")

    dry_run: bool = False
    orphans: bool = False


class Garbage(Model):
    kind: str
    """checkpoint, image, blob or orphan."""
    name: str
    bytes: int


class GcReport(Model):
    removed: list[Garbage] = Field(default_factory=list)
    """What was removed or, in a dry run, would be."""
    kept: list[str] = Field(default_factory=list)
    """Data that belongs to no object and was kept, each with the reason."""
    refusal: str | None = None
    """Why nothing at all was removed."""


class HeldMemory(Model):
    """Guest memory that depends on the node staying as it is."""

    kind: Kind
    namespace: str
    name: str
    phase: str
    firecracker: str
    differences: list[str]
    """How the node already differs from what a restore needs."""


class PreflightReport(Model):
    host_kernel: str
    node_class: str | None = None
    firecracker: str
    """The version that cold boots use."""
    held: list[HeldMemory]
    bucket: str | None = None
    """The URL of the bucket that the node uses."""
    bucket_problem: str | None = None
    """What kept it from writing there and reading that back."""
