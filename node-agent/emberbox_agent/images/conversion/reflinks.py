"""Lets an image share the blocks of its layers with the images that a node has already.

The kernel compares the bytes first, so a wrong table or a damaged image can only cost room. The tables have
digests that the conversion has computed, so an image cannot probe for a layer that it does not have whole.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from emberbox_agent.images.conversion import origins
from emberbox_agent.images.conversion.erofs import BLOCK
from emberbox_agent.images.conversion.origins import Run
from emberbox_agent.store import extents

_Match = tuple[int, int, int]
"""The first block in the other image and in this one, and how many there are."""


def share(image: Path, others: Iterable[Path]) -> None:
    """Each layer is shared with the image that has most of it. Without reflinks, this does nothing."""
    with image.open("r+b") as target:
        ours = _by_layer(origins.read(target.fileno()))
        best: dict[bytes, tuple[int, Path, list[_Match]]] = {}
        for other in others:
            # It may be collected or damaged meanwhile.
            with suppress(OSError), other.open("rb") as source:
                theirs = _by_layer(origins.read(source.fileno()))
                for layer in theirs.keys() & ours.keys():
                    matches = list(_matches(theirs[layer], ours[layer]))
                    found = sum(blocks for _, _, blocks in matches), other, matches
                    best[layer] = max(found, best.get(layer, found))
        for _, other, matches in best.values():
            with suppress(OSError), other.open("rb") as source:
                for match in matches:
                    extents.deduplicate(source.fileno(), target.fileno(), *(each * BLOCK for each in match))


def _by_layer(runs: Iterable[Run]) -> dict[bytes, list[Run]]:
    layers = defaultdict(list)
    for run in sorted(runs):
        layers[run.layer].append(run)
    return layers


def _matches(theirs: list[Run], ours: list[Run]) -> Iterator[_Match]:
    theirs, ours = list(theirs), list(ours)
    while theirs and ours:
        their, our = theirs[-1], ours[-1]
        start = max(their.position, our.position)
        if (blocks := min(their.position + their.blocks, our.position + our.blocks) - start) > 0:
            yield their.block + start - their.position, our.block + start - our.position, blocks
        (theirs if their.position >= our.position else ours).pop()
