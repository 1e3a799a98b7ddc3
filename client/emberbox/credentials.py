"""A credential, as the SDK and the command lines take it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from emberbox.errors import EmberboxError

FLAG_FORM = "env=VARIABLE,secret=NAME,key=KEY,host=HOST"
_NEEDED = ("env", "secret", "key", "host")
_SINGLE = ("env", "secret", "key", "header", "name")
_FIELDS = (*_SINGLE, "host", "allow", "model")


@dataclass(frozen=True, kw_only=True)
class Credential:
    """A key of a Secret that a sandbox can use on HTTPS to these hosts, and can never read."""

    env: str
    """The guest's variable that gets a placeholder."""
    secret: str
    key: str
    hosts: Sequence[str]
    header: str = "Authorization"
    allow: Sequence[str] | None = None
    """Each is a method, a path's prefix, or both, as in "POST /v1/"."""
    models: Sequence[str] | None = None
    name: str | None = None
    """By default it is made from `env`."""

    @classmethod
    def from_flag(cls, text: str) -> Self:
        fields: defaultdict[str, list[str]] = defaultdict(list)
        for name, _, value in (each.partition("=") for each in text.split(",")):
            if name not in _FIELDS or not value or (name in _SINGLE and name in fields):
                raise EmberboxError(
                    f"--credential cannot take {name!r} here. Its form is {FLAG_FORM}, and it can add header,"
                    " name, and any number of host, allow and model"
                )
            fields[name].append(value)
        if missing := [each for each in _NEEDED if each not in fields]:
            raise EmberboxError(f"--credential lacks {' and '.join(missing)}: its form is {FLAG_FORM}")
        single = {name: values[0] for name, values in fields.items() if name in _SINGLE}
        return cls(**single, hosts=fields["host"], allow=fields.get("allow"), models=fields.get("model"))

    def to_json(self) -> dict[str, Any]:
        if any(isinstance(each, str) for each in (self.hosts, self.allow, self.models)):
            raise EmberboxError("a credential's hosts, allow and models are lists")
        if wrong := next((each for each in self.hosts if re.search("[A-Z:/]", each)), None):
            raise EmberboxError(f"{wrong!r} is not a host: give only its name, in lower case")
        fields = {
            "name": self.name or self.env.lower().replace("_", "-").strip("-")[:63],
            "secretKeyRef": {"name": self.secret, "key": self.key},
            "env": self.env,
            "hosts": list(self.hosts),
            "header": self.header,
            "allow": None if self.allow is None else list(map(_allowed, self.allow)),
            "models": None if self.models is None else list(self.models),
        }
        return {name: value for name, value in fields.items() if value is not None}


def _allowed(text: str) -> dict[str, Any]:
    methods, slash, path = text.partition("/")
    if not (methods.strip() or slash) or not re.fullmatch("[A-Z ]*", methods):
        raise EmberboxError(f'{text!r} is not methods and a path from its first slash, as in "POST /v1/"')
    return ({"methods": methods.split()} if methods.strip() else {}) | (
        {"pathPrefix": f"/{path}"} if slash else {}
    )
