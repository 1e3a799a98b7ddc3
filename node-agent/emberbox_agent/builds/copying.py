"""What `copy` means: which entries it takes, and where each goes. All of it is pure."""

import posixpath
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from emberbox_agent.builds.entries import IF_MISSING, ArchiveError, Entry, Kind, Parts, parts_of

_HOP_LIMIT = 40
_LINK_DEPTH_LIMIT = 256
_WORK_OF_A_STEP = 25
_WORK_LIMIT = 100_000_000
"""For following all of a context's symlinks, in names that are compared. That takes a second or two."""


@dataclass(frozen=True)
class Destination:
    parts: Parts
    is_directory: bool
    owner: tuple[int, int] | None = None
    mode: int | None = None

    def made(self) -> Entry:
        return Entry(Kind.DIRECTORY, self.parts, IF_MISSING, *self.owner or (0, 0))

    def of(self, entry: Entry, below: Parts) -> Entry:
        uid, gid = self.owner or (entry.uid, entry.gid)
        mode = entry.mode if self.mode is None else self.mode
        return replace(entry, parts=self.parts + below, uid=uid, gid=gid, mode=mode)


def placed(entries: Callable[[], Iterable[Entry]], source: str, to: Destination) -> Iterator[Entry]:
    """A directory that matches gives its content. A file goes into `to`, or takes its name."""
    pattern, roots = parts_of(source), set[Parts]()
    for entry in entries():
        if (depth := matching_depth(pattern, entry.parts)) is not None and len(roots) < 2:
            roots.add(entry.parts[:depth])
    if not roots:
        raise ArchiveError(f"has nothing at {source}")
    for entry in entries():
        if (depth := matching_depth(pattern, entry.parts)) is None:
            continue
        if depth < len(entry.parts):
            yield to.of(entry, entry.parts[depth:])
        elif entry.kind is Kind.DIRECTORY:
            yield to.made()
        else:
            yield to.of(entry, entry.parts[-1:] if to.is_directory or len(roots) > 1 else ())


def matching_depth(pattern: Parts, parts: Parts) -> int | None:
    """How many of the first parts the pattern takes, at the least. `**` takes any number."""
    reached = {0}
    for number, wanted in enumerate(pattern, 1):
        if wanted == "**" and number < len(pattern):
            reached = set(range(min(reached), len(parts) + 1))
        else:
            reached = {
                at + 1
                for at in reached
                if at < len(parts) and (parts[at] == wanted or fnmatchcase(parts[at], wanted))
            }
        if not reached:
            return None
    return min(reached)


def require_contained(entries: Iterable[Entry]) -> None:
    """Refuse a context with a symlink that leads out of it, even by way of other symlinks."""
    links = {}
    for entry in entries:
        if any(entry.parts[:depth] in links for depth in range(min(len(entry.parts), _LINK_DEPTH_LIMIT))):
            raise ArchiveError(f"has {entry.path[:200]!r}, which is below a symlink")
        if entry.kind is Kind.SYMLINK:
            links[entry.parts] = entry.target
    work = 0

    def spend(more: int) -> None:
        nonlocal work
        if (work := work + more) > _WORK_LIMIT:
            raise ArchiveError("has symlinks that are too long or too tangled to check")

    for parts, target in links.items():
        if _escapes(parts, links, spend):
            raise ArchiveError(
                f"has the symlink {'/'.join(parts)[:200]!r}, which points outside it, to {target[:200]!r}."
                " List it in .dockerignore, or make it in a step"
            )


def _escapes(link: Parts, links: dict[Parts, str], spend: Callable[[int], None]) -> bool:
    here, ahead, hops = link[:-1], [link[-1]], 0
    while ahead and hops < _HOP_LIMIT:
        spend(len(here) + _WORK_OF_A_STEP)
        if (name := ahead.pop()) == "..":
            if not here:
                return True
            here = here[:-1]
        elif (target := links.get((*here, name))) is None:
            here = (*here, name) if name not in ("", ".") else here
        elif posixpath.isabs(target):
            return True
        else:
            ahead, hops = [*ahead, *reversed(target.split("/"))], hops + 1
    return False
