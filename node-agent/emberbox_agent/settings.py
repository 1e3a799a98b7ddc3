"""The agent's configuration file. `docs/reference/configuration.md` describes each setting."""

import os
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from typing import Annotated

from cryptography import x509
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)

from emberbox_api.network import INTERNAL_RANGES
from emberbox_api.schema import Model
from emberbox_api.sizes import MIB, to_mib
from emberbox_api.telemetry import LogFormat
from emberbox_node.bucket.client import BucketSettings
from emberbox_node.wire import DEFAULT_PEER_PORT, DEFAULT_PORT

_Bytes = Annotated[int, BeforeValidator(lambda size: to_mib(str(size)) * MIB)]
"""Written as a size, such as 64Gi."""

_KernelArgument = Annotated[str, Field(pattern=r"^[a-z][-+,./:=_A-Za-z0-9]*$", max_length=64)]
_HOST = r"[a-z0-9]([-.a-z0-9]*[a-z0-9])?(:[0-9]{1,5})?"
_Host = Annotated[str, Field(pattern=f"^{_HOST}$")]
_RepositoryPrefix = Annotated[str, Field(pattern=f"^{_HOST}(/[-._a-z0-9]+)*$")]
_DomainPattern = Annotated[str, Field(pattern=r"^(\*|(\*\.)?[a-z0-9]([-.a-z0-9]*[a-z0-9])?)$")]

_WELL_KNOWN_REGISTRIES = (
    *("*.docker.io", "*.docker.com"),
    "docker-images-prod.6aa30f8b08e16409b46e0173d6de2f56.r2.cloudflarestorage.com",
    *("ghcr.io", "pkg-containers.githubusercontent.com", "quay.io", "*.quay.io"),
)


class _Section(Model):
    model_config = ConfigDict(extra="forbid")


class Quotas(_Section):
    node_checkpoints: _Bytes = 64 << 30
    namespace_checkpoints: _Bytes = 16 << 30
    namespace_builds: _Bytes = 16 << 30
    keep_free: _Bytes = 5 << 30
    writable_disks: _Bytes | None = None


class Capacity(_Section):
    cpu: PositiveInt | None = None
    memory: _Bytes | None = None
    reserved_memory: _Bytes = 1 << 30
    reserved_disk: Annotated[_Bytes, Field(gt=0)] = 2 << 30
    cpu_overcommit: Annotated[float, Field(gt=0, le=1000)] = 4
    memory_overcommit: Annotated[float, Field(gt=0, le=1000)] = 1
    disk_overcommit: Annotated[float, Field(gt=0, le=1000)] = 8


class Images(_Section):
    allowed_registries: list[_RepositoryPrefix] = Field(default_factory=list)
    internal_hosts: list[_Host] = Field(default_factory=list)
    proxy_resolves: list[_DomainPattern] = Field(default_factory=lambda: list(_WELL_KNOWN_REGISTRIES))
    max_size: Annotated[_Bytes, Field(gt=0)] = 32 << 30
    preloaded: list[Path] = Field(default_factory=list)
    max_files: PositiveInt = 1_000_000
    share_from: _Bytes = 32 << 20
    fill_after: NonNegativeFloat = 10
    cache_size: _Bytes = 100 << 30
    keep_free: _Bytes = 3 << 30


def _checked_pool(pool: IPv4Network) -> IPv4Network:
    if not 8 <= pool.prefixlen <= 30 or pool.overlaps(IPv4Network("169.254.0.0/30")):
        raise ValueError("give a range from /8 to /30 that leaves out the guests' own 169.254.0.0/30")
    return pool


def _checked_resolver(server: str) -> str:
    address, _, port = server.partition(":")
    if not 0 < int(port or 1) <= 0xFFFF:
        raise ValueError("give ADDRESS or ADDRESS:PORT")
    IPv4Address(address)
    return server


class Networking(_Section):
    pool: Annotated[IPv4Network, AfterValidator(_checked_pool)] = IPv4Network("169.254.64.0/18")
    deny: list[IPv4Network] = Field(default_factory=INTERNAL_RANGES.copy)
    also_deny: list[IPv4Network] = Field(default_factory=list)
    resolvers: list[Annotated[str, AfterValidator(_checked_resolver)]] = Field(default_factory=list)
    repair_every: PositiveFloat = 60


