"""HTTP's `Retry-After` header, as API servers and image registries send it."""

from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime


def seconds(header: str, now: datetime) -> float | None:
    """Return the wait that the header asks for, as seconds or as a date. None if it has neither."""
    with suppress(ValueError, OverflowError):
        if header.isdecimal():
            return float(header)
        moment = parsedate_to_datetime(header)
        return max((moment.replace(tzinfo=moment.tzinfo or UTC) - now).total_seconds(), 0)
    return None
