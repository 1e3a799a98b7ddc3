"""Where things are in the bucket. Each namespace has an area of its own."""

ROOT = "v1"
CLUSTER = "_cluster"
"""The area for what belongs to no namespace. No namespace can have this name."""

KEYS = "keys"
DAMAGED = "damaged"
HEADS = "heads"
IMAGES = "images"
INDEXES = "indexes"
PACKS = "packs"
PROGRAMS = "programs"


def path(*parts: str) -> str:
    return "/".join([ROOT, *parts])


PROBE = path(CLUSTER, PACKS, "probe")
"""Written to try the bucket and to read its clock. It is the only object that is ever replaced."""
