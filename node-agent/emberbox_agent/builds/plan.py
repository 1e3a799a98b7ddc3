"""What a step does to an image's settings, and the key of its result in the cache. All of it is pure."""

import hashlib
import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from e2b_dockerfile_utils import ShellLex
from pydantic import Field

from emberbox_agent.errors import StalledError
from emberbox_agent.store.manifest import Image
from emberbox_api.schema import Model, shortened
from emberbox_api.status import Reason
from emberbox_api.steps import PATTERN_EXPANSION, Step
from emberbox_node.wire import Build, step_secret_key

_VARIABLES_LIMIT = 256 << 10
_TITLE_LIMIT = 120


class Position(Model):
    """How far the steps of a build have come."""

    stage: int = 0
    is_open: bool = False
    """Whether the sandbox has that stage's image and disk."""
    step: int = 0
    layer: str = ""
    """The id of what is on the disk. A step that runs again gives a new one."""
    args: dict[str, str] = Field(default_factory=dict, repr=False)
    results: dict[str, str] = Field(default_factory=dict)
    """The last layer of each stage that is finished."""
    skips_cache: bool = False

    def at_next_stage(self, build: Build) -> Self:
        results = self.results | {build.stages[self.stage].name: self.layer}
        return type(self)(stage=self.stage + 1, results=results)


@dataclass(frozen=True)
class Planned:
    step: Step
    """With its variables expanded, and its paths made absolute."""
    title: str
    image: Image
    position: Position
    """These two are as the step leaves them, but for the layer."""
    key: str | None
    """None if it does not change the disk."""

    @property
    def env(self) -> dict[str, str]:
        return variables(self.image) | self.position.args


def has_steps_left(build: Build | None, position: Position) -> bool:
    return bool(build and position.stage < len(build.stages))


def variables(image: Image) -> dict[str, str]:
    return dict(entry.partition("=")[::2] for entry in image.env if "\0" not in entry)


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def export_key(layer: str, source: str) -> str:
    return digest("export", layer, source)


def exports_of(build: Build, stage: int) -> list[str]:
    """The paths that later stages copy from this one."""
    copies = (step.copy_files for later in build.stages[stage + 1 :] for step in later.steps or ())
    return sorted(
        {absolute("/", each.source) for each in copies if each and each.stage == build.stages[stage].name}
    )


def absolute(directory: str, path: str) -> str:
    return "/" + posixpath.normpath(posixpath.join("/", directory, path)).lstrip("/")


def next_step(build: Build, position: Position, image: Image, secrets: Mapping[str, bytes]) -> Planned | None:
    """None at the end of the stage."""
    steps = build.stages[position.stage].steps or []
    if position.step == len(steps):
        return None
    step, title = steps[position.step], _title(build, position)
    try:
        step = _resolved(step, image, position)
    except (ValueError, RecursionError) as error:
        raise StalledError(
            Reason.SETUP_FAILED, f"{title} is invalid: {shortened(str(error), 500)}."
        ) from error
    image, args = _settings_after(step, image, position.args)
    if sum(map(len, (*image.env, *args.values()))) > _VARIABLES_LIMIT:
        raise StalledError(
            Reason.SETUP_FAILED, f"{title} makes the variables exceed {_VARIABLES_LIMIT} bytes."
        )
    changes = {
        "step": position.step + 1,
        "args": args,
        "skips_cache": position.skips_cache or step.cache is False,
    }
    return Planned(
        step, title, image, position.model_copy(update=changes), _key(step, image, position, secrets)
    )


def _title(build: Build, position: Position) -> str:
    stage = build.stages[position.stage]
    steps = stage.steps or []
    step = steps[position.step]
    if not (what := step.name):
        (action, detail), *_ = step.model_dump(
            exclude_none=True, exclude={"user"} if step.run else None
        ).items()
        what = f"{action} {' '.join(map(str, detail.values())) if isinstance(detail, dict) else detail}"
    where = f" in stage {stage.name}" if position.stage + 1 < len(build.stages) else ""
    what = shortened(" ".join(what.split()), _TITLE_LIMIT)
    return f"Step {position.step + 1} of {len(steps)}{where} ({what})"


def _resolved(step: Step, image: Image, position: Position) -> Step:
    def expanded(word: str) -> str:
        if step.expand and re.search(PATTERN_EXPANSION, word):
            raise ValueError("a step cannot expand a variable with a pattern")
        values = _Rationed(variables(image) | position.args)
        return ShellLex("\\", env=values, skip_unset_env=False).process_word(word) if step.expand else word

    changes: dict[str, object] = {"expand": None, "cache": None if step.cache else step.cache, "name": None}
    for field, assignment in (("env", step.env), ("arg", step.arg)):
        if assignment:
            changes[field] = assignment.model_copy(update={"value": expanded(assignment.value)})
    if step.user:
        changes["user"] = expanded(step.user)
    if step.working_dir:
        changes["working_dir"] = absolute(image.working_dir, expanded(step.working_dir))
    if copy := step.copy_files:
        if copy.stage and copy.stage not in position.results:
            raise ValueError(f"there is no earlier stage {copy.stage}")
        to = expanded(copy.to)
        slash = "/" * (posixpath.basename(to) in ("", ".", ".."))
        fields = {
            "source": absolute("/", copy.source) if copy.stage else copy.source,
            "to": absolute(image.working_dir, to) + slash,
            "owner": copy.owner and expanded(copy.owner),
        }
        changes["copy_files"] = copy.model_copy(update=fields)
    return step.model_copy(update=changes)


def _settings_after(step: Step, image: Image, args: dict[str, str]) -> tuple[Image, dict[str, str]]:
    changes: dict[str, object] = {
        "user": None if step.run is not None else step.user,
        "working_dir": step.working_dir,
        "entrypoint": step.entrypoint,
        "cmd": step.cmd,
    }
    if step.env:
        changes["env"] = list(map("=".join, (variables(image) | {step.env.name: step.env.value}).items()))
        args = {name: value for name, value in args.items() if name != step.env.name}
    if step.arg:
        args = args | {step.arg.name: step.arg.value}
    return image.model_copy(
        update={name: value for name, value in changes.items() if value is not None}
    ), args


def _key(step: Step, image: Image, position: Position, secrets: Mapping[str, bytes]) -> str | None:
    inputs: list[object]
    if step.run is not None:
        values = [secrets.get(step_secret_key(each)) for each in step.secrets or ()]
        inputs = [image.user, image.working_dir, image.env, position.args]
        inputs += [None if value is None else hashlib.sha256(value).hexdigest() for value in values]
    elif step.copy_files:
        inputs = [position.results.get(step.copy_files.stage or "")]
    elif step.working_dir:
        inputs = [image.user]
    else:
        return None
    return digest(position.layer, step.model_dump(exclude_none=True, exclude={"cache"}), inputs)


class _Rationed(Mapping[str, str]):
    """Variables that give out only so much, since one short word can name a long one many times."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self._values, self._left = values, _VARIABLES_LIMIT

    def __getitem__(self, name: str) -> str:
        self._left -= len(self._values[name])
        if self._left < 0:
            raise ValueError(f"it expands to more than {_VARIABLES_LIMIT} bytes")
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
