"""Hides a credential's value in a response. Lengths stay the same, so no framing changes."""

import re
from collections.abc import Iterable

_SIGN = re.compile(rb"[^-\w]")
_LONGEST_ESCAPE = len(r"\u002b")
_VISIBLE = bytes(range(ord("!"), ord("~") + 1))


class Masker:
    """Masks one stream. It holds back the last word, which may go on to be a value.

    To hold back only the start of a value would tell a guest whether it has guessed that start."""

    def __init__(self, values: Iterable[bytes]) -> None:
        values = list(values)
        self._patterns = [re.compile(_pattern(each)) for each in values]
        self._letters = _VISIBLE + b" " * any(b" " in each for each in values)
        self._longest = _LONGEST_ESCAPE * max(map(len, values), default=0)
        self._held = self._held_masked = b""

    def feed(self, data: bytes, is_last: bool = False) -> bytes:
        plain, masked = self._held + data, bytearray(self._held_masked + data)
        for pattern in self._patterns:
            at = 0
            while found := pattern.search(plain, at):
                masked[found.start() : found.end()], at = b"*" * len(found[0]), found.start() + 1
        cut = len(plain) if is_last else max(len(plain) - self._longest, 0)
        cut += len(plain[cut:].rstrip(self._letters))
        self._held, self._held_masked = plain[cut:], bytes(masked[cut:])
        return bytes(masked[:cut])


def mask(data: bytes, values: Iterable[bytes]) -> bytes:
    return Masker(values).feed(data, is_last=True)


def _pattern(value: bytes) -> bytes:
    """Encoders differ on which signs they escape, so each can be as it is, or as JSON or a URL has it."""

    def spellings(found: re.Match[bytes]) -> bytes:
        sign = found[0]
        literal = rb"[ +]" if sign == b" " else re.escape(sign)
        return rb"(?:(?:\\u00|%%)(?i:%02x)|\\?%s)" % (ord(sign), literal)

    return _SIGN.sub(spellings, value)
