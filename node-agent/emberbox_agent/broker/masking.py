"""Hides a credential's value in a response. Lengths stay the same, so no framing changes."""

from collections.abc import Iterable
from urllib.parse import quote


def spellings(value: str) -> set[bytes]:
    """The value as it is, in a JSON string, and in a URL."""
    in_json = value.replace("\\", "\\\\").replace('"', '\\"')
    return {each.encode() for each in (value, in_json, in_json.replace("/", "\\/"), quote(value, safe=""))}


class Masker:
    """Masks one stream. It holds back only an ending that could be the start of a value."""

    def __init__(self, values: Iterable[bytes]) -> None:
        self._values = list(values)
        self._held = self._held_masked = b""

    def feed(self, data: bytes, is_last: bool = False) -> bytes:
        plain, masked = self._held + data, bytearray(self._held_masked + data)
        for value in self._values:
            at = -1
            while (at := plain.find(value, at + 1)) >= 0:
                masked[at : at + len(value)] = b"*" * len(value)
        starts = () if is_last else (_unfinished(plain, each) for each in self._values)
        cut = min(starts, default=len(plain))
        self._held, self._held_masked = plain[cut:], bytes(masked[cut:])
        return bytes(masked[:cut])


def mask(data: bytes, values: Iterable[bytes]) -> bytes:
    return Masker(values).feed(data, is_last=True)


def _unfinished(data: bytes, value: bytes) -> int:
    """Where the earliest start of the value is that reaches the end of the data, or else that end."""
    at = max(len(data) - len(value), -1)
    while (at := data.find(value[0], at + 1)) >= 0:
        if value.startswith(data[at:]):
            return at
    return len(data)
