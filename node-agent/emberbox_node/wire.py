"""What the operator asks of an agent, and what the agent reports. Agents also store the requests."""

from datetime import datetime
from enum import StrEnum
from ipaddress import IPv4Network
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from emberbox_api.checkpoint import CheckpointPhase, Contents
from emberbox_api.credentials import Credential, NamespaceRules
from emberbox_api.history import PointCause
from emberbox_api.machine import DEFAULT_CPU, DEFAULT_DISK, DEFAULT_MEMORY, IMAGE_PATTERN, AttachedVolume
from emberbox_api.network import Egress, Network
from emberbox_api.orphan import Original
from emberbox_api.references import ObjectName
from emberbox_api.sandbox import Hold, OnMemoryLoss, Phase, State
from emberbox_api.schema import Model
from emberbox_api.sizes import to_mib
from emberbox_api.steps import ContextName, Stage, StepSecret
from emberbox_api.stored import StoredCheckpoint
from emberbox_api.volume import VolumeMount
from emberbox_api.workload import GuestSpec
from emberbox_node.images import ImageReport
from emberbox_node.tickets import BucketCopy, Sha256, UploadTerms

DEFAULT_PORT = 7447
DEFAULT_PEER_PORT = 7448
NODE_HEADER = "Emberbox-Node"
SECRETS_LIMIT = 8 << 20
"""The most that one sandbox can take from Secrets and ConfigMaps."""
UID_PATTERN = "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"

Uid = Annotated[str, Field(pattern=f"^{UID_PATTERN}$")]


def sandbox_id(uid: str) -> str:
    """Short enough to share one DNS label with a port."""
    return uid.replace("-", "")


class Feature(StrEnum):
    """What an older agent may lack. Agents ignore unknown fields, so each new field needs a feature."""

    STAMPS = "stamps"
    """The agent stores and reports `Desired.stamp`."""
    CLUSTER_DENY = "clusterDeny"
    """The agent accepts `ClusterAddresses`."""
    TRAVEL = "travel"
    """The agent exchanges checkpoints with its peers, hands sandboxes over, captures disks alone, and gives
    an orphan's data to its successor."""
    BUCKET = "bucket"
    """The agent uploads to the bucket and downloads from it. Only one that has a bucket says so."""
    CREDENTIALS = "credentials"
    """The agent has a broker, and takes `Bindings`."""
    HISTORY = "history"
    """The agent takes points and rewinds."""
    VOLUMES = "volumes"
    BUILDS = "builds"
    """The agent takes `DesiredSandbox.build` and contexts."""
    RESTARTS = "restarts"
    """The agent follows `restartPolicy`."""
    WARM = "warm"
    """The agent stores `Desired.warm`."""


class Size(Model):
    cpu: int
    memory_mib: int
    disk_mib: int


_DEFAULT_SIZE = Size(cpu=DEFAULT_CPU, memory_mib=to_mib(DEFAULT_MEMORY), disk_mib=to_mib(DEFAULT_DISK))


class RequestedSize(Model):
    cpu: Annotated[int, Field(ge=1)] | None = None
    memory_mib: Annotated[int, Field(ge=1)] | None = None
    disk_mib: Annotated[int, Field(ge=1)] | None = None

    def at_boot(self, present: Size | None, from_image: bool) -> Size:
        """Fill in what is unset: from the defaults for an image, and from the present size for a copy."""
        rest = _DEFAULT_SIZE if from_image or not present else present
        return Size(
            cpu=self.cpu or rest.cpu,
            memory_mib=self.memory_mib or rest.memory_mib,
            disk_mib=max(self.disk_mib or rest.disk_mib, present.disk_mib if present else 0),
        )


class Source(Model):
    """The last of these that is set counts. None is needed once the node has the content."""

    image: Annotated[str, Field(pattern=IMAGE_PATTERN)] | None = None
    sandbox: Uid | None = None
    checkpoint: Uid | None = None
    predecessor: Uid | None = None
    """An orphan on this node, whose place it takes."""
    bucket: bool | None = None


