"""What peers may read of this node. Only the operator can ask for a grant, and none outlasts the agent."""

import secrets
import time
from dataclasses import dataclass
from pathlib import Path

from emberbox_agent.store.blobs import Blobs
from emberbox_agent.store.checkpoint import Checkpoint
from emberbox_node.tickets import Grant


@dataclass(frozen=True)
class Readable:
    files: dict[str, Path]
    record: bytes | None
    expires_at: float

    @property
    def has_expired(self) -> bool:
        return self.expires_at <= time.monotonic()


class Grants:
    def __init__(self, blobs: Blobs, lifetime: float) -> None:
        self._blobs = blobs
        self._lifetime = lifetime
        self._by_token: dict[str, Readable] = {}

    def issue(self, checkpoint: Checkpoint, record: bytes | None) -> Grant:
        names = (*checkpoint.whole_files, *checkpoint.chunked_files)
        files = {name: checkpoint.directory / name for name in names}
        files |= {blob.name: self._blobs.path(blob) for blob in checkpoint.manifest.blobs}
        self._by_token = {token: each for token, each in self._by_token.items() if not each.has_expired}
        token = secrets.token_urlsafe()
        self._by_token[token] = Readable(files, record, time.monotonic() + self._lifetime)
        return Grant(token=token, checkpoint=checkpoint.directory.name)

    def find(self, token: str) -> Readable | None:
        return self._by_token.get(token)
