"""Which nodes a namespace's contexts and builds go to. They meet there, and find the cache."""

import hashlib
from collections.abc import Iterable


def in_build_order(namespace: str, nodes: Iterable[str]) -> list[str]:
    """Rendezvous hashing, so that a node that comes or goes changes little."""
    return sorted(nodes, key=lambda node: hashlib.sha256(f"{namespace}/{node}".encode()).digest())