class Stamp(Model):
    """Identifies what a request was made from. After an etcd restore, equal revisions can differ."""

    generation: int
    spec: str
    """A digest of the object's spec."""
    extensions: int = 0
    """As in a Sandbox's status."""
    request: str
    """A digest of the rest of the request."""


class Desired(Model):
    uid: Uid
    namespace: ObjectName
    name: ObjectName
    revision: int
    """Only rises, so that a late request cannot undo a newer one."""
    source: Source
    orphaned: bool = False
    """Its Kubernetes object is gone. It does not run until the object returns, and GC can remove it."""
    stamp: Stamp | None = None
    epoch: int = 0
    """Which assignment of a sandbox to a node this is."""
    replica: bool = False
    """Its content comes from a peer, which has the original. A replica of a sandbox does not run."""
    contents: Contents | None = None
    """What to take of a source that is a sandbox. By default, all that it has."""
    point: PointCause | None = None
    """Set on a pin that is a point of its source's history."""
    volume: ObjectName | None = None
    """Set on a pin that takes this volume of its source, and nothing else."""
    serves: Uid | None = None
    """Set on a pin that has no object, and only carries this sandbox's data to another node."""
    original: Original | None = Field(default=None, repr=False)
    """Only stored, so that the object can be created again if it is lost."""
    voucher: str | None = Field(default=None, repr=False)
    """Only stored and reported: the credentials that it has inherited, signed by the operator."""
    contexts: list[ContextName] | None = None
    """Those of a template. The node keeps them, since it may have to be built again."""
    warm: int | Literal["ByUse"] = 0
    """How many warm guests a pin should have."""

    @property
    def is_disposable(self) -> bool:
        """Whether the operator may have it removed while its object lives on."""
        return self.replica or bool(self.serves)

    def asks_the_same_as(self, other: "Desired") -> bool:
        return self.model_copy(update={"stamp": other.stamp, "original": other.original}) == other


class Leaving(StrEnum):
    WITH_MEMORY = "WithMemory"
    WITHOUT_MEMORY = "WithoutMemory"


class DesiredRewind(Model):
    request: str
    target: Uid
    undo: Uid | None = None
    """The pin that gets the present state. A sandbox whose node was lost has none."""
    network: Network | None = None
    """What such a sandbox had inherited, which the rules of another's checkpoint must not replace."""


class DesiredVolume(VolumeMount):
    lease: str | None = None
    """None while the sandbox does not hold it."""
    is_releasing: bool = False
    """Its writes are being saved, so the guest must make no more."""
    size_mib: int = 0
    checkpoint: Uid | None = None
    """The pin with its content, while the sandbox has yet to attach it."""
    is_empty: bool = False
    """It has never had a writer."""

    @property
    def is_held(self) -> bool:
        return bool(self.lease) and not self.is_releasing


class Build(Model):
    """The parts of a template that no Sandbox's spec has, apart from `setup`."""

    log: Uid
    """Whose log this is: the Checkpoint's UID."""
    scope: str
    """The namespace's UID. A later namespace of the same name must not hit this one's cache."""
    stages: list[Stage] = Field(default_factory=list)
    """The last is the template itself."""
    wait_for: str | None = None


