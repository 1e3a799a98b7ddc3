"""Encryption. Each object has a key that is derived from its path, so none can be passed off as another."""

import os

import zstandard
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from emberbox_node.bucket.client import DamageError

KEY_BYTES = 32
_NONCE_BYTES = 12


def derive(key: bytes, purpose: str) -> bytes:
    return HKDF(SHA256(), KEY_BYTES, salt=None, info=purpose.encode()).derive(key)


class Sealer:
    """Compresses and encrypts the pieces of one object. It is for one thread at a time."""

    def __init__(self, key: bytes, path: str) -> None:
        self.path = path
        self._cipher = AESGCM(derive(key, path))
        self._compressor = zstandard.ZstdCompressor(level=1)
        self._decompressor = zstandard.ZstdDecompressor()

    def seal(self, content: bytes) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, self._compressor.compress(content), None)

    def open(self, sealed: bytes | memoryview, limit: int) -> bytes:
        """A node that has the key may be hostile, so even a genuine piece may not be larger than `limit`."""
        try:
            compressed = self._cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], None)
            if not 0 <= zstandard.frame_content_size(compressed) <= limit:
                raise DamageError(self.path, f"has a piece of more than {limit} bytes")
            return self._decompressor.decompress(compressed)
        except (InvalidTag, ValueError, zstandard.ZstdError) as error:
            raise DamageError(self.path, "is damaged: it does not decrypt") from error
