"""The last lines of a failed step of a template, made fit for a status."""

from collections.abc import Iterable

_LINES = 10
_LINE_LENGTH = 160
_HIDDEN = b"[hidden]"


def last_lines(output: bytes, secrets: Iterable[bytes]) -> str:
    """A secret is found only as it was given, line by line. One that was encoded first is not."""
    parts = {line.strip() for secret in secrets for line in secret.splitlines()} - {b""}
    for part in sorted(parts, key=len, reverse=True):
        # Marked first, so that a short part cannot match within the word for a longer one.
        output = output.replace(part, b"\0")
    lines = [line for line in output.splitlines() if line.strip()][-_LINES:]
    texts = (line.replace(b"\0", _HIDDEN).decode(errors="replace")[:_LINE_LENGTH] for line in lines)
    return "\n".join("".join(each if each.isprintable() else " " for each in text) for text in texts)
