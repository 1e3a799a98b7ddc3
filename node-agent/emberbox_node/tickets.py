"""What lets an agent read a checkpoint from a peer or from the bucket, or write one to the bucket."""

from datetime import datetime
from typing import Annotated

from pydantic import ConfigDict, Field

from emberbox_api.network import Network
from emberbox_api.schema import Model

Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
RandomName = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]


class Grant(Model):
    """A node's answer when the operator asks it to let a peer read an object's checkpoint."""

    token: str = Field(repr=False)
    checkpoint: Sha256


class Ticket(Grant):
    """What the operator gives a replica, for one attempt at its import."""

    node: str
    address: str
    server_name: str
    """The name in that node's certificate."""
    epoch: int = 0
    network: Network | None = None
    """The rules that copies of a Checkpoint inherit."""


class BucketCopy(Model):
    """Where a checkpoint is in its namespace's part of the bucket. This is part of the bucket's format."""

    checkpoint: Sha256
    record: Sha256 | None = None
    """The digest of a sandbox's record, which is stored with its checkpoint."""
    index: RandomName
    blobs: Annotated[dict[Sha256, RandomName], Field(max_length=16)]
    """The index of each image and program that it needs, by that file's digest."""


class _Keyed(Model):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    key: bytes = Field(repr=False)
    """For one namespace's packs and indexes."""


class BucketTicket(_Keyed):
    """As a `Ticket`, for an import from the bucket."""

    stored: BucketCopy
    epoch: int = 0
    network: Network | None = None
    trusted_programs: list[str] = Field(default_factory=list)
    """Those that an operator of this bucket was released with."""
    discards_memory: bool = False

    @property
    def checkpoint(self) -> str:
        return self.stored.checkpoint


class ImageTicket(_Keyed):
    """For reading a large image from the bucket."""

    namespace: str
    table: Sha256
    blob: Sha256
    index: RandomName
    record: str | None = Field(default=None, repr=False)
    """Only for a node that has asked by the image's digest."""


class BlobTerms(_Keyed):
    """What an upload must know in order to write an image or a program only once."""

    key_id: RandomName
    lifetime: float
    """The seconds for which the collector spares all that the upload writes or builds on."""
    blobs: dict[Sha256, RandomName] = Field(default_factory=dict)
    """The index of each that is there already."""
    damaged: list[RandomName] = Field(default_factory=list)
    """The indexes that must not be used again."""


class ImageUploadTicket(BlobTerms):
    """Asks for the upload of a large image."""

    id: RandomName


class UploadTerms(Model):
    """What the agent repeats in its reports, so that any operator can commit the upload."""

    rested_at: datetime
    key_id: RandomName
    issued_at: datetime


class UploadTicket(UploadTerms, BlobTerms):
    """Asks for the upload of an object as it has been since `rested_at`."""

    bases: list[RandomName] = Field(default_factory=list)
    """The indexes whose chunks it may share."""
