"""The Orphan resource. Only the operator makes these."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import WithJsonSchema

from emberbox_api.names import Kind
from emberbox_api.schema import Model
from emberbox_api.status import Metadata

_AnyObject = Annotated[dict[str, Any], WithJsonSchema({"type": "object", "additionalProperties": True})]


class Original(Model):
    """An object as its owner wrote it."""

    spec: _AnyObject
    """Its spec."""
    labels: dict[str, str] | None = None
    """Its labels."""
    annotations: dict[str, str] | None = None
    """Those of its annotations that describe it."""
    owner: str | None = None
    """The object that had made it, as KIND/NAME."""


class OrphanSpec(Model):
    """What there is, and where."""

    kind: Literal[Kind.SANDBOX, Kind.CHECKPOINT]
    """Sandbox or Checkpoint."""
    name: str
    """The name that its object had."""
    phase: str
    """The phase that it is in."""
    node: str | None = None
    """The node that has its newest state. With none, that is in the bucket."""
    saved_at: datetime | None = None
    """The moment that a recovery brings back."""
    original: Original | None = None


class Orphan(Model):
    """The data of a Sandbox or Checkpoint whose object is gone, though it was never deleted. It is named
    after that object's UID. Deleting this object frees nothing: use `kubectl sandbox recover`."""

    kind: Literal["Orphan"] = "Orphan"
    metadata: Metadata
    spec: OrphanSpec
