"""The files that a step copies, read from a context or from a stage's export. None is unpacked on the node.

Between the node and `guest/copier`, an entry is a `_RECORD` (kind, mode, lengths of the path and of the
extended attributes, uid, gid, time of modification, size), its path, its extended attributes, and then its
content or a symlink's target.
"""

import os
import re
import tarfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from struct import Struct
from typing import IO, cast

from emberbox_api.steps import CONTEXT_ENTRY_LIMIT

PATH_LIMIT = 4095
IF_MISSING = 0xFFFF
"""As a directory's mode: make it if it is missing, and otherwise leave it as it is."""

_RECORD = Struct("<BHHIIIqQ")
_XATTRS_LIMIT = 128 << 10
_PORTABLE_XATTR = re.compile(r"SCHILY\.xattr\.(user\.[^\0]+|security\.capability)")
_HEADER_LIMIT, _ALL_HEADERS_LIMIT = 64 << 10, 512 << 20
_GLOBAL_FIELD_LIMIT = 16
_ID_LIMIT = (1 << 32) - 1
_TIME_LIMIT = 1 << 33

Parts = tuple[str, ...]


class ArchiveError(Exception):
    """Its message continues a sentence whose subject is the archive."""


class Kind(IntEnum):
    FILE = 1
    DIRECTORY = 2
    SYMLINK = 3


@dataclass(frozen=True, slots=True)
class Entry:
    kind: Kind
    parts: Parts
    mode: int
    uid: int = 0
    gid: int = 0
    modified: int = 0
    size: int = 0
    offset: int = 0
    """Where a file's content is in the archive."""
    target: str = ""
    xattrs: bytes = b""
    """As the copier packs them. Only a guest looks inside."""

    @property
    def path(self) -> str:
        return "/".join(self.parts)

    def pack(self) -> bytes:
        """All but a file's content."""
        path, target = os.fsencode(f"/{self.path}"), os.fsencode(self.target)
        if len(path) > PATH_LIMIT:
            raise ArchiveError(f"would make a path of more than {PATH_LIMIT} bytes")
        size = len(target) or self.size
        lengths = len(path), len(self.xattrs)
        record = _RECORD.pack(self.kind, self.mode, *lengths, self.uid, self.gid, self.modified, size)
        return record + path + self.xattrs + target


def parts_of(path: str) -> Parts:
    parts = tuple(each for each in path.split("/") if each not in ("", "."))
    if ".." in parts or "\0" in path or len(os.fsencode(path)) > PATH_LIMIT:
        raise ArchiveError(f"has the path {path[:200]!r}, which has `..` or is too long")
    return parts


def of_tar(fd: int, start: int, size: int) -> Iterator[Entry]:
    """The entries of the plain tar archive that is in this range of the file."""
    files: dict[Parts, Entry] = {}
    try:
        with tarfile.open(fileobj=cast(IO[bytes], _Headers(fd, start, size)), mode="r:") as archive:
            for count, member in enumerate(iter(archive.next, None)):
                # It would keep every header.
                archive.members.clear()  # type: ignore[attr-defined]
                if count >= CONTEXT_ENTRY_LIMIT or len(archive.pax_headers) > _GLOBAL_FIELD_LIMIT:
                    raise ArchiveError(f"has more than {CONTEXT_ENTRY_LIMIT} entries, or oversized headers")
                if member.isreg() and not 0 <= member.size <= size - member.offset_data:
                    raise ArchiveError("is cut short")
                if entry := _of_member(member, start, files, _xattrs(member, archive.pax_headers)):
                    if entry.kind is Kind.FILE:
                        files[entry.parts] = entry
                    yield entry
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise ArchiveError(f"is not a plain tar archive: {str(error)[:200]}") from error


def of_export(fd: int) -> Iterator[Entry]:
    """The entries that a guest has written."""
    at, end = 0, os.fstat(fd).st_size
    while at < end:
        head = os.pread(fd, _RECORD.size, at).ljust(_RECORD.size, b"\0")
        kind, mode, path_length, xattrs_length, uid, gid, modified, size = _RECORD.unpack(head)
        start = at + _RECORD.size
        offset = start + path_length + xattrs_length
        is_oversized = xattrs_length > _XATTRS_LIMIT or (kind != Kind.FILE and size > PATH_LIMIT)
        if (at := offset + size) > end or kind not in list(Kind) or is_oversized:
            raise ArchiveError("is malformed")
        rest = os.pread(fd, offset - start, start)
        parts = parts_of(os.fsdecode(rest[:path_length]))
        entry = Entry(Kind(kind), parts, mode & 0o7777, uid, gid, modified, xattrs=rest[path_length:])
        if kind == Kind.SYMLINK:
            entry = replace(entry, target=os.fsdecode(os.pread(fd, size, offset)))
        yield replace(entry, size=size, offset=offset) if kind == Kind.FILE else entry


def _of_member(member: tarfile.TarInfo, start: int, files: dict[Parts, Entry], xattrs: bytes) -> Entry | None:
    """None for a device or a pipe."""
    parts = parts_of(member.name)
    if member.islnk():
        if not (original := files.get(parts_of(member.linkname))):
            raise ArchiveError(f"has the hard link {member.name[:200]!r}, to a file that it lacks")
        return replace(original, parts=parts)
    is_odd = member.issym() and not 0 < len(os.fsencode(member.linkname)) <= PATH_LIMIT
    if is_odd or member.issparse() or not all(0 <= id < _ID_LIMIT for id in (member.uid, member.gid)):
        raise ArchiveError(f"has {member.name[:200]!r}, which is sparse or has an invalid owner or target")
    modified = min(max(int(member.mtime), 0), _TIME_LIMIT)
    entry = Entry(Kind.DIRECTORY, parts, member.mode & 0o7777, member.uid, member.gid, modified)
    if member.issym():
        return replace(entry, kind=Kind.SYMLINK, target=member.linkname)
    if member.isreg():
        return replace(
            entry, kind=Kind.FILE, size=member.size, offset=start + member.offset_data, xattrs=xattrs
        )
    return replace(entry, xattrs=xattrs) if member.isdir() else None


def _xattrs(member: tarfile.TarInfo, global_fields: Mapping[str, str]) -> bytes:
    """Its own, of the kinds that mean the same on any machine."""
    packed = b""
    for key, text in member.pax_headers.items():
        if _PORTABLE_XATTR.fullmatch(key) and key not in global_fields:
            name, value = os.fsencode(key.removeprefix("SCHILY.xattr.")), os.fsencode(text)
            packed += name + b"\0" + len(value).to_bytes(4, "little") + value
    if len(packed) > _XATTRS_LIMIT:
        raise ArchiveError("has oversized headers")
    return packed


class _Headers:
    """A range of a file for `tarfile`, which reads only headers from it, and would take them at any size."""

    def __init__(self, fd: int, start: int, size: int) -> None:
        self._fd, self._start, self._size = fd, start, size
        self._at = self._total = 0

    def tell(self) -> int:
        return self._at

    def seek(self, at: int) -> None:
        self._at = at

    def read(self, length: int) -> bytes:
        self._total += length
        if not 0 <= length <= _HEADER_LIMIT or self._total > _ALL_HEADERS_LIMIT or self._at < 0:
            raise ArchiveError("has oversized headers")
        data = os.pread(self._fd, max(min(length, self._size - self._at), 0), self._start + self._at)
        self._at += len(data)
        return data
