"""A Dockerfile's stages: which of them a build needs, and the template that they make."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from e2b_dockerfile_utils import DockerfileInstruction, DockerfileSyntaxError, parse_dockerfile_ast

from emberbox.building.instructions import Inputs, StageBuilder, flags_of
from emberbox.building.sources import Sources
from emberbox.building.variables import Variables
from emberbox.errors import EmberboxError
from emberbox_api.kube import Json
from emberbox_api.machine import IMAGE_PATTERN

_PLATFORM = "linux/amd64"
_PREDEFINED = {
    f"{side}{part}": value
    for side in ("BUILD", "TARGET")
    for part, value in {"PLATFORM": _PLATFORM, "OS": "linux", "ARCH": "amd64", "VARIANT": ""}.items()
}


class _AtLineError(EmberboxError):
    pass


@dataclass
class _Stage:
    base: str
    name: str
    start: DockerfileInstruction
    instructions: list[DockerfileInstruction] = field(default_factory=list)


def to_template(
    text: str, sources: Sources, args: Mapping[str, str], secrets: Mapping[str, str], target: str | None
) -> Json:
    try:
        syntax = parse_dockerfile_ast(text)
    except DockerfileSyntaxError as error:
        raise EmberboxError(str(error)) from None
    return _Translation(syntax.instructions, syntax.escape_token, sources, args, secrets).template(target)


class _Translation:
    def __init__(
        self,
        instructions: list[DockerfileInstruction],
        escape: str,
        sources: Sources,
        args: Mapping[str, str],
        secrets: Mapping[str, str],
    ) -> None:
        self._escape, self._stages = escape, list[_Stage]()
        self._built: dict[int, StageBuilder] = {}
        self._copied_from: dict[str, Json] = {}
        """In an order in which they can be built."""
        outer = Variables(escape, dict(_PREDEFINED))
        self._inputs = Inputs(sources, args, secrets, outer.values)
        for each in instructions:
            with _at(each):
                self._sort(each, outer)

    def template(self, target: str | None) -> Json:
        if not self._stages:
            raise EmberboxError("the Dockerfile has no FROM")
        last = len(self._stages) - 1 if target is None else self._find(target, len(self._stages))
        if last is None:
            raise EmberboxError(f"the Dockerfile has no stage {target}")
        built = self._build(last)
        # With no steps, the template would fail on an image that has nothing to run.
        fields = {
            "image": built.image,
            "steps": built.steps or [{"arg": {"name": "TARGETOS", "value": "linux"}}],
        }
        optional = {"stages": list(self._copied_from.values()), "readinessProbe": built.probe}
        return fields | {"runEntrypoint": True} | {name: value for name, value in optional.items() if value}

    def _sort(self, instruction: DockerfileInstruction, outer: Variables) -> None:
        if instruction.name == "FROM":
            self._stages.append(self._begun(instruction, outer))
        elif self._stages:
            self._stages[-1].instructions.append(instruction)
        elif instruction.name == "ARG":
            for name, has_default, default in (each.partition("=") for each in instruction.args):
                value = outer.unset_as_empty(default) if has_default else outer.values.get(name)
                outer.values[name] = self._inputs.args.get(name, value)
        else:
            raise EmberboxError("only ARG can come before the first FROM")

    def _begun(self, start: DockerfileInstruction, outer: Variables) -> _Stage:
        if outer.unset_as_empty(flags_of(start, "platform").get("platform", _PLATFORM)) != _PLATFORM:
            raise EmberboxError(f"the only platform is {_PLATFORM}")
        match start.args:
            case [base]:
                return _Stage(outer.unset_as_empty(base), "", start)
            case [base, word, name] if word.upper() == "AS" and self._find(name, len(self._stages)) is None:
                return _Stage(outer.unset_as_empty(base), name.lower(), start)
        raise EmberboxError("write FROM IMAGE or FROM IMAGE AS NAME, with a name that no other stage has")

    def _find(self, name: str, before: int) -> int | None:
        return next(
            (at for at, each in enumerate(self._stages[:before]) if name and each.name == name.lower()), None
        )

    def _build(self, number: int) -> StageBuilder:
        """A stage that starts from another repeats that one's steps, which the cache then has."""
        if number not in self._built:
            stage, parent = self._stages[number], self._find(self._stages[number].base, number)
            with _at(stage.start):
                fresh = parent is None and StageBuilder(_image(stage.base), Variables(self._escape))
            builder = fresh or self._build(parent or 0).child()
            for each in stage.instructions:
                with _at(each):
                    builder.take(each, self._inputs, lambda name: self._stage_to_copy_from(name, number))
            self._built[number] = builder
        return self._built[number]

    def _stage_to_copy_from(self, source: str, before: int) -> str:
        number = int(source) if source.isdecimal() else self._find(source, len(self._stages))
        if number is not None and number >= before:
            raise EmberboxError(f"stage {source} does not come before this one")
        fields: Json
        if number is None:
            name, fields = f"image-{len(self._copied_from)}", {"image": _image(source)}
        else:
            built, name = self._build(number), self._stages[number].name
            name = name if re.fullmatch("[a-z][-._a-z0-9]{0,62}", name) else str(number)
            fields = {"image": built.image, "steps": built.steps}
        return str(
            self._copied_from.setdefault(source if number is None else name, {"name": name} | fields)["name"]
        )


def _image(reference: str) -> str:
    if reference == "scratch":
        raise EmberboxError("FROM scratch is not supported: start from a small image, such as busybox")
    if not re.fullmatch(IMAGE_PATTERN, reference):
        raise EmberboxError(f"{reference!r} is neither an earlier stage nor an image's name")
    return reference


@contextmanager
def _at(instruction: DockerfileInstruction) -> Iterator[None]:
    try:
        yield
    except _AtLineError:
        raise
    except (EmberboxError, ValueError, OSError, EOFError) as error:
        raise _AtLineError(f"Dockerfile line {instruction.start_line}: {error}") from None
