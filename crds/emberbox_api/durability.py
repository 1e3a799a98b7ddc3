"""Whether an object's data goes to the bucket, and what its status says when only the bucket has it."""

from datetime import datetime
from enum import StrEnum

from emberbox_api.schema import Model


class Durability(StrEnum):
    BUCKET = "Bucket"
    NODE = "Node"


class Parked(Model):
    """Set while no node has the data. It is in the bucket, and comes back when it is needed."""

    since: datetime
    """When it left its node, or was recovered."""
    discards_memory: bool | None = None
    """True if it is to boot from its disk, as `onMemoryLoss` allows."""
