"""The parts of a node's store, opened together."""

import asyncio
from pathlib import Path

from emberbox_agent.store import usage
from emberbox_agent.store.blobs import Blobs
from emberbox_agent.store.checkpoints import Checkpoints
from emberbox_agent.store.layout import Layout
from emberbox_agent.store.verified import VerifiedFiles


class Store:
    def __init__(self, root: Path) -> None:
        self.layout = Layout(root)
        self.layout.create()
        self.verified = VerifiedFiles()
        self.blobs = Blobs(self.layout, self.verified)
        self.checkpoints = Checkpoints(self.layout, self.verified, self.blobs)
        self.gc_lock = asyncio.Lock()
        """Held to collect, and to add an image or begin to use one."""

    def free_bytes(self) -> int:
        return usage.free(self.layout.root, self.layout.root.parent)

    def total_bytes(self, used_at_most: int) -> int:
        return usage.size(self.layout.root, self.layout.root.parent, used_at_most)
