"""How a spec names another object."""

from typing import Annotated

from pydantic import Field

from emberbox_api.schema import NAME_LIMIT, NAME_PATTERN, Model

ObjectName = Annotated[str, Field(max_length=NAME_LIMIT, pattern=NAME_PATTERN)]
ReferenceName = Annotated[str, Field(max_length=253, pattern=NAME_PATTERN)]


class KeySelector(Model):
    """One key of an object in this namespace."""

    name: ReferenceName
    """The object's name."""
    key: Annotated[str, Field(max_length=253, pattern="^[-._a-zA-Z0-9]+$")]
    """The key."""
    optional: bool | None = None
    """If it is missing, leave it out and do not wait for it."""
