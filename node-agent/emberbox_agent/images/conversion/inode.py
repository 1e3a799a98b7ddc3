"""A file of any type, without its content."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Content(NamedTuple):
    """Where a regular file's bytes are."""

    layer: int
    offset: int
    """In the layer's tar archive."""
    position: int
    """How many whole blocks the layer's earlier files have."""
    ranges: Sequence[tuple[int, int]] | None
    """Of a sparse file, the start and the length of each part that the archive has."""


@dataclass(slots=True, eq=False)
class Inode:
    mode: int
    """With its type."""
    uid: int = 0
    gid: int = 0
    modified_ns: int = 0
    xattrs: tuple[tuple[bytes, bytes], ...] = ()
    size: int = 0
    """Of a regular file."""
    content: Content | None = None
    target: bytes = b""
    device: tuple[int, int] = (0, 0)
    children: "dict[bytes, Inode] | None" = None
    """None unless it is a directory."""
    names: int = 0
    """How many entries of directories lead to it."""
