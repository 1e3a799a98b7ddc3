"""A build's output, made fit for a log and a status."""

from collections import deque
from collections.abc import Iterable

_LAST_LINES, _LAST_LINE_LENGTH = 10, 160
_LINE_LENGTH = 2000
_HIDDEN = b"[hidden]"


class Redactor:
    """A secret is found only as it was given, line by line. One that was encoded first is not."""

    def __init__(self, secrets: Iterable[bytes]) -> None:
        parts = {line.strip() for secret in secrets for line in secret.splitlines()} - {b""}
        self._parts = sorted(parts, key=len, reverse=True)
        self._unfinished = b""
        self._last: deque[str] = deque(maxlen=_LAST_LINES)
        self.offset = 0
        """How much of the output it has seen."""

    def lines(self, offset: int, output: bytes, is_last: bool) -> list[str]:
        """Return the lines that this output completes."""
        is_after_gap, self.offset = offset > self.offset, offset + len(output)
        *lines, unfinished = (self._unfinished + output).replace(b"\r", b"\n").split(b"\n")
        # A secret that is cut in two here would come after all that is shown of the line.
        unfinished = unfinished[: _LINE_LENGTH * (1 + max(map(len, self._parts), default=0))]
        lines, self._unfinished = ([*lines, unfinished], b"") if is_last else (lines, unfinished)
        # After a gap, the first line may have only the end of a secret, which would not be recognised.
        texts = [self._text(line) for line in lines[is_after_gap:] if line.strip()]
        self._last.extend(texts)
        return texts

    @property
    def last_lines(self) -> str:
        return "\n".join(each[:_LAST_LINE_LENGTH] for each in self._last)

    def _text(self, line: bytes) -> str:
        for part in self._parts:
            # Marked first, so that a short part cannot match within the word for a longer one.
            line = line.replace(part, b"\0")
        text = line[:_LINE_LENGTH].replace(b"\0", _HIDDEN).decode(errors="replace")[:_LINE_LENGTH]
        return text if text.isprintable() else "".join(each if each.isprintable() else " " for each in text)
