"""Building blocks for models whose JSON schema becomes a CRD."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WithJsonSchema
from pydantic.alias_generators import to_camel
from pydantic.config import JsonDict

ERROR_LIMIT = 2048
"""The most characters in an error's message."""
_FAULT_LIMIT = 500

NAME_LIMIT = 63
NAME_PATTERN = r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"

Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
"""A string with no NUL, which can be passed to a program."""


class Model(BaseModel):
    """Snake case in Python, camel case in JSON. Unknown fields are ignored, so a newer peer is readable."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        frozen=True,
        # Each program uses a few of the models, and building the rest would slow its start.
        defer_build=True,
    )

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)


def shortened(text: str, limit: int = ERROR_LIMIT) -> str:
    """Cut out the middle, since a message often names its subject first and the cause last."""
    if len(text) <= limit:
        return text
    kept = (limit - len("...")) // 2
    return f"{text[:kept]}...{text[-kept:]}"


def describe(error: ValidationError) -> str:
    """Return one line that names the first invalid fields. It omits their values, which may be secret."""
    lines: list[str] = []
    for fault in error.errors(include_url=False, include_context=False, include_input=False):
        line = f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
        lines.append(shortened(line.replace(": Value error, ", ": ").removeprefix(": "), _FAULT_LIMIT))
        # Room is left for one more fault, and for the count of the rest.
        if len("; ".join(lines)) > ERROR_LIMIT - 2 * _FAULT_LIMIT:
            break
    rest = error.error_count() - len(lines)
    return "; ".join([*lines, f"and {rest} more"] if rest else lines)


def rule(expression: str, message: str, field_path: str | None = None) -> JsonDict:
    """A CEL rule. The message should name the fix; the API server adds the field."""
    validation: JsonDict = {"rule": expression, "message": message}
    if field_path:
        validation["fieldPath"] = field_path
    return validation


def rules(*validations: JsonDict) -> JsonDict:
    return {"x-kubernetes-validations": list(validations)}


def number_or_text(number: str, pattern: str, message: str, longest: int) -> WithJsonSchema:
    is_valid = rule(f"type(self) == int ? ({number}) : self.matches('{pattern}')", message)
    return WithJsonSchema({"x-kubernetes-int-or-string": True, "maxLength": longest, **rules(is_valid)})


def exactly_one(*fields: str) -> JsonDict:
    given = ", ".join(f"has(self.{field})" for field in fields)
    names = f"{', '.join(fields[:-1])} and {fields[-1]}"
    return rule(f"[{given}].exists_one(given, given)", f"give exactly one of {names}")


def keyed_by(field: str) -> JsonDict:
    """For a list in which no two items may have the same value of this field."""
    return {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [field]}


FIXED_SOURCE = rule("self == oldSelf", "the source cannot change: put it back, or create another object")
