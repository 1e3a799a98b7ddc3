"""Where things are in the store. It is one filesystem, so that links and reflinks reach across it."""

from pathlib import Path

from emberbox_agent.store import durable


class Layout:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.sandboxes = root / "sandboxes"
        self.pins = root / "pins"
        self.checkpoints = root / "checkpoints"
        self.blobs = root / "blobs"
        self.images = root / "images"
        self.shared = root / "shared"
        self.builds = root / "builds"
        self.deleted = root / "deleted"
        self.jails = root / "jails"
        self.scratch = root / "scratch"

    @property
    def cluster_addresses(self) -> Path:
        return self.root / "cluster-addresses.json"

    def create(self) -> None:
        """Make the directories, and drop whatever an earlier agent left unfinished."""
        durable.remove(self.scratch)
        for directory in vars(self).values():
            durable.make_directory(directory)
