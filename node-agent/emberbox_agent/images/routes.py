"""Where registries.conf sends a pull.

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


class Source(NamedTuple):
    repository: str
    insecure: bool

    def own(self, login: Login | None) -> Login | None:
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
    """The file's first format."""


class Routes:
    def __init__(self, registries_conf: Path | None) -> None:
        paths = [registries_conf or _SYSTEM_FILE, *sorted(_DROP_INS.glob("*.conf"))]
        files = list(map(_read, paths))
        tables = [table for file in files for table in file.registry]
        self._blocked = [
            each for file in files for each in file.registries.get("block", {}).get("registries", ())
        ]
        self._tables = {(table.prefix or table.location).rstrip("/"): table for table in tables}

    @property
    def hosts(self) -> set[str]:
        places = [table.location for table in self._tables.values()]
        places += [mirror.location for table in self._tables.values() for mirror in table.mirror]
        return {host_of(place).lower() for place in places if place}

    def places(self, repository: str) -> list[str]:
        """The repository's name at its own location, and then at each mirror."""
        table, rest = self._match(repository)
        return [each.location.rstrip("/") + rest for each in (table, *table.mirror)]

    def sources(self, reference: Reference) -> list[Source]:
        """In skopeo's order, with the mirrors first. Empty where it is for skopeo alone to say."""
        table, rest = self._match(reference.repository)
        barred = "tag-only" if reference.digest else "digest-only"
        mirrors = [each for each in table.mirror if each.pull_from_mirror != barred]
        if table.mirror_by_digest_only and not reference.digest:
            mirrors = []
        sources = [Source(each.location.rstrip("/") + rest, each.insecure) for each in (*mirrors, table)]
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
        """Its table, and what follows the table's prefix."""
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
