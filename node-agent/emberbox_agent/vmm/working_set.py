"""Keeping in the page cache what a guest will want when it is next restored.

A reflink shares a file's blocks and not its cached pages. So a new checkpoint starts cold, but for the pages
that were hashed. The best guess at the rest is what the guest has read since its own restore.
"""

import itertools
import os
import re
from contextlib import suppress
from pathlib import Path

from emberbox_agent.store import durable
from emberbox_agent.store.extents import PAGE, Range

_LIMIT = 128 << 20
_MAPPINGS = 1024
"""Each block that the guest reports as free splits one in two."""
_MAPS_LIMIT = 1 << 20
_MAPPING = re.compile(rb"^(\w+)-(\w+) rw-p (\w+) .*/memory(?: \(deleted\))?$", re.MULTILINE)
_ENTRY = 8
# The last byte of an entry in pagemap has "present" and "of a file" as its first and third bits.
_READ_PAGES = re.compile(rb"[\xa0-\xbf]+")


def of(pid: int, length: int) -> list[Range]:
    """The parts of its memory file that a VMM has mapped and not written. It is only ever a hint."""
    ranges: list[Range] = []
    with (
        suppress(OSError),
        Path(f"/proc/{pid}/maps").open("rb") as maps,
        durable.opened(Path(f"/proc/{pid}/pagemap")) as pagemap,
    ):
        for found in itertools.islice(_MAPPING.finditer(maps.read(_MAPS_LIMIT)), _MAPPINGS):
            start, end, offset = (int(each, 16) for each in found.groups())
            size = min(end - start, length)
            length -= size
            entries = os.pread(pagemap, size // PAGE * _ENTRY, start // PAGE * _ENTRY)
            runs = _READ_PAGES.finditer(entries[_ENTRY - 1 :: _ENTRY])
            for run in itertools.islice(runs, _LIMIT // PAGE - len(ranges)):
                ranges.append((offset + run.start() * PAGE, offset + run.end() * PAGE))
    return ranges


def fetch(memory: Path, ranges: list[Range]) -> None:
    left = _LIMIT
    with suppress(OSError, OverflowError), durable.opened(memory) as fd:
        for start, end in ranges:
            if left > 0:
                os.posix_fadvise(fd, start, min(end - start, left), os.POSIX_FADV_WILLNEED)
            left -= end - start
