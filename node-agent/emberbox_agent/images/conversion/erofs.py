"""The structures of an uncompressed EROFS filesystem, as Linux's `fs/erofs/erofs_fs.h` defines them."""

import stat
from collections.abc import Iterator, Sequence
from struct import Struct

from emberbox_agent.images.conversion.errors import refusal
from emberbox_agent.images.conversion.inode import Inode

BLOCK = 4096
SLOT = 32
"""An inode is named by its offset in these units."""
SUPERBLOCK_AT, SUPERBLOCK_END = 1024, 1152

_MAGIC, _HAS_MTIMES = 0xE0F5E1E2, 0x2
# The UUID, the time of the build and all optional features are zero.
_SUPERBLOCK = Struct("<I4xIBxHQ12xI88x")
_INODE = Struct("<HHH2xQIIIIqII16x")
_EXTENDED, _INLINE_TAIL = 1, 2 << 1
_DIRENT = Struct("<QHBx")
_TYPES = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFCHR, stat.S_IFBLK, stat.S_IFIFO, stat.S_IFSOCK, stat.S_IFLNK)
_XATTR, _XATTRS_HEADER = Struct("<BBH"), 12
_XATTR_NAME_LIMIT, _XATTRS_LIMIT = 255, (1 << 16) - 1
_XATTR_PREFIXES = {b"user.": 1, b"trusted.": 4, b"security.": 6}
_ACLS = {b"system.posix_acl_access": 2, b"system.posix_acl_default": 3}


def superblock(root: int, inodes: int, blocks: int) -> bytes:
    return _SUPERBLOCK.pack(_MAGIC, _HAS_MTIMES, BLOCK.bit_length() - 1, root // SLOT, inodes, blocks)


def inode_length(inode: Inode) -> int:
    """With its extended attributes."""
    return _INODE.size + len(_xattrs(inode))


def pack_inode(inode: Inode, number: int, size: int, first_block: int, has_tail: bool) -> bytes:
    """If it has a tail, what does not fill a block of its content must follow these bytes."""
    xattrs, (major, minor) = _xattrs(inode), inode.device
    links = inode.names
    if inode.children is not None:
        links = 2 + sum(each.children is not None for each in inode.children.values())
    packed = _INODE.pack(
        _EXTENDED | (_INLINE_TAIL if has_tail else 0),
        (len(xattrs) - _XATTRS_HEADER) // 4 + 1 if xattrs else 0,
        inode.mode,
        size,
        first_block or (minor & 0xFF) | major << 8 | (minor & ~0xFF) << 12,
        number,
        inode.uid,
        inode.gid,
        *divmod(inode.modified_ns, 10**9),
        links,
    )
    return packed + xattrs


def directory(entries: Sequence[tuple[bytes, int, int]]) -> bytes:
    """The content of one that has these names, each with its inode's offset and mode."""
    content = bytearray()
    for block in _in_blocks(sorted(entries)):
        content += bytes(-len(content) % BLOCK)
        name_at = len(block) * _DIRENT.size
        for name, offset, mode in block:
            content += _DIRENT.pack(offset // SLOT, name_at, _TYPES.index(stat.S_IFMT(mode)) + 1)
            name_at += len(name)
        content += b"".join(name for name, _, _ in block)
    return bytes(content)


def _in_blocks(entries: Sequence[tuple[bytes, int, int]]) -> Iterator[Sequence[tuple[bytes, int, int]]]:
    start = used = 0
    for index, (name, _, _) in enumerate(entries):
        if (used := used + _DIRENT.size + len(name)) > BLOCK:
            yield entries[start:index]
            start, used = index, _DIRENT.size + len(name)
    yield entries[start:]


def _xattrs(inode: Inode) -> bytes:
    """Those in namespaces that Linux lacks, such as macOS's, are left out."""
    packed = bytearray()
    for name, value in inode.xattrs:
        namespace, dot, rest = name.partition(b".")
        index, rest = (_ACLS[name], b"") if name in _ACLS else (_XATTR_PREFIXES.get(namespace + dot, 0), rest)
        if not index:
            continue
        if len(name) > _XATTR_NAME_LIMIT or len(packed) + len(value) > _XATTRS_LIMIT:
            raise refusal(name, "is too large for an extended attribute")
        packed += _XATTR.pack(len(rest), index, len(value)) + rest + value
        packed += bytes(-len(packed) % 4)
    return bytes(_XATTRS_HEADER) + packed if packed else b""