class DesiredSandbox(Desired):
    state: State
    size: RequestedSize = Field(default_factory=RequestedSize)
    on_memory_loss: OnMemoryLoss = OnMemoryLoss.STALL
    guest: GuestSpec = Field(default_factory=GuestSpec)
    has_pull_secrets: bool = False
    hold: Hold | None = None
    """Why the sandbox may not run. A hold that stops it also shows in `state`."""
    idle_seconds: float | None = None
    index: int = 0
    """Its position in a SandboxSet, or among the forks of one request."""
    setup: list[str] | None = None
    """Set, even if empty, when the sandbox exists only to build a template."""
    setup_egress: Egress | None = None
    build: Build | None = Field(default=None, repr=False)
    flushes: bool = False
    """Flush the disk before each capture, since the template that it builds keeps no memory."""
    networked: bool = True
    """An agent of release 0.1.0 closes egress unless it is sent this. Later ones ignore it."""
    leaving: Leaving | None = None
    """It comes to rest, and never runs here again at this epoch, since another node may have it by then."""
    authority: str | None = Field(default=None, repr=False)
    """The certificate that its guest must trust, in order to use the broker."""
    any_class: bool = False
    """For a canary, which finds out whether memory from another class works here."""
    point_seconds: float | None = None
    rewind: DesiredRewind | None = None
    powered_off_at: datetime | None = None
    """The last power-off that the operator knows of. After any other, the guest is not booted."""
    volumes: list[DesiredVolume] | None = None
    is_capped: bool | None = None
    """Its namespace caps CPU or memory, so an inspection must be admitted."""

    @property
    def is_disposable(self) -> bool:
        return self.replica or bool(self.leaving)

    @property
    def is_to_run(self) -> bool:
        return self.state is State.RUNNING and not self.hold

    @property
    def is_build(self) -> bool:
        return self.setup is not None

    def size_at_boot(self, present: Size | None) -> Size:
        return self.size.at_boot(present, from_image=bool(self.source.image))


class Need(StrEnum):
    """A part of the spec whose Secrets and ConfigMaps a step is waiting for.

    Agents cannot ask for a Secret by name, so a compromised node gets only what its own sandboxes use."""

    LOGINS = "imagePullSecrets"
    ENV = "env"
    FILES = "files"
    STEPS = "steps"


class Secrets(Model):
    """The values for some needs, used for one attempt at one step. Missing optional values are left out."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    revision: int
    needs: list[Need]
    logins: list[bytes] = Field(default_factory=list, repr=False)
    env: dict[str, bytes] = Field(default_factory=dict, repr=False)
    files: dict[str, bytes] = Field(default_factory=dict, repr=False)
    steps: dict[str, bytes] = Field(default_factory=dict, repr=False)
    """By `step_secret_key`."""


def step_secret_key(secret: StepSecret) -> str:
    return f"{secret.secret_key_ref.name}/{secret.secret_key_ref.key}"


class Bindings(Model):
    """All that the broker needs for one VM. It is kept only in memory, and replaced whole."""

    stamp: str
    credentials: list[Credential]
    """Sent with their values, so that no value ever goes to the hosts of another version of the spec."""
    values: dict[str, str] = Field(repr=False)
    """By the credential's name. One that cannot be used is left out."""
    namespace_rules: NamespaceRules
    identity: str = Field(repr=False)
    """A certificate for all the hosts, and its key."""
    expires_at: datetime


class Details(Model):
    """What a node knows of an object, and leaves out of its reports."""

    original: Original | None = None
    blobs: list[Sha256] = Field(default_factory=list)


class ClusterAddresses(Model):
    """The cluster's own public addresses, which no guest may reach."""

    ranges: list[IPv4Network] = Field(default_factory=list)


class Problem(Model):
    reason: str
    message: str
    stalled: bool = False
    """True if retrying alone will not help."""


class RewindOutcome(Model):
    request: str
    problem: Problem | None = None
    """Why it was refused."""
    done_at: datetime | None = None
    """By the clock that gives `rested_at`."""


class Inspection(Model):
    """A throwaway VM in which a sandbox at rest is being read, or is about to be."""

    id: str
    size: Size
    is_admitted: bool


class InspectionAnswer(Model):
    id: str
    refusal: str | None = None


class Uploaded(Model):
    stored: BucketCopy
    summary: StoredCheckpoint


class UploadState(UploadTerms):
    result: Uploaded | None = None
    problem: Problem | None = None
    progress: str = ""


