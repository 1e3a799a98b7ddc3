"""What the operator's flags say about moves, drains and the bucket."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from emberbox_node.bucket.client import BucketSettings


@dataclass(frozen=True)
class BucketOptions:
    settings: BucketSettings
    root_key: Path
    grace: timedelta
    programs: Path | None
    """The directory of this release's Firecracker and jailer."""


@dataclass(frozen=True)
class Options:
    namespace: str
    """Its own, where the guard pods are."""
    guard_image: str
    moves_per_node: int
    move_patience: timedelta
    agents_share_certificate: bool
    bucket: BucketOptions | None = None
