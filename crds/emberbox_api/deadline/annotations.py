"""The annotations that move a deadline. No other module knows their names.

Each new value counts once. The operator copies the value that it has applied to `status.deadline`, so a value
that differs from that copy is pending.
"""

import math
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from emberbox_api.names import GROUP
from emberbox_api.ttl import Deadline

_EXPIRES_AT = f"{GROUP}/expires-at"
_RENEWED_UNTIL = f"{GROUP}/renewed-until"
_WOKEN_AT = f"{GROUP}/woken-at"
_WOKEN_FOR = f"{GROUP}/woken-for"
_WOKEN_FOR_DEFAULT = f"{GROUP}/woken-for-default"

ALL = (_EXPIRES_AT, _WOKEN_AT, _WOKEN_FOR, _RENEWED_UNTIL, _WOKEN_FOR_DEFAULT)
TIMES = (_EXPIRES_AT, _RENEWED_UNTIL)
DURATIONS = (_WOKEN_FOR, _WOKEN_FOR_DEFAULT)

Patch = dict[str, str | None]
"""A merge patch of `metadata.annotations`."""


class Pending(NamedTuple):
    """The values that the operator has yet to apply, named as in `status.deadline`."""

    requested: str | None
    woken: str | None
    renewed: str | None


def pending(annotations: Mapping[str, str], applied: Deadline | None) -> Pending:
    def if_new(name: str, last: str | None) -> str | None:
        return value if (value := annotations.get(name)) and value != last else None

    applied = applied or Deadline(state="")
    return Pending(
        if_new(_EXPIRES_AT, applied.requested),
        if_new(_WOKEN_AT, applied.woken),
        if_new(_RENEWED_UNTIL, applied.renewed),
    )


def wake_duration(annotations: Mapping[str, str]) -> tuple[str | None, bool]:
    """Return the duration that comes with the latest wake, if any, and whether it is a default."""
    if chosen := annotations.get(_WOKEN_FOR):
        return chosen, False
    return annotations.get(_WOKEN_FOR_DEFAULT) or None, True


def expire_at(moment: datetime) -> Patch:
    """Replace the deadline with a chosen one."""
    return {_EXPIRES_AT: _format(moment)}


def renew_until(moment: datetime) -> Patch:
    """Put off a default deadline. It does nothing to a chosen one."""
    return {_RENEWED_UNTIL: _format(moment)}


def wake(now: datetime, seconds: float | None = None, is_default: bool = False) -> Patch:
    """Restart the clock: of an expired sandbox with its `ttl`, or of any sandbox with `seconds`."""
    patch: Patch = {_WOKEN_AT: _format(now), _WOKEN_FOR: None, _WOKEN_FOR_DEFAULT: None}
    if seconds:
        patch[_WOKEN_FOR_DEFAULT if is_default else _WOKEN_FOR] = f"{math.ceil(seconds)}s"
    return patch


def _format(moment: datetime) -> str:
    # With microseconds, because only a new value counts.
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ")
