"""Image references, normalised so that allow-lists, logins and the cache can compare them."""

import hashlib
import re
from dataclasses import dataclass
from typing import Self

from emberbox_agent.images.errors import PullError
from emberbox_api.machine import IMAGE_PATTERN

_HUB = "docker.io"
_HUB_API = "registry-1.docker.io"
_HUB_ALIASES = ("index.docker.io", _HUB_API)


@dataclass(frozen=True)
class Reference:
    repository: str
    """With its registry, such as docker.io/library/python."""
    tag: str
    digest: str | None

    @classmethod
    def parse(cls, text: str) -> Self:
        if not re.fullmatch(IMAGE_PATTERN, text):
            raise PullError("it is not an image reference, such as python:3.12-slim")
        name, _, digest = text.partition("@")
        host, slash, path = name.partition("/")
        if not slash or not re.search(r"[.:A-Z]|^localhost$", host):
            host, path = _HUB, name
        path, _, tag = path.partition(":")
        if (host := canonical_host(host)) == _HUB and "/" not in path:
            path = f"library/{path}"
        return cls(f"{host}/{path}", tag or "latest", digest or None)

    def digest_of(self, manifest: bytes) -> str:
        """Hash a manifest with this reference's algorithm."""
        algorithm = (self.digest or "sha256").partition(":")[0]
        return f"{algorithm}:{hashlib.new(algorithm, manifest).hexdigest()}"

    def __str__(self) -> str:
        """The form that a registry is asked for. A digest replaces the tag."""
        return f"{self.repository}@{self.digest}" if self.digest else f"{self.repository}:{self.tag}"


def canonical_host(host: str) -> str:
    return _HUB if host.lower() in _HUB_ALIASES else host.lower()


def api_host(host: str) -> str:
    return _HUB_API if host == _HUB else host


def host_of(repository: str) -> str:
    return repository.partition("/")[0]


def is_within(repository: str, prefix: str) -> bool:
    """Match whole path components, so that example.com/a does not cover example.com/ab."""
    return f"{repository}/".startswith(f"{prefix}/")