def _checked_certificates(text: str) -> str:
    if text:
        x509.load_pem_x509_certificates(text.encode())
    return text


class Broker(_Section):
    authorities: Path = Path("/etc/ssl/certs/ca-certificates.crt")
    also_trust: Annotated[str, AfterValidator(_checked_certificates)] = ""
    log_requests: bool = False

    def trusted(self) -> str:
        """All the certificates that servers are verified by. Comments can be in any encoding."""
        return f"{self.authorities.read_text('ascii', 'ignore')}\n{self.also_trust}"


class Upkeep(_Section):
    """Times are in seconds."""

    collect_every: PositiveFloat = 600
    grace: NonNegativeFloat = 3600
    keep_builds: NonNegativeFloat = 7 * 86400
    scrub_every: PositiveFloat = 86400
    scrub_rate: Annotated[_Bytes, Field(gt=0)] = 16 << 20


class Spares(_Section):
    count: int = Field(default=2, ge=0, le=256)
    delay: NonNegativeFloat = 0.2
    warm_by_use: int = Field(default=2, ge=0, le=32)
    most_warm: int = Field(default=64, ge=0, le=1024)


_Class = Annotated[str, Field(pattern="^[0-9a-f]{12}$")]
_Program = Annotated[str, Field(pattern="^(firecracker|jailer)@sha256:[0-9a-f]{64}$")]


class ClassPair(_Section):
    source: _Class = Field(alias="from")
    target: _Class = Field(alias="to")


class Transfers(_Section):
    """Times are in seconds."""

    at_once: PositiveInt = 4
    uploads_at_once: PositiveInt = 2
    send_rate: Annotated[_Bytes, Field(gt=0)] = 512 << 20
    ticket_lifetime: PositiveFloat = 3600
    keep_unused: PositiveFloat = 3600
    trusted_programs: list[_Program] = Field(default_factory=list)
    class_pairs: list[ClassPair] = Field(default_factory=list)


class Timeouts(_Section):
    """In seconds."""

    vmm: PositiveFloat = 10
    snapshot: PositiveFloat = 900
    boot: PositiveFloat = 30
    handshake: PositiveFloat = 0.1
    guest: PositiveFloat = 15
    reattach: PositiveFloat = 10
    quiet: PositiveFloat = 10
    shutdown: PositiveFloat = 10
    pull: PositiveFloat = 1800
    peer: PositiveFloat = 20
    first_retry: PositiveFloat = 1
    longest_retry: PositiveFloat = 60


class Settings(_Section):
    data: Annotated[Path, AfterValidator(Path.resolve)]
    identity: Path
    firecracker: Path
    guest_kernel: Path
    guest_kernel_arguments: list[_KernelArgument] = Field(default=[], max_length=16)
    address: str = "127.0.0.1"
    port: int = DEFAULT_PORT
    peer_port: int = DEFAULT_PEER_PORT
    node_name: str | None = Field(default_factory=lambda: os.environ.get("EMBERBOX_NODE_NAME"))
    metrics_port: int | None = None
    metrics_token_file: Path | None = None
    log_format: LogFormat = "text"
    registries_conf: Path | None = None
    machine_id: Path = Path("/etc/machine-id")
    cgroup_parent: str = Field(default="emberbox", pattern=r"^[-a-z0-9]+$")
    first_uid: int = Field(default=1_900_000_000, ge=1000)
    pool_gib: int = Field(default=256, ge=0)
    full_snapshots: bool = False
    free_page_reporting: bool = True
    bucket: BucketSettings | None = None
    timeouts: Timeouts = Field(default_factory=Timeouts)
    images: Images = Field(default_factory=Images)
    network: Networking = Field(default_factory=Networking)
    broker: Broker = Field(default_factory=Broker)
    capacity: Capacity = Field(default_factory=Capacity)
    quotas: Quotas = Field(default_factory=Quotas)
    spares: Spares = Field(default_factory=Spares)
    transfers: Transfers = Field(default_factory=Transfers)
    upkeep: Upkeep = Field(default_factory=Upkeep)
