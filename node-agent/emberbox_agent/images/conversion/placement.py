"""Where everything goes in the filesystem: first the inodes, then directories' blocks, then files' blocks.

An inode is followed by the tail of its content, which is what does not fill a block, if both fit into one.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from emberbox_agent.images.conversion import erofs
from emberbox_agent.images.conversion.erofs import BLOCK, SLOT
from emberbox_agent.images.conversion.inode import Inode

_OPEN_BLOCKS = 16
"""Small inodes fill the gaps in this many blocks. With more, neighbours would lie further apart."""


@dataclass(slots=True)
class Place:
    parent: Inode
    size: int = 0
    inode_at: int = 0
    tail_at: int = 0
    """Zero if all of the content is in blocks."""
    first_block: int = 0

    @property
    def blocks(self) -> int:
        return self.size // BLOCK if self.tail_at else -(-self.size // BLOCK)


class Placement:
    def __init__(self, root: Inode) -> None:
        self.places = {root: Place(root)}
        for parent, child in _walk(root):
            self.places.setdefault(child, Place(parent))
        self.blocks, self._gaps = 1, [erofs.SUPERBLOCK_END]
        for inode, place in self.places.items():
            place.size = inode.size or len(self.own_content(inode))
            length, tail = erofs.inode_length(inode), place.size % BLOCK
            has_tail = 0 < tail <= BLOCK - length
            place.inode_at = self._reserve(length + tail * has_tail)
            place.tail_at = place.inode_at + length if has_tail else 0
        self.files = sorted((each for each in self.places if each.size), key=lambda each: each.content or ())
        """The regular files that have content, in the order of the layers."""
        for inode in [*(each for each in self.places if not each.size), *self.files]:
            if (place := self.places[inode]).blocks:
                place.first_block = self.blocks
                self.blocks += place.blocks

    def own_content(self, inode: Inode) -> bytes:
        """A directory's entries, or a symlink's target."""
        if inode.children is None:
            return inode.target
        entries = {b".": inode, b"..": self.places[inode].parent} | inode.children
        return erofs.directory(
            [(name, self.places[each].inode_at, each.mode) for name, each in entries.items()]
        )

    def _reserve(self, length: int) -> int:
        length += -length % SLOT
        at = next((gap for gap in self._gaps if gap % BLOCK + length <= BLOCK), self.blocks * BLOCK)
        end = at + length
        self._gaps = [gap for gap in (*self._gaps, end) if gap != at and gap % BLOCK][-_OPEN_BLOCKS:]
        self.blocks = max(self.blocks, -(-end // BLOCK))
        return at


def _walk(root: Inode) -> Iterator[tuple[Inode, Inode]]:
    """Each directory with each of its children. Those of one directory come together, in order of name."""
    pending = [root]
    while pending:
        directory = pending.pop()
        children = [child for _, child in sorted((directory.children or {}).items())]
        yield from ((directory, child) for child in children)
        pending += (child for child in reversed(children) if child.children)
