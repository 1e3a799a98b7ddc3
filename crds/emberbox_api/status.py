"""What the statuses of all kinds have in common."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field

from emberbox_api.durability import Durability, Parked
from emberbox_api.schema import Model, keyed_by


class ConditionType(StrEnum):
    READY = "Ready"
    RUNNING = "Running"
    COMPLETED = "Completed"
    RECONCILING = "Reconciling"
    STALLED = "Stalled"
    MOVING = "Moving"
    DURABLE = "Durable"


class Reason(StrEnum):
    """Why an object is not where its spec says. With nothing in the way, the reason is the phase."""

    SOURCE_NOT_FOUND = "SourceNotFound"
    SOURCE_NOT_READY = "SourceNotReady"
    TRANSFERRING = "Transferring"
    TRANSFER_FAILED = "TransferFailed"
    UNTRUSTED_PROGRAM = "UntrustedProgram"
    MOVING = "Moving"
    QUEUED = "Queued"
    UPLOADED = "Uploaded"
    UPLOADING = "Uploading"
    CHANGING = "Changing"
    PARKING = "Parking"
    NO_BUCKET = "NoBucket"
    PREDECESSOR_FOUND = "PredecessorFound"
    BUCKET_UNAVAILABLE = "BucketUnavailable"
    BUCKET_CORRUPT = "BucketCorrupt"
    WRONG_ROOT_KEY = "WrongRootKey"
    UNSCHEDULABLE = "Unschedulable"
    NODE_LOST = "NodeLost"
    NODE_UNREACHABLE = "NodeUnreachable"
    NODE_AHEAD = "NodeAhead"
    NODE_OUTDATED = "NodeOutdated"
    NODE_SUSPENDED = "NodeSuspended"
    NODE_MAINTENANCE = "NodeMaintenance"
    EXPIRED = "Expired"
    POWERED_OFF = "PoweredOff"
    REWINDING = "Rewinding"
    REWIND_FAILED = "RewindFailed"
    VOLUME_NOT_READY = "VolumeNotReady"
    VOLUME_IN_USE = "VolumeInUse"
    VOLUME_UNUSABLE = "VolumeUnusable"
    IMAGE_PULL_FAILED = "ImagePullFailed"
    SECRET_NOT_FOUND = "SecretNotFound"
    CREDENTIAL_UNUSABLE = "CredentialUnusable"
    CONFIG_MAP_NOT_FOUND = "ConfigMapNotFound"
    START_FAILED = "StartFailed"
    SETUP_FAILED = "SetupFailed"
    HOOK_FAILED = "HookFailed"
    NETWORK_INVALID = "NetworkInvalid"
    PROBE_PENDING = "ProbePending"
    RESTARTING = "Restarting"
    IMAGE_UNAVAILABLE = "ImageUnavailable"
    CAPTURING = "Capturing"
    QUOTA_EXCEEDED = "QuotaExceeded"
    STORE_FULL = "StoreFull"
    DISK_ERROR = "DiskError"
    CAPTURE_FAILED = "CaptureFailed"
    CHECKPOINT_CORRUPT = "CheckpointCorrupt"
    CHECKPOINT_INCOMPATIBLE = "CheckpointIncompatible"
    VM_LOST = "VMLost"
    GUEST_UNRESPONSIVE = "GuestUnresponsive"
    RECORD_UNREADABLE = "RecordUnreadable"
    NODE_ERROR = "NodeError"
    BUILDING = "Building"
    REBUILDING = "Rebuilding"
    CONTEXT_NOT_FOUND = "ContextNotFound"
    BUILD_TIMED_OUT = "BuildTimedOut"
    CHILDREN_PENDING = "ChildrenPending"
    CHILDREN_FAILED = "ChildrenFailed"
    NAME_TAKEN = "NameTaken"
    REFUSED = "Refused"


class Condition(Model):
    type: str
    """Ready, Reconciling, Stalled, Moving, Durable or, for a Sandbox, Running and Completed."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """A stable word for the cause."""
    message: str = ""
    """The cause, and what to do about it."""
    observed_generation: int
    """The generation that this condition describes."""
    last_transition_time: datetime
    """When `status` last changed."""


class Status(Model):
    observed_generation: int = -1
    """The generation that this status describes; -1 until the operator has seen the object."""
    conditions: Annotated[list[Condition], Field(json_schema_extra=keyed_by("type"))] = Field(
        default_factory=list
    )
    """Ready: the object is where its spec says. Reconciling: it is on its way. Stalled: it needs a
    person. Running: commands can run now. Completed: the command has ended. Moving: it is going to another
    node, or should and cannot. Durable: the bucket has it as it is now."""

    def condition(self, type: ConditionType) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == type), None)

    def holds(self, type: ConditionType) -> bool:
        condition = self.condition(type)
        return condition is not None and condition.status == "True"


class PlacedStatus(Status):
    """The status of a kind that is placed on a node."""

    id: str | None = None
    """A unique name that is safe in DNS."""
    durable_at: datetime | None = None
    """The moment that the bucket can bring back."""
    inherited_durability: Durability | None = None
    """Node if its source had that, so that a copy does not upload what its source kept out of the bucket."""
    parked: Parked | None = None
    recovered_from: str | None = None
    """The UID of the earlier object of this name whose data it has taken over."""
    node_ahead: str | None = None
    """Set while the node has a later version of this object than the API server. The annotation
    emberbox.dev/overrule-node takes this value."""
    revision_offset: int | None = None
    """Added to the revisions that the node is sent, so that they still rise after it has been overruled."""


class Owner(Model):
    kind: str
    name: str
    uid: str
    controller: bool = False


class Metadata(Model):
    name: str
    namespace: str = ""
    uid: str = ""
    generation: int = 0
    resource_version: str = ""
    deletion_timestamp: datetime | None = None
    finalizers: list[str] = Field(default_factory=list)
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)
    owner_references: list[Owner] = Field(default_factory=list)

    @property
    def controller(self) -> Owner | None:
        return next((owner for owner in self.owner_references if owner.controller), None)
