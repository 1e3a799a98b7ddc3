"""Lengths of time such as `90s` and `1h30m`, and moments in RFC 3339."""

import re
from datetime import datetime, timedelta
from typing import Annotated

from pydantic import Field, WithJsonSchema

from emberbox_api.schema import rule, rules

_FRACTION = "(?:[.][0-9]{1,3})?"
_PATTERN = f"^(?:([0-9]{{1,5}}{_FRACTION})h)?(?:([0-9]{{1,7}}{_FRACTION})m)?(?:([0-9]{{1,9}}{_FRACTION})s)?$"
_LONGEST_HOURS = 87600

LONGEST = timedelta(hours=_LONGEST_HOURS)
DURATION_ADVICE = f"give hours, minutes and seconds, such as 90s, 1h30m or 48h, from 1s to {_LONGEST_HOURS}h"
MOMENT_PATTERN = (
    "^[1-9][0-9]{3}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}([.][0-9]{1,9})?(Z|[-+][0-9]{2}:[0-9]{2})$"
)


def to_timedelta(duration: str) -> timedelta:
    if match := re.fullmatch(_PATTERN, duration):
        hours, minutes, seconds = (float(part or 0) for part in match.groups())
        length = timedelta(hours=hours, minutes=minutes, seconds=seconds)
        if timedelta(seconds=1) <= length <= LONGEST:
            return length
    raise ValueError(f"{duration!r} is not a duration: {DURATION_ADVICE}")


def to_moment(text: str | None) -> datetime | None:
    """Parse an RFC 3339 time. Return None for anything else."""
    try:
        return datetime.fromisoformat(text) if text and re.fullmatch(MOMENT_PATTERN, text) else None
    except ValueError:
        return None


def cel_is_duration(value: str) -> str:
    return (
        f"(type({value}) == string && {value} != '' && {value}.matches('{_PATTERN}')"
        f" && duration({value}) >= duration('1s') && duration({value}) <= duration('{_LONGEST_HOURS}h'))"
    )


# Integers pass the type check only so that the rule can tell the user to add a unit.
Duration = Annotated[
    str,
    Field(pattern=_PATTERN),
    WithJsonSchema(
        {
            "x-kubernetes-int-or-string": True,
            "maxLength": 40,
            **rules(rule(cel_is_duration("self"), DURATION_ADVICE)),
        }
    ),
]


def in_words(age: timedelta) -> str:
    """Rounded down to its largest unit."""
    seconds = max(int(age.total_seconds()), 0)
    unit, length = next(
        each for each in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)) if 2 * each[1] <= max(seconds, 2)
    )
    return f"{seconds // length} {unit}"
