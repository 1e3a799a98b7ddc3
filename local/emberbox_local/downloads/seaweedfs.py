"""SeaweedFS, as conda-forge builds it. It is the local cluster's S3 server."""

from pathlib import Path

from emberbox_local.downloads import conda
from emberbox_local.downloads.cache import cached

VERSION = "4.18"


def program() -> Path:
    def fill(result: Path, scratch: Path) -> None:
        conda.install(scratch / "prefix", scratch, f"seaweedfs=={VERSION}")
        (scratch / "prefix/bin/weed").rename(result / "weed")

    return cached(f"seaweedfs-{VERSION}", f"Fetching SeaweedFS {VERSION}", fill) / "weed"
