"""Sizes such as `512Mi`, and counts of CPUs: their schema, and their value."""

import math
import re
from fractions import Fraction

from pydantic import WithJsonSchema

from emberbox_api.schema import rule, rules

MIB = 1 << 20
CPUS_PATTERN = "^([0-9]{1,7})(?:[.]0{1,3}|000m)?$"

_PATTERN = "^([0-9]{1,12}(?:[.][0-9]{1,6})?)(Ki|Mi|Gi|Ti|k|M|G|T)$"
_UNITS = {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40, "k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}


def to_mib(size: str) -> int:
    """Round up, so that nobody gets less than they asked for."""
    return -(-to_bytes(size) // MIB)


def to_bytes(size: str) -> int:
    match = re.fullmatch(_PATTERN, size)
    if not match:
        raise ValueError(f"{size!r} is not a size: give a number and a unit, such as 512Mi or 2Gi")
    return math.ceil(Fraction(match[1]) * _UNITS[match[2]])


def to_cpus(count: str) -> int:
    if not (match := re.fullmatch(CPUS_PATTERN, count)):
        raise ValueError(f"{count!r} is not a count of CPUs: give whole ones, such as 2 or 2000m")
    return int(match[1])


def from_mib(mib: int) -> str:
    return f"{mib // 1024}Gi" if mib % 1024 == 0 else f"{mib}Mi"


def from_bytes(count: int) -> str:
    """Format a size for people, rounded to one decimal."""
    unit = next((unit for unit in ("Ti", "Gi", "Mi") if count >= _UNITS[unit]), "Ki")
    return f"{count / _UNITS[unit]:.1f}".removesuffix(".0") + unit


def cel_is_size(value: str) -> str:
    return f"(type({value}) == string && {value}.matches('{_PATTERN}'))"


def cel_at_least(value: str, floor: str) -> str:
    """Return a CEL test. It passes a malformed value, which has a rule and a message of its own."""
    return f"(!{cel_is_size(value)} || !quantity({value}).isLessThan(quantity({floor})))"


def size_schema(least: str, most: str) -> WithJsonSchema:
    # Integers pass the type check only so that a rule can tell the user to add a unit.
    in_range = f"!quantity(self).isLessThan(quantity('{least}'))"
    in_range += f" && !quantity(self).isGreaterThan(quantity('{most}'))"
    return WithJsonSchema(
        {
            "x-kubernetes-int-or-string": True,
            "maxLength": 24,
            **rules(
                rule(cel_is_size("self"), "give a number and a unit, such as 512Mi or 2Gi"),
                rule(
                    f"!{cel_is_size('self')} || ({in_range})",
                    f"give a size from {least} to {most}; 1M is less than 1Mi",
                ),
            ),
        }
    )
