"""The fields that say what runs inside a guest."""

from enum import StrEnum
from typing import Annotated

from pydantic import BeforeValidator, ConfigDict, Field

from emberbox_api.credentials import Credentials
from emberbox_api.network import Network, RateLimits
from emberbox_api.references import KeySelector
from emberbox_api.schema import Model, Text, exactly_one, keyed_by, number_or_text, rule, rules

_USER_PATTERN = "^[a-zA-Z0-9_][-.a-zA-Z0-9_@$]*(:[a-zA-Z0-9_][-.a-zA-Z0-9_@$]*)?$"
_MODE_PATTERN = "^0?[0-7]{3,4}$"

Port = Annotated[int, Field(ge=1, le=65535)]
VariableName = Annotated[str, Field(max_length=253, pattern="^[ -<>-~]+$")]
Command = Annotated[list[Text], Field(min_length=1, max_length=4096)]
User = Annotated[
    str,
    Field(max_length=256, pattern=_USER_PATTERN),
    BeforeValidator(lambda user: str(user) if isinstance(user, int) else user),
    number_or_text(
        "self >= 0", _USER_PATTERN, "give a name or a number, such as app, 1000 or app:staff", 256
    ),
]
# YAML reads 0644 as octal and 644 as decimal. The numbers refused here are all but sure to be that mistake.
Mode = Annotated[
    str,
    Field(pattern=_MODE_PATTERN),
    BeforeValidator(lambda mode: f"{mode:04o}" if isinstance(mode, int) else mode),
    number_or_text(
        "self >= 0 && self <= 511 && !(self in [400, 440, 444, 500])",
        _MODE_PATTERN,
        'give an octal mode in quotes, such as "0644"',
        5,
    ),
]


class ValueFrom(Model):
    """Where the value comes from. It is read when the sandbox starts, and never at a pause or resume."""

    model_config = ConfigDict(json_schema_extra=rules(exactly_one("secretKeyRef", "configMapKeyRef")))

    secret_key_ref: KeySelector | None = None
    """A key of a Secret."""
    config_map_key_ref: KeySelector | None = None
    """A key of a ConfigMap."""


class Variable(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            rule("!has(self.value) || !has(self.valueFrom)", "give value or valueFrom, and not both")
        )
    )

    name: VariableName
    """Printable ASCII, without `=`."""
    value: Annotated[Text, Field(max_length=32768)] | None = None
    """Taken as it is: nothing in it is expanded."""
    value_from: ValueFrom | None = None


class File(Model):
    model_config = ConfigDict(json_schema_extra=rules(exactly_one("content", "valueFrom")))

    path: Annotated[
        Text,
        Field(
            max_length=1024,
            json_schema_extra=rules(
                rule(
                    "self.startsWith('/') && !self.endsWith('/')",
                    "give the absolute path of a file, such as /etc/app.conf",
                )
            ),
        ),
    ]
    """An absolute path. Missing directories are made."""
    content: Annotated[str, Field(max_length=250_000)] | None = None
    """Its text."""
    value_from: ValueFrom | None = None
    mode: Mode | None = None
    """In octal. By default a file that exists keeps its mode, and a new one gets "0644"."""


class ExecProbe(Model):
    """Passes when a command exits with 0."""

    command: Command
    """The program and its arguments."""


class TcpProbe(Model):
    """Passes when a port accepts a connection."""

    port: Port
    """The port. The guest may listen on loopback, or on its own address."""


class HttpProbe(TcpProbe):
    """Passes when a GET has a status from 200 to 399."""

    path: Annotated[str, Field(max_length=2048, pattern="^/[!-~]*$")] | None = None
    """The path and any query, percent-encoded. The default is `/`."""


class Probe(Model):
    """The sandbox is not Ready until this has passed, once, after a cold boot or a copy."""

    model_config = ConfigDict(json_schema_extra=rules(exactly_one("exec", "httpGet", "tcpSocket")))

    exec: ExecProbe | None = None
    http_get: HttpProbe | None = None
    tcp_socket: TcpProbe | None = None
    period_seconds: Annotated[int, Field(ge=1, le=60)] = 1
    """The time between two attempts."""
    timeout_seconds: Annotated[int, Field(ge=1, le=60)] = 5
    """The timeout of one attempt."""


class Hooks(Model):
    """Commands to run around a capture. One that fails is run again, so it should be safe to repeat."""

    before_capture: Command | None = None
    """Before each pause, fork or Checkpoint. If it fails, nothing is captured."""
    after_restore: Command | None = None
    """After each resume, and in each copy. The sandbox is not Running until it has succeeded."""
    timeout_seconds: Annotated[int, Field(ge=1, le=600)] = 30
    """The timeout of each hook."""


class RestartPolicy(StrEnum):
    NEVER = "Never"
    ON_FAILURE = "OnFailure"
    ALWAYS = "Always"

    def restarts_after(self, exit_code: int) -> bool:
        return self is RestartPolicy.ALWAYS or (self is RestartPolicy.ON_FAILURE and exit_code != 0)


ONE_COMMAND = rule(
    "!has(self.command) || !has(self.runEntrypoint) || !self.runEntrypoint",
    "give command or runEntrypoint, and not both",
    ".command",
)


class GuestSpec(Model):
    command: Command | None = None
    """Run at each cold boot, and once when a fork or restore is created. The sandbox outlasts it. A change
    applies at the next cold boot."""
    run_entrypoint: bool | None = None
    """Run the image's entrypoint, in place of `command`."""
    restart_policy: RestartPolicy | None = None
    """Whether the command is started again when it ends, after a wait that doubles from 1 s to 5 min. The
    default is the source's, or Never. A change applies at once."""
    env: Annotated[list[Variable], Field(max_length=256, json_schema_extra=keyed_by("name"))] | None = None
    """Added to the image's or the source's, for every command. A change applies at the next cold boot."""
    credentials: Credentials | None = None
    """Usable in the guest, and never readable there. A change applies at once. A fork or restore has its
    source's unless it gives a list, which may be empty."""
    files: Annotated[list[File], Field(max_length=64, json_schema_extra=keyed_by("path"))] | None = None
    """Written once, at the first start, and owned by `user`. They cannot change."""
    user: User | None = None
    """Who runs commands, as NAME, UID or either with `:GROUP`. The default is the image's or the source's.
    A change applies at the next cold boot."""
    working_dir: Annotated[str, Field(max_length=1024, pattern=r"^/[^\x00]*$")] | None = None
    """Where commands run: an absolute path, which is made if it is missing. The default is the image's or
    the source's. A change applies at the next cold boot."""
    readiness_probe: Probe | None = None
    hooks: Hooks | None = None
    network: Network | None = None
    rate_limits: RateLimits | None = None
