"""What peers may read of this node. Only the operator can ask for a grant, and none outlasts the agent."""

import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from emberbox_agent.store.blobs import Blobs
from emberbox_agent.store.checkpoint import MANIFEST, Checkpoint
from emberbox_agent.transfer.protocol import RECORD
from emberbox_node.tickets import Grant


@dataclass(frozen=True)
class Readable:
    files: dict[str, Path]
    small_files: Mapping[str, Path | bytes]
    """Those that are sent whole."""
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
        small: dict[str, Path | bytes] = {MANIFEST: files[MANIFEST]}
        return self.issue_for(checkpoint.directory.name, files, small | {RECORD: record} if record else small)

    def issue_for(self, id: str, files: dict[str, Path], small_files: Mapping[str, Path | bytes]) -> Grant:
        self._by_token = {token: each for token, each in self._by_token.items() if not each.has_expired}
        token = secrets.token_urlsafe()
        self._by_token[token] = Readable(files, small_files, time.monotonic() + self._lifetime)
        return Grant(token=token, checkpoint=id)

    def find(self, token: str) -> Readable | None:
        return self._by_token.get(token)
