"""Reads registries.conf, which gives a repository its location and its mirrors.

skopeo follows the file itself. We read it to learn which hosts the administrator trusts, which of them
a login is meant for, and where skopeo would ask for a manifest.
"""

import tomllib
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from pydantic import Field, ValidationError

from emberbox_agent.images.errors import PullError
from emberbox_agent.images.logins import Login
from emberbox_agent.images.reference import Reference, host_of, is_within
from emberbox_api.schema import Model, describe

_SYSTEM_FILE = Path("/etc/containers/registries.conf")
_DROP_INS = Path("/etc/containers/registries.conf.d")


class PullSource(NamedTuple):
    repository: str
    insecure: bool

    def filter_login(self, login: Login | None) -> Login | None:
        """Return the login if it is for this source's host."""
        return login if login and login.host == host_of(self.repository) else None


class _Mirror(Model):
    location: str
    insecure: bool = False
    pull_from_mirror: str = Field(default="all", alias="pull-from-mirror")


class _Table(_Mirror):
    prefix: str = ""
    location: str = ""
    blocked: bool = False
    mirror: list[_Mirror] = Field(default_factory=list)
    mirror_by_digest_only: bool = Field(default=False, alias="mirror-by-digest-only")


class _File(Model):
    registry: list[_Table] = Field(default_factory=list)
    registries: dict[str, dict[str, list[str]]] = Field(default_factory=dict)
    """Version 1 of the format."""


class RegistriesConf:
    def __init__(self, path: Path | None) -> None:
        self.path = path
        paths = [path or _SYSTEM_FILE, *sorted(_DROP_INS.glob("*.conf"))]
        files = list(map(_read, paths))
        tables = [table for file in files for table in file.registry]
        self._blocked = [
            each for file in files for each in file.registries.get("block", {}).get("registries", ())
        ]
        self._tables = {(table.prefix or table.location).rstrip("/"): table for table in tables}

    @property
    def hosts(self) -> set[str]:
        locations = [table.location for table in self._tables.values()]
        locations += [mirror.location for table in self._tables.values() for mirror in table.mirror]
        return {host_of(location).lower() for location in locations if location}

    def locations(self, repository: str) -> list[str]:
        """Return the repository's name at its primary location, and then at each mirror."""
        table, rest = self._match(repository)
        return [each.location.rstrip("/") + rest for each in (table, *table.mirror)]

    def sources(self, reference: Reference) -> list[PullSource]:
        """Return the sources in skopeo's order, mirrors first, or none if only skopeo can decide."""
        table, rest = self._match(reference.repository)
        excluded = "tag-only" if reference.digest else "digest-only"
        mirrors = [each for each in table.mirror if each.pull_from_mirror != excluded]
        if table.mirror_by_digest_only and not reference.digest:
            mirrors = []
        sources = [PullSource(each.location.rstrip("/") + rest, each.insecure) for each in (*mirrors, table)]
        names = (reference.repository, *(each.repository for each in sources))
        is_blocked = any(
            self._match(name)[0].blocked or any(map(name.startswith, self._blocked)) for name in names
        )
        # skopeo lets a prefix end at a port, or name one tag or digest.
        has_own_table = any(
            prefix == str(reference)
            or (prefix != reference.repository and str(reference).startswith(f"{prefix}:"))
            for prefix in self._tables
        )
        return [] if is_blocked or has_own_table else sources

    def _match(self, repository: str) -> tuple[_Table, str]:
        """Return the repository's table, and the part of its name after the table's prefix."""
        for prefix in sorted(self._tables, key=len, reverse=True):
            is_wildcard = prefix.startswith("*.") and fnmatchcase(host_of(repository), prefix)
            matched = host_of(repository) if is_wildcard else prefix
            if is_within(repository, matched):
                table = self._tables[prefix]
                located = table.model_copy(update={"location": table.location or matched})
                return located, repository.removeprefix(matched)
        return _Table(location=repository), ""


def _read(path: Path) -> _File:
    try:
        with suppress(FileNotFoundError):
            return _File.model_validate(tomllib.loads(path.read_text()))
    except ValidationError as error:
        raise PullError(f"the node's {path} is malformed: {describe(error)}") from error
    except ValueError as error:
        raise PullError(f"the node's {path} is malformed: {error}") from error
    return _File()
