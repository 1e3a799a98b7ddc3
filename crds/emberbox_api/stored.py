"""How a checkpoint in a node's store is described to users."""

import hashlib
from functools import lru_cache
from typing import Annotated

from pydantic import Field

from emberbox_api.schema import Model


@lru_cache
def node_class(architecture: str, host_kernel: str, cpu: str) -> str:
    """Nodes of one class can restore each other's checkpoints."""
    return hashlib.sha256(f"{architecture} {host_kernel} {cpu}".encode()).hexdigest()[:12]


class Compatibility(Model):
    """What a node must match to restore a checkpoint exactly."""

    firecracker: str
    """The Firecracker version that wrote it. The store keeps that binary and restores with it."""
    snapshot_format: str
    """Firecracker's snapshot format version."""
    architecture: str
    """The node's architecture."""
    host_kernel: str
    """The node's kernel release."""
    host: str
    """A keyed hash of the machine ID of the node that captured it. It need not match."""
    cpu: str
    """A hash of the CPU's vendor, family, model, stepping, microcode and flags."""
    guest_kernel: str
    """The digest of the guest's kernel."""
    guest_protocol: int
    """The protocol version of the guest's init."""

    @property
    def node_class(self) -> str:
        return node_class(self.architecture, self.host_kernel, self.cpu)


class Digests(Model):
    """SHA-256 digests. Those of memory and disk are taken over their tables of chunk digests."""

    state: str | None = None
    """The digest of the CPU and device state."""
    memory: str | None = None
    """The digest of the guest's memory."""
    disk: str
    """The digest of the writable disk."""


class StoredCheckpoint(Model):
    id: str
    """Its name in the node's store."""
    bytes: Annotated[int, Field(json_schema_extra={"format": "int64"})]
    """The space its files take, counting blocks that it shares with others."""
    digests: Digests
    compatibility: Compatibility | None = None
