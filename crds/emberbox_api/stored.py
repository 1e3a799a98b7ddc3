"""How a checkpoint in a node's store is described to users."""

from typing import Annotated

from pydantic import Field

from emberbox_api.schema import Model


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
    """A keyed hash of the node's machine ID."""
    cpu: str
    """A hash of the CPU's vendor, family, model, stepping, microcode and flags."""
    guest_kernel: str
    """The digest of the guest's kernel."""
    guest_protocol: int
    """The protocol version of the guest's init."""


class Digests(Model):
    """SHA-256 digests. Those of memory and disk are taken over their tables of chunk digests."""

    state: str
    """The digest of the CPU and device state."""
    memory: str
    """The digest of the guest's memory."""
    disk: str
    """The digest of the writable disk."""


class StoredCheckpoint(Model):
    id: str
    """Its name in the node's store."""
    bytes: Annotated[int, Field(json_schema_extra={"format": "int64"})]
    """The space its files take, counting blocks that it shares with others."""
    digests: Digests
    compatibility: Compatibility
