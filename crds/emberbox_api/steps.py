"""The steps of a template, and the contexts and logs of its build."""

from datetime import datetime
from typing import Annotated

from pydantic import ConfigDict, Field

from emberbox_api.machine import ImageReference
from emberbox_api.references import KeySelector
from emberbox_api.schema import Model, Text, exactly_one, keyed_by, rule, rules
from emberbox_api.workload import Command, Mode, VariableName

STEP_LIMIT, STAGE_LIMIT = 256, 16
CONTEXT_LIMIT = 1 << 30
"""The most bytes in one context, as a plain tar archive."""
CONTEXT_ENTRY_LIMIT = 200_000
CONTEXT_PATTERN = "(sha256|e2b):[0-9a-f]{64}"
"""A node checks a `sha256`. An `e2b` is only what a client of E2B's API has called the content."""

PATTERN_EXPANSION = r"\$\{[^}:?+-]*[#%/]"
"""Finds what `expand` refuses, such as `${NAME%.*}`. A user's pattern could keep a node busy for ever."""

ContextName = Annotated[str, Field(max_length=71, pattern=f"^{CONTEXT_PATTERN}$")]
StageName = Annotated[str, Field(max_length=63, pattern="^[a-z0-9][-._a-z0-9]*$")]
_Word = Annotated[Text, Field(min_length=1, max_length=1024)]
_Arguments = Annotated[list[Text], Field(max_length=4096)]


class Assignment(Model):
    name: VariableName
    """Printable ASCII, without `=`."""
    value: Annotated[Text, Field(max_length=32768)] = ""
    """Its value."""


class Copy(Model):
    """Copy files into the guest. A directory's content is copied, and not the directory itself."""

    model_config = ConfigDict(json_schema_extra=rules(exactly_one("context", "stage")))

    context: ContextName | None = None
    """An archive that `kubectl sandbox build` has uploaded."""
    stage: StageName | None = None
    """An earlier stage."""
    source: Annotated[_Word, Field(alias="from")]
    """A path there, which may have wildcards."""
    to: _Word
    """The destination. A file goes into it if it is a directory, or ends in a slash."""
    owner: _Word | None = None
    """NAME, UID or either with `:GROUP`. By default files keep the owner that they have in the source."""
    mode: Mode | None = None
    """In octal, for all that is copied."""
    extract: bool | None = None
    """The source is a plain tar archive, whose content is to be copied."""


class StepSecret(Model):
    """A value that only this step can read. It is in neither the result nor the cache."""

    model_config = ConfigDict(
        json_schema_extra=rules(rule("has(self.env) || has(self.path)", "give env, path or both"))
    )

    secret_key_ref: KeySelector
    env: VariableName | None = None
    """The variable that has it."""
    path: Annotated[str, Field(max_length=1024, pattern=r"^/[^\x00]*[^/\x00]$")] | None = None
    """The file that has it."""


_ACTIONS = ("run", "copy", "env", "arg", "workingDir", "entrypoint", "cmd")


class Step(Model):
    """One action, or `user` alone."""

    model_config = ConfigDict(
        json_schema_extra=rules(
            rule(
                f"[{', '.join(f'has(self.{each})' for each in _ACTIONS)},"
                " has(self.user) && !has(self.run)].exists_one(given, given)",
                f"give exactly one of {', '.join(_ACTIONS)} and user. Only run can have a user beside it",
            ),
            rule(
                "has(self.run) || !(has(self.shell) || has(self.secrets))",
                "only a step with run can have a shell or secrets",
            ),
        )
    )

    run: Annotated[Text, Field(max_length=65536)] | None = None
    """A script. What it leaves running is killed."""
    shell: _Arguments | None = None
    """What the script is given to, as the last argument. The default is `[/bin/sh, -c]`."""
    secrets: Annotated[list[StepSecret], Field(max_length=16)] | None = None
    """Values from Secrets, for this script alone."""
    user: _Word | None = None
    """With `run`, who runs that script. Alone, who runs the later steps and the sandboxes' commands."""
    copy_files: Annotated[Copy | None, Field(alias="copy")] = None
    env: Assignment | None = None
    """A variable for the later steps, and for the sandboxes."""
    arg: Assignment | None = None
    """A variable for the later steps alone."""
    working_dir: _Word | None = None
    """Where the later steps and the sandboxes' commands run. It is made if it is missing."""
    entrypoint: _Arguments | None = None
    """In place of the image's, for `runEntrypoint`."""
    cmd: _Arguments | None = None
    """In place of the image's default arguments, for `runEntrypoint`."""
    expand: bool | None = None
    """Read quotes and `$NAME` in values, paths and users as a Dockerfile does. A script is left alone."""
    cache: bool | None = None
    """With false, this step and those after it run again."""
    name: Annotated[Text, Field(max_length=200)] | None = None
    """What the log and the status call it."""

    @property
    def command(self) -> Command:
        return [*(["/bin/sh", "-c"] if self.shell is None else self.shell), self.run or ""]


Steps = Annotated[list[Step], Field(max_length=STEP_LIMIT)]


class Stage(Model):
    """A guest that is built only so that later steps can copy from it."""

    name: StageName
    """What those steps call it."""
    image: ImageReference
    """The OCI image that it starts from."""
    steps: Steps | None = None
    """As the template's."""


Stages = Annotated[list[Stage], Field(max_length=STAGE_LIMIT, json_schema_extra=keyed_by("name"))]


class LogEntry(Model):
    """One line of a build's log."""

    time: datetime
    text: str
    is_output: bool = False
    """Whether the guest has printed it."""


class LogPage(Model):
    """The answer of `checkpoints/log`. It is empty if nothing has come within a second."""

    entries: list[LogEntry] = Field(default_factory=list)
