"""The files of one COPY or ADD, as a tar archive that is the same for as long as they are."""

import hashlib
import os
import posixpath
import stat
import tarfile
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from e2b_dockerfile_utils import PatternMatcher

from emberbox.errors import EmberboxError
from emberbox_api.sizes import from_bytes
from emberbox_api.steps import CONTEXT_ENTRY_LIMIT, CONTEXT_LIMIT

_PIECE = 256 << 10
_ADVICE = "List what the build does not need in .dockerignore"


class Context:
    def __init__(self, files: Mapping[str, Path]) -> None:
        """`files` has the local path of each entry, and a directory comes before its content."""
        self._files = files
        self.size = sum(tarfile.BLOCKSIZE + path.lstat().st_size for path in files.values())
        if self.size > CONTEXT_LIMIT or len(files) > CONTEXT_ENTRY_LIMIT:
            raise EmberboxError(
                f"it copies {from_bytes(self.size)} in {len(files)} files, and the limit is"
                f" {from_bytes(CONTEXT_LIMIT)} in {CONTEXT_ENTRY_LIMIT}. {_ADVICE}"
            )

    @cached_property
    def name(self) -> str:
        digest = hashlib.sha256()
        for piece in self.pieces():
            digest.update(piece)
        return f"sha256:{digest.hexdigest()}"

    def pieces(self) -> Iterator[bytes]:
        """Owners and times are left out, so that a fresh checkout still hits the cache."""
        pending = bytearray()
        for name, path in self._files.items():
            about, header = path.lstat(), tarfile.TarInfo(name)
            header.mode = stat.S_IMODE(about.st_mode)
            if stat.S_ISLNK(about.st_mode):
                header.type, header.linkname = tarfile.SYMTYPE, str(path.readlink())
            elif stat.S_ISDIR(about.st_mode):
                header.type = tarfile.DIRTYPE
            else:
                header.size = about.st_size
            pending += header.tobuf(tarfile.GNU_FORMAT, "utf-8", "surrogateescape")
            for piece in _content(path) if header.size else [b""]:
                pending += piece
                if len(pending) >= _PIECE:
                    yield bytes(pending)
                    pending.clear()
            pending += bytes(-header.size % tarfile.BLOCKSIZE)
        yield bytes(pending) + bytes(2 * tarfile.BLOCKSIZE)


class Directory:
    """The directory of a build, less what its `.dockerignore` lists."""

    def __init__(self, root: Path, dockerfile: Path) -> None:
        self._root = root.resolve()
        lists = (dockerfile.with_name(f"{dockerfile.name}.dockerignore"), root / ".dockerignore")
        text = next((each.read_text("utf-8-sig", "surrogateescape") for each in lists if each.is_file()), "")
        lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("#")]
        try:
            self._ignored = PatternMatcher(lines)
        except ValueError as error:
            raise EmberboxError(f".dockerignore is invalid: {error}") from None

    def matches(self, pattern: str) -> dict[str, Path]:
        """What a normalised pattern names. If that is a symlink, it is followed."""
        names = [""]
        for part in pattern.split("/") if pattern != "." else ():
            names = [
                posixpath.join(parent, child.name)
                for parent in names
                if (directory := self._resolved(parent)).is_dir()
                for child in sorted(directory.iterdir())
                if child.name == part or fnmatchcase(child.name, part)
            ]
        wanted = [name for name in names if not name or self._may_be_wanted(name, self._root / name)]
        return {name: path for name in wanted if (path := self._resolved(name)).is_file() or path.is_dir()}

    def trees(self, matches: Mapping[str, Path]) -> dict[str, Path]:
        return dict(entry for name, path in matches.items() for entry in self._tree(name, path))

    def _tree(self, name: str, path: Path) -> Iterator[tuple[str, Path]]:
        if path.is_symlink():
            self._require_inside(name, path)
        is_directory = path.is_dir() and not path.is_symlink()
        children = (
            [(posixpath.join(name, each.name), each) for each in sorted(path.iterdir())]
            if is_directory
            else []
        )
        below = [entry for child in children if self._may_be_wanted(*child) for entry in self._tree(*child)]
        is_ordinary = is_directory or path.is_symlink() or path.is_file()
        if is_ordinary and (below or not name or not self._is_ignored(name, path)):
            yield name or ".", path
        yield from below

    def _may_be_wanted(self, name: str, path: Path) -> bool:
        has_exception = path.is_dir() and any(map(self._ignored.may_match_under, self._names(name, path)))
        return has_exception or not self._is_ignored(name, path)

    def _is_ignored(self, name: str, path: Path) -> bool:
        return any(map(self._ignored.matches, self._names(name, path)))

    def _names(self, name: str, path: Path) -> set[str]:
        """Below a symlink to a directory, a file has two."""
        return {name, os.path.relpath(path.parent.resolve() / path.name, self._root)} - {"."}

    def _resolved(self, name: str) -> Path:
        self._require_inside(name, self._root / name)
        path = Path(os.path.realpath(self._root / name))
        is_link = path != self._root / name and path != self._root
        if is_link and self._ignored.matches(str(path.relative_to(self._root))):
            raise EmberboxError(f"{name} is a symlink to something that .dockerignore lists")
        return path

    def _require_inside(self, name: str, path: Path) -> None:
        is_absolute = path.is_symlink() and path.readlink().is_absolute()
        if is_absolute or not Path(os.path.realpath(path)).is_relative_to(self._root):
            raise EmberboxError(
                f"{name} is a symlink that points outside the directory. List it in .dockerignore, or make"
                " it with RUN"
            )


def _content(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(_PIECE), b"")
