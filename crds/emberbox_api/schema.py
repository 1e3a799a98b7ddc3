"""Building blocks for models whose JSON schema becomes a CRD."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WithJsonSchema
from pydantic.alias_generators import to_camel
from pydantic.config import JsonDict

NAME_LIMIT = 63
NAME_PATTERN = r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"

Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
"""What a program can be given."""


class Model(BaseModel):
    """Snake case in Python, camel case in JSON. Unknown fields are ignored, so a newer peer is readable."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        frozen=True,
        # Each program uses a few of the models, and building the rest would slow its start.
        defer_build=True,
    )

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)


def describe(error: ValidationError) -> str:
    """One line that names each field at fault, and leaves out its value, which may be secret."""
    faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
    return "; ".join(fault.replace(": Value error, ", ": ").removeprefix(": ") for fault in faults)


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
