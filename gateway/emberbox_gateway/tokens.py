"""A sandbox's tokens. They are derived from its UID, so nothing is stored and no fork shares one."""

import hmac
from enum import StrEnum
from pathlib import Path

from emberbox_api.names import TOKEN_VERSION_ANNOTATION
from emberbox_api.sandbox import Sandbox
from emberbox_node.wire import sandbox_id

_SHORTEST_KEY = 32


class Purpose(StrEnum):
    """These words go into each token, so changing one would revoke all of them."""

    TRAFFIC = "traffic"
    CONTROL = "control"


class Tokens:
    def __init__(self, key_file: Path) -> None:
        self._key = key_file.read_bytes().strip()
        if len(self._key) < _SHORTEST_KEY:
            raise OSError(f"{key_file} must hold at least {_SHORTEST_KEY} random bytes")

    def of(self, sandbox: Sandbox, purpose: Purpose) -> str:
        version = sandbox.metadata.annotations.get(TOKEN_VERSION_ANNOTATION, "")
        return self.derive(sandbox_id(sandbox.metadata.uid), purpose, version)

    def is_valid(self, given: str, sandbox: Sandbox, purpose: Purpose) -> bool:
        return same(given, self.of(sandbox, purpose))

    def is_initial(self, given: str, id: str, purpose: Purpose) -> bool:
        """Whether it is the token that this id had before any rotation. This needs no Sandbox."""
        return same(given, self.derive(id, purpose, ""))

    def sign(self, text: str) -> str:
        """For a URL that must work with no key."""
        return hmac.digest(self._key, f"v1 url {text}".encode(errors="replace"), "sha256").hex()[:40]

    def derive(self, id: str, purpose: Purpose, version: str) -> str:
        return hmac.digest(self._key, f"v1 {purpose} {id} {version}".encode(), "sha256").hex()[:40]


def same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())
