"""What the sources of COPY and ADD stand for: files, heredocs, archives and URLs."""

import hashlib
import posixpath
import re
import tarfile
import tempfile
import urllib.request
from pathlib import Path
from typing import IO
from urllib.parse import unquote, urlsplit

from emberbox.building.contexts import Context, Directory
from emberbox.errors import EmberboxError
from emberbox_api.kube import Json
from emberbox_api.sizes import MIB, from_bytes
from emberbox_api.steps import CONTEXT_LIMIT

_DOWNLOAD_SECONDS = 60


def is_url(source: str) -> bool:
    return bool(re.match("[a-z][a-z0-9+]*://|git@", source))


def pattern_of(source: str) -> str:
    """In a Dockerfile, `**` is only two wildcards, and a set is negated with `^`."""
    return re.sub(r"\*+", "*", source).replace("[^", "[!")


class Sources:
    """Each method returns the `context` and `from` of a step's `copy`."""

    def __init__(self, directory: Directory, scratch: Path) -> None:
        self.contexts: dict[str, Context] = {}
        self._directory, self._scratch = directory, scratch

    def local(self, source: str, extracts: bool) -> list[Json]:
        pattern = pattern_of(posixpath.normpath(source.lstrip("/") or "."))
        if pattern.split("/")[0] == "..":
            raise EmberboxError(f"{source} is outside the directory of the build")
        matches = self._directory.matches(pattern)
        archives = [name for name, path in matches.items() if extracts and _is_archive(path)]
        files = self._directory.trees({name: path for name, path in matches.items() if name not in archives})
        if not (files or archives or re.search(r"[*?[]", pattern)):
            raise EmberboxError(
                f"there is no {source} in the directory of the build, or .dockerignore lists it"
            )
        copies = [self._add(files, pattern)] if files else []
        return copies + [self._archive(matches[name]) for name in archives]

    def text(self, name: str, content: str) -> Json:
        (path := self._new_file()).write_text(content)
        path.chmod(0o644)
        return self._add({name: path}, "*")

    def url(self, source: str, checksum: str | None) -> Json:
        address = urlsplit(source)
        if address.scheme not in ("http", "https") or address.path.endswith(".git"):
            raise EmberboxError("ADD takes only HTTP and HTTPS files. For a repository, use RUN git clone")
        try:
            with urllib.request.urlopen(source, timeout=_DOWNLOAD_SECONDS) as response:
                path = self._spooled(response, source)
        except OSError as error:
            raise EmberboxError(f"cannot download {source}: {error}") from None
        with path.open("rb") as file:
            found = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
        if checksum not in (None, found):
            raise EmberboxError(f"{source} has the checksum {found}")
        path.chmod(0o600)
        return self._add({posixpath.basename(unquote(address.path)).strip(".") or "download": path}, "*")

    def _archive(self, path: Path) -> Json:
        """Decompressed here, so that no node runs a decompressor on what a user has chosen."""
        with tarfile.open(path) as archive:
            assert archive.fileobj
            archive.fileobj.seek(0)
            plain = self._spooled(archive.fileobj, path.name)  # type: ignore[arg-type]
        plain.chmod(0o600)
        return self._add({"archive.tar": plain}, "archive.tar") | {"extract": True}

    def _spooled(self, stream: IO[bytes], name: str) -> Path:
        with (path := self._new_file()).open("wb") as file:
            while piece := stream.read(MIB):
                if file.write(piece) and file.tell() > CONTEXT_LIMIT:
                    raise EmberboxError(
                        f"{name} has more than {from_bytes(CONTEXT_LIMIT)}, which is the limit"
                    )
        return path

    def _new_file(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch), "file")

    def _add(self, files: dict[str, Path], pattern: str) -> Json:
        context = Context(files)
        self.contexts[context.name] = context
        return {"context": context.name, "from": pattern}


def _is_archive(path: Path) -> bool:
    """A file of zeros passes for an empty archive."""
    if not (path.is_file() and tarfile.is_tarfile(path)):
        return False
    with tarfile.open(path) as archive:
        return bool(archive.next())
