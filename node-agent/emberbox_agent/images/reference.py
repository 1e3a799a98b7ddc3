"""Image references, in the one spelling that allow-lists, logins and the cache compare."""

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
        if (host := usual_host(host)) == _HUB and "/" not in path:
            path = f"library/{path}"
        return cls(f"{host}/{path}", tag or "latest", digest or None)

    def __str__(self) -> str:
        """As a registry is asked for it: a digest makes the tag meaningless."""
        return f"{self.repository}@{self.digest}" if self.digest else f"{self.repository}:{self.tag}"


def usual_host(host: str) -> str:
    return _HUB if host.lower() in _HUB_ALIASES else host.lower()


def api_host(host: str) -> str:
    return _HUB_API if host == _HUB else host


def host_of(repository: str) -> str:
    return repository.partition("/")[0]


def is_within(repository: str, prefix: str) -> bool:
    """By whole components, so that example.com/a does not cover example.com/ab."""
    return f"{repository}/".startswith(f"{prefix}/")
