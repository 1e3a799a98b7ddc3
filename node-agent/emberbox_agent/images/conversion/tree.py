"""The files that remain when layers are laid over each other, by the rules of OCI. It is all in memory."""

import posixpath
import stat
from collections.abc import Iterable

from emberbox_agent.images.conversion.errors import TOO_LARGE, TOO_MANY_FILES, ConversionError, refusal
from emberbox_agent.images.conversion.inode import Inode

_WHITEOUT, _OPAQUE = b".wh.", b".wh..wh..opq"
_NAME_LIMIT = 255
_HOP_LIMIT = 40


class Tree:
    def __init__(self, max_size: int, max_files: int) -> None:
        self.root = _implied_directory()
        self._size_left, self._files_left = max_size, max_files
        self._of_this_layer: set[tuple[Inode, bytes]] = set()
        """A whiteout hides only what lower layers have."""

    def apply(self, layer: Iterable[tuple[bytes, Inode | bytes]]) -> None:
        for path, entry in layer:
            parent, name = _split(path)
            if name.startswith(_WHITEOUT):
                self._white_out(parent, name)
            else:
                self._add(parent, name, entry if isinstance(entry, Inode) else self._original(path, entry))
        self._of_this_layer.clear()

    def _add(self, parent: bytes, name: bytes, inode: Inode) -> None:
        path, directory = posixpath.join(parent, name), self.root
        if not name:
            if inode.children is None:
                raise refusal(path, "is not a directory")
            _take_attributes(self.root, inode)
            return
        for step in self._resolve(parent):
            self._of_this_layer.add((directory, step))
            directory = _children(directory).get(step) or self._link(directory, step, _implied_directory())
            if directory.children is None:
                raise refusal(path, "is below something that is not a directory")
        self._of_this_layer.add((directory, name))
        present = _children(directory).get(name)
        if present and present.children is not None and inode.children is not None:
            _take_attributes(present, inode)
        else:
            self._unlink(directory, name)
            self._link(directory, name, inode)

    def _original(self, link: bytes, path: bytes) -> Inode:
        parent, name = _split(path)
        inode = self._find([*self._resolve(parent), name])
        if not inode or inode.children is not None:
            raise refusal(link, "is a hard link to a directory, or to nothing")
        return inode

    def _white_out(self, parent: bytes, marker: bytes) -> None:
        if not (directory := self._find(self._resolve(parent))) or not directory.children:
            return
        names = list(directory.children) if marker == _OPAQUE else [marker.removeprefix(_WHITEOUT)]
        pending = [(directory, name) for name in names]
        while pending:
            directory, name = entry = pending.pop()
            if entry not in self._of_this_layer:
                self._unlink(directory, name)
            else:
                kept = _children(directory)[name]
                pending += [(kept, below) for below in _children(kept)]

    def _resolve(self, path: bytes) -> list[bytes]:
        """The names on the way to `path`, which need not exist, with symlinks followed as in a chroot."""
        names: list[bytes] = []
        inodes: list[Inode | None] = [self.root]
        ahead, hops = path.split(b"/")[::-1], 0
        while ahead:
            if (name := ahead.pop()) in (b"", b"."):
                continue
            if name == b"..":
                del names[-1:], inodes[len(names) + 1 :]
            elif (inode := _children(inodes[-1]).get(name)) and inode.target:
                if (hops := hops + 1) > _HOP_LIMIT:
                    raise refusal(path, "leads through too many symlinks")
                if inode.target.startswith(b"/"):
                    del names[:], inodes[1:]
                ahead += inode.target.split(b"/")[::-1]
            else:
                names.append(name)
                inodes.append(inode)
        return names

    def _find(self, names: Iterable[bytes]) -> Inode | None:
        inode: Inode | None = self.root
        for name in names:
            inode = _children(inode).get(name)
        return inode

    def _link(self, directory: Inode, name: bytes, inode: Inode) -> Inode:
        if len(name) > _NAME_LIMIT:
            raise refusal(name, "is too long for a name")
        _children(directory)[name] = inode
        self._files_left -= 1
        self._size_left -= 0 if inode.names else inode.size
        inode.names += 1
        if self._files_left < 0 or self._size_left < 0:
            raise ConversionError(TOO_MANY_FILES if self._files_left < 0 else TOO_LARGE)
        return inode

    def _unlink(self, directory: Inode, name: bytes) -> None:
        pending = [_children(directory).pop(name)] if name in _children(directory) else []
        while pending:
            inode = pending.pop()
            inode.names -= 1
            self._files_left += 1
            self._size_left += 0 if inode.names else inode.size
            pending += _children(inode).values()


def _split(path: bytes) -> tuple[bytes, bytes]:
    """`..` goes no higher than the root, whose own name is empty."""
    return posixpath.split(posixpath.normpath(b"/" + path.lstrip(b"/")))


def _children(inode: Inode | None) -> dict[bytes, Inode]:
    return inode.children if inode and inode.children is not None else {}


def _implied_directory() -> Inode:
    return Inode(stat.S_IFDIR | 0o755, children={})


def _take_attributes(directory: Inode, of: Inode) -> None:
    directory.mode, directory.uid, directory.gid = of.mode, of.uid, of.gid
    directory.modified_ns, directory.xattrs = of.modified_ns, of.xattrs
