"""The entries of a layer's tar archive, checked and put in our terms."""

import re
import stat
import tarfile
from collections.abc import Iterator
from typing import IO, cast

from emberbox_agent.images.conversion.erofs import BLOCK
from emberbox_agent.images.conversion.errors import ConversionError, refusal
from emberbox_agent.images.conversion.inode import Content, Inode
from emberbox_agent.images.conversion.stream import Stream

_PATH_LIMIT = 4095
_ID_LIMIT, _MAJOR_LIMIT, _MINOR_LIMIT = (1 << 32) - 1, 1 << 12, 1 << 20
_SECONDS_LIMIT = 1 << 63
_XATTR = "SCHILY.xattr."
# The guest's overlay would obey the first, and the second is a label of the builder's machine.
_IGNORED_XATTRS = (f"{_XATTR}trusted.overlay.", f"{_XATTR}security.selinux")
_TIME = re.compile(r"(-?[0-9]{1,19})(?:\.([0-9]*))?")
_TYPES = {
    **dict.fromkeys(tarfile.REGULAR_TYPES, stat.S_IFREG),
    tarfile.DIRTYPE: stat.S_IFDIR,
    tarfile.SYMTYPE: stat.S_IFLNK,
    tarfile.CHRTYPE: stat.S_IFCHR,
    tarfile.BLKTYPE: stat.S_IFBLK,
    tarfile.FIFOTYPE: stat.S_IFIFO,
}


def entries(stream: Stream, layer: int) -> Iterator[tuple[bytes, Inode | bytes]]:
    """Each path with its inode, or for a hard link with the path of the original."""
    position = 0
    try:
        with tarfile.open(fileobj=cast(IO[bytes], stream), mode="r:", encoding="utf-8") as archive:
            for member in iter(archive.next, None):
                # It would keep every header.
                archive.members.clear()  # type: ignore[attr-defined]
                path = _path(member.name)
                if member.islnk():
                    yield path, _path(member.linkname)
                else:
                    yield path, (inode := _inode(member, path, layer, position))
                    position += inode.size // BLOCK
    except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError) as error:
        raise ConversionError(f"a layer is not a valid tar archive: {error!r}") from error
    # tarfile takes a damaged header for the end.
    if any(stream.last_read):
        raise ConversionError("a layer has a damaged header")


def _inode(member: tarfile.TarInfo, path: bytes, layer: int, position: int) -> Inode:
    if not (kind := _TYPES.get(member.type)):
        raise refusal(path, "is of an unknown type")
    if not (0 <= member.uid < _ID_LIMIT and 0 <= member.gid < _ID_LIMIT):
        raise refusal(path, "has an invalid owner")
    xattrs = sorted(
        (_encode(key.removeprefix(_XATTR)), _encode(value))
        for key, value in member.pax_headers.items()
        if key.startswith(_XATTR) and not key.startswith(_IGNORED_XATTRS)
    )
    mode = kind | (0o777 if kind == stat.S_IFLNK else stat.S_IMODE(member.mode))
    inode = Inode(mode, member.uid, member.gid, _modified_ns(member, path), tuple(xattrs))
    if kind == stat.S_IFREG:
        inode.size = member.size
        inode.content = Content(layer, member.offset_data, position, _ranges(member, path))
    elif kind == stat.S_IFDIR:
        inode.children = {}
    elif kind == stat.S_IFLNK:
        if not member.linkname:
            raise refusal(path, "is a symlink to nothing")
        inode.target = _path(member.linkname)
    elif kind != stat.S_IFIFO:
        if not (0 <= member.devmajor < _MAJOR_LIMIT and 0 <= member.devminor < _MINOR_LIMIT):
            raise refusal(path, "has an invalid device number")
        inode.device = member.devmajor, member.devminor
    return inode


def _modified_ns(member: tarfile.TarInfo, path: bytes) -> int:
    """`member.mtime` can be a float, which has too few digits."""
    found = _TIME.fullmatch(member.pax_headers.get("mtime") or str(member.mtime))
    if not found or abs(int(found[1])) >= _SECONDS_LIMIT - 1:
        raise refusal(path, "has an invalid time")
    return int(found[1] + (found[2] or "")[:9].ljust(9, "0"))


def _ranges(member: tarfile.TarInfo, path: bytes) -> list[tuple[int, int]] | None:
    ranges = cast(list[tuple[int, int]] | None, member.sparse)
    if member.size < 0 or not all(0 <= at <= at + length <= member.size for at, length in ranges or ()):
        raise refusal(path, "has an invalid size")
    return ranges


def _path(text: str) -> bytes:
    if len(path := _encode(text)) > _PATH_LIMIT or b"\0" in path:
        raise refusal(path, "is too long for a path, or has a zero byte")
    return path


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