class Room(StrEnum):
    STORE = "Store"
    DISKS = "Disks"
    """What the node may promise to writable disks."""
    NAMESPACE = "Namespace"


class Observed(Desired):
    """The desired state that the agent has stored, plus what it observes."""

    original: Original | None = Field(default=None, exclude=True)
    lacks_contexts: list[str] = Field(default_factory=list)
    phase: str
    has_content: bool = False
    """True once the source has been pulled or copied."""
    problem: Problem | None = None
    progress: str = ""
    """What the step that is under way is doing, or waiting for."""
    needs_ticket: bool = False
    node_class: str | None = None
    """The class that its memory needs, if it has any."""
    rested_at: datetime | None = None
    """While it is at rest, since when. This names the state that it is in, on any node and in the bucket."""
    uploads: list[UploadState] = Field(default_factory=list)
    """The last one that has finished, and then those that have not."""
    lacks_room: Room | None = None
    """What its last step lacked, unless it could never have enough, or some has been freed since."""
    is_fenced: bool = False
    """It would start, but has come from the bucket or its node has restarted. It waits for a new request."""
    attached: list[AttachedVolume] = Field(default_factory=list)
    """Its volumes and its private clones."""


class ObservedSandbox(Observed):
    phase: Phase
    settled: bool = False
    """True when the sandbox is in the desired state and no step is under way."""
    image_digest: str | None = None
    size: Size | None = None
    restarts: int = 0
    checkpoint: StoredCheckpoint | None = None
    needs: list[Need] = Field(default_factory=list)
    bindings: str | None = None
    """The stamp of those that its VM has."""
    deferred: list[str] = Field(default_factory=list)
    """The fields of `guest` whose edits wait for the next cold boot."""
    has_command: bool = False
    exit_code: int | None = None
    command_restarts: int = 0
    awaits_restart: bool = False
    is_being_captured: bool = False
    """For a copy, and for long enough to be worth a write to the API server."""
    has_vm: bool = False
    frozen: bool = False
    """It has expired, and could not be paused."""
    held_back: bool = False
    """True if only its hold keeps it from taking a step."""
    idle: bool = False
    network: Network | None = None
    load: Size | None = None
    """The node's resources that it uses, or is about to use."""
    is_leaving: bool = False
    can_leave: bool = False
    """It is leaving, and at rest. All that it has is in its checkpoint."""
    wants_point: datetime | None = None
    """Since when a point of its history is due."""
    rewind: RewindOutcome | None = None
    powered_off_at: datetime | None = None
    volumes: list[str] = Field(default_factory=list)
    """Those that it has attached, apart from private clones."""
    unsaved_volumes: dict[str, str] = Field(default_factory=dict)
    """The lease of each volume whose latest writes only this sandbox has."""
    inspection: Inspection | None = None

    @property
    def is_disposable(self) -> bool:
        return self.replica or self.is_leaving


class ObservedCheckpoint(Observed):
    phase: CheckpointPhase
    stored: StoredCheckpoint | None = None
    size: Size | None = None
    network: Network | None = None
    differences: list[str] = Field(default_factory=list)
    """How the node differs from what a restore needs."""
    unused: bool = False
    """No copy has been made from it here for a long time."""


class Report(Model):
    """One message of the watch. The first has everything on the node; later ones have what changed."""

    sandboxes: list[ObservedSandbox] = Field(default_factory=list)
    checkpoints: list[ObservedCheckpoint] = Field(default_factory=list)
    unreadable: dict[str, Problem] = Field(default_factory=dict)
    """The objects whose records the node cannot read, by UID. Every report lists them all."""
    removed: list[str] = Field(default_factory=list)
    capacity: Size
    features: list[str] = Field(default_factory=list)
    classes: list[str] = Field(default_factory=list)
    """The node's own class, and then the others whose memory it restores."""
    images: ImageReport | None = None
    """Left out while it stays the same."""
