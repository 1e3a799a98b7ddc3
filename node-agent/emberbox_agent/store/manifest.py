"""What a checkpoint says about itself."""

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import Field

from emberbox_agent.store.blobs import Artifact, Blob
from emberbox_api.machine import AttachedVolume
from emberbox_api.network import Network, RateLimits
from emberbox_api.schema import Model
from emberbox_api.sizes import from_mib
from emberbox_api.stored import Compatibility, StoredCheckpoint
from emberbox_api.volume import VOLUME_LIMIT, VolumeMount
from emberbox_api.workload import GuestSpec, Hooks, Probe, RestartPolicy
from emberbox_node.wire import Size

VOLUMES = [f"volume{slot}" for slot in range(VOLUME_LIMIT)]


class Image(Model):
    digest: str
    rootfs: Blob
    table: Annotated[str, Field(pattern="^[0-9a-f]{64}$")] | None = None
    """The digest of the digests of its chunks. Only a large image has one, and can be read on demand."""
    user: str = ""
    working_dir: str = ""
    env: list[str] = Field(default_factory=list)
    entrypoint: list[str] = Field(default_factory=list)
    cmd: list[str] = Field(default_factory=list)


class Launch(Model):
    """A command of a spec, with the user and directory that it was given."""

    argv: list[str]
    user: str
    working_dir: str


class Trust(Model):
    """The broker's authority, as a guest has it."""

    authority: str
    """A digest of its certificate."""
    bundle: str
    """The guest's file that has it among the usual roots."""


class Workload(Model):
    """What runs in a guest: the image's settings, then each ancestor's, then the sandbox's own."""

    user: str = ""
    working_dir: str = ""
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    """With the values of Secrets, which the guest's memory has too."""
    commands: list[Launch] = Field(default_factory=list)
    restart_policy: RestartPolicy | None = None
    trust: Trust | None = None
    hooks: Hooks | None = None
    readiness_probe: Probe | None = None
    network: Network | None = None
    rate_limits: RateLimits | None = None


class Mount(VolumeMount):
    """A volume in one of a machine's drives."""

    slot: Annotated[int, Field(ge=0, lt=VOLUME_LIMIT)]
    size_mib: int
    lease: str | None = None
    """None for a private clone, which belongs to the sandbox as its disk does."""
    origin: Annotated[str, Field(pattern="^[0-9a-f]{64}$")] | None = None
    """The id of the checkpoint that it was cloned from."""
    is_mounted: bool = False
    is_saved: bool = False
    """Whether a pin has all that was written to it."""

    @property
    def file(self) -> str:
        """Its name in a checkpoint, a jail and a sandbox's directory, and its drive's id."""
        return VOLUMES[self.slot]

    @property
    def is_writer(self) -> bool:
        return bool(self.lease) and not self.read_only

    def as_private(self) -> Self:
        return self.model_copy(update={"lease": None, "is_saved": False})


class Machine(Model):
    """What a sandbox is made of. A fork or restore inherits it."""

    image: Image
    size: Size
    workload: Workload
    disk_failed: bool = False
    """The guest has met a disk error since its cold boot, which its memory remembers."""
    has_slots: bool = False
    """Whether it was booted with drives for volumes. None can be added later."""
    volumes: list[Mount] = Field(default_factory=list)

    @property
    def volume_mib(self) -> int:
        return sum(each.size_mib for each in self.volumes)

    @property
    def attached(self) -> list[AttachedVolume]:
        return [
            AttachedVolume(name=each.name, size=from_mib(each.size_mib), private=not each.lease or None)
            for each in self.volumes
        ]

    def with_volumes(self, volumes: Iterable[Mount]) -> Self:
        return self.model_copy(update={"volumes": list(volumes)})


class Runtime(Model):
    """The programs that a VM was booted with. Its memory is usable only with the same ones."""

    firecracker: Blob
    jailer: Blob
    kernel: Blob
    firecracker_version: str
    snapshot_format: str
    guest_protocol: int

    @property
    def blobs(self) -> list[Blob]:
        return [self.firecracker, self.jailer, self.kernel]


class ChunkedArtifact(Model):
    length: int
    table: Artifact
    """The file of its chunks' digests."""


class Provenance(Model):
    """What is known of a checkpoint before its files are written."""

    sandbox_uid: str
    sandbox_name: str
    namespace: str
    created_at: datetime
    machine: Machine
    runtime: Runtime | None = None
    compatibility: Compatibility | None = None
    index: int | None = None
    """The sandbox's index as the guest has been told it, if that is known."""
    throttled: bool = False
    """Whether the VM's state may have rate limiters in it."""
    inherited: Workload | None = None
    applied: GuestSpec | None = None
    """These two are as in the sandbox's record, for a rewind."""


class Manifest(Provenance):
    """One that has only a disk lacks the memory, the state, and all that describes them."""

    snapshot_type: Literal["Diff", "Full"] | None = None
    """How the memory was captured. The files are complete either way."""
    chunk_bytes: int
    state: Artifact | None = None
    memory: ChunkedArtifact | None = None
    disk: ChunkedArtifact
    volumes: dict[str, ChunkedArtifact] = Field(default_factory=dict)

    @property
    def blobs(self) -> list[Blob]:
        return [self.machine.image.rootfs, *(self.runtime.blobs if self.runtime else ())]


class CheckpointRef(Model):
    """How a record names a checkpoint, with what a status shows of it."""

    summary: StoredCheckpoint
    manifest: Artifact
    size: Size
    attached: list[AttachedVolume] | None = None

    @property
    def id(self) -> str:
        return self.manifest.sha256

    @property
    def has_memory(self) -> bool:
        return bool(self.summary.digests.memory)
