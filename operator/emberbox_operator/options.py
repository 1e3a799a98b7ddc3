"""What the operator's flags say about moves and drains."""

from dataclasses import dataclass
from datetime import timedelta


@dataclass(frozen=True)
class Options:
    namespace: str
    """Its own, where the guard pods are."""
    guard_image: str
    moves_per_node: int
    move_patience: timedelta
    agents_share_certificate: bool
