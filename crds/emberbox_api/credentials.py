"""Credentials that a guest can use and cannot read, and a namespace's limits on them."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Self

from pydantic import ConfigDict, Field

from emberbox_api.names import CREDENTIAL_HOSTS_ANNOTATION, CREDENTIAL_MODELS_ANNOTATION
from emberbox_api.references import KeySelector
from emberbox_api.schema import Model, keyed_by, rule, rules

CREDENTIAL_LIMIT = 16
VALUE = "$(VALUE)"
VALUE_PATTERN = "[ -~]{8,8192}"
"""A shorter value could not be told from the rest of a response, so it could not be masked there."""

_LABEL_END = "([-a-z0-9]{0,61}[a-z0-9])?"
_HOST = f"([*][.])?([a-z0-9]{_LABEL_END}[.])+[a-z]{_LABEL_END}"
_MODEL = "[-_.:/@*a-zA-Z0-9]+"
HOST_LIST_PATTERN, MODEL_LIST_PATTERN = (
    f"^[[:space:]]*({entry}([[:space:]]*,[[:space:]]*{entry})*)?[[:space:]]*$"
    for entry in (_HOST, f"{_HOST}/{_MODEL}")
)
RESERVED_HEADERS = [
    *("accept-encoding", "connection", "content-encoding", "content-length", "content-type", "expect"),
    *("host", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"),
    *("forwarded", "x-forwarded-host", "x-host", "x-original-url", "x-rewrite-url"),
    *("x-http-method", "x-http-method-override", "x-method-override"),
]
"""They change what a request means, and a credential's header is set after the broker's checks."""

_Host = Annotated[str, Field(max_length=253, pattern=f"^{_HOST}$")]
_Header = Annotated[
    str,
    Field(
        max_length=64,
        pattern="^[-_a-zA-Z0-9]+$",
        json_schema_extra=rules(
            rule(
                f"!(self.lowerAscii().replace('_', '-') in {RESERVED_HEADERS})",
                "HTTP itself needs this header",
            )
        ),
    ),
]
_NO_STAR = rules(rule("!self.contains('*')", "a prefix has no wildcard: /v1/ covers all below it"))
_Method = Annotated[str, Field(max_length=16, pattern="^[A-Z]+$")]
_ModelPattern = Annotated[str, Field(max_length=128, pattern=f"^{_MODEL}$")]


class Allowed(Model):
    """Requests that have one of these methods, and a path with this prefix."""

    methods: Annotated[list[_Method], Field(min_length=1, max_length=8)] | None = None
    """In upper case. The default is any."""
    path_prefix: (
        Annotated[str, Field(max_length=256, pattern="^/[!-~]*$", json_schema_extra=_NO_STAR)] | None
    ) = None
    """Whole segments: `/v1` covers `/v1/models`, and not `/v10`. The default is any path."""


class Credential(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            rule("has(self.env) || has(self.setTo)", "give env or setTo, or the guest cannot use it"),
            rule(
                f"has(self.secretKeyRef) == (!has(self.setTo) || self.setTo.contains('{VALUE}'))",
                f"give secretKeyRef, and put {VALUE} in any setTo. Only a constant setTo needs neither",
            ),
        )
    )

    name: Annotated[str, Field(max_length=63, pattern="^[a-z0-9]([-a-z0-9]*[a-z0-9])?$")]
    """What refusals and the audit trail call it."""
    secret_key_ref: KeySelector | None = None
    """The value: 8 to 8,192 printable ASCII characters. A change applies within a minute."""
    env: Annotated[str, Field(max_length=128, pattern="^[_a-zA-Z][_a-zA-Z0-9]*$")] | None = None
    """The guest's variable that gets a placeholder."""
    hosts: Annotated[list[_Host], Field(min_length=1, max_length=16)]
    """The HTTPS hosts that get the value, in lower case. In *.example.com the star is one label."""
    header: _Header = "Authorization"
    """The only place where the value is put."""
    set_to: Annotated[str, Field(max_length=1024, pattern="^[!-~]([ -~]*[!-~])?$")] | None = None
    """Give every request the header with this text, such as `Bearer $(VALUE)`, whatever the guest sends."""
    allow: Annotated[list[Allowed], Field(max_length=16)] | None = None
    """The requests that may be made. The default is all."""
    models: Annotated[list[_ModelPattern], Field(max_length=32)] | None = None
    """The models that may be called, where `*` is any text. A request that names none is then refused."""

    @property
    def placeholder(self) -> str | None:
        """It follows the variable, so a process keeps a valid one when a fork names another Secret."""
        return self.env and f"emberbox-placeholder-{self.env}"

    def covers(self, host: str) -> bool:
        return matches(self.hosts, host)


Credentials = Annotated[
    list[Credential], Field(max_length=CREDENTIAL_LIMIT, json_schema_extra=keyed_by("name"))
]


class NamespaceRules(Model):
    """What an administrator allows to all the credentials of a namespace."""

    hosts: list[str] | None = None
    models: list[str] = Field(default_factory=list)
    """Each is HOST/MODEL."""

    @classmethod
    def of(cls, annotations: Mapping[str, str]) -> Self:
        """A mistake that got past the admission policy allows no host."""
        models = _entries(annotations.get(CREDENTIAL_MODELS_ANNOTATION, ""))
        if not all(re.fullmatch(f"{_HOST}/{_MODEL}", each) for each in models):
            return cls(hosts=[])
        hosts = annotations.get(CREDENTIAL_HOSTS_ANNOTATION)
        return cls(hosts=None if hosts is None else _entries(hosts), models=models)

    def why_not(self, host: str) -> str | None:
        if self.hosts is None or matches(self.hosts, host):
            return None
        return f"{host} is not in the namespace's annotation {CREDENTIAL_HOSTS_ANNOTATION}"

    def models_at(self, host: str) -> list[str] | None:
        """None if the host has no limit."""
        pairs = (each.partition("/") for each in self.models)
        return [model for pattern, _, model in pairs if matches([pattern], host)] or None


def matches(patterns: Iterable[str], host: str) -> bool:
    """As in a certificate, a star stands for one label."""
    return not {host, f"*.{host.partition('.')[2]}"}.isdisjoint(patterns)


def _entries(text: str) -> list[str]:
    return text.replace(",", " ").split()
