"""The steps that each instruction of a Dockerfile stands for."""

import math
import posixpath
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from typing import Self

from e2b_dockerfile_utils import (
    DockerfileHeredoc,
    DockerfileInstruction,
    chomp_heredoc_content,
    parse_heredoc,
)

from emberbox.building.sources import Sources, is_url, pattern_of
from emberbox.building.variables import Variables, Word
from emberbox.errors import EmberboxError
from emberbox_api.durations import to_timedelta
from emberbox_api.kube import Json
from emberbox_api.schema import shortened

_WITHOUT_EFFECT = ("EXPOSE", "LABEL", "MAINTAINER", "STOPSIGNAL", "VOLUME")
_MOUNT_SYNONYMS = {"source": "id", "src": "id", "dst": "target", "destination": "target"}
_NAME_LIMIT = 100
_LONGEST_PROBE = 60
_AS_A_PROGRAM = [
    "/bin/sh",
    "-c",
    'printf %s "$0" >/dev/shm/heredoc && chmod +x /dev/shm/heredoc && /dev/shm/heredoc',
]


@dataclass(frozen=True)
class Inputs:
    sources: Sources
    args: Mapping[str, str]
    secrets: Mapping[str, str]
    """A Secret's `NAME/KEY` for each id."""
    outer_args: Mapping[str, str | None]
    """Those from before the first FROM."""


def flags_of(instruction: DockerfileInstruction, *supported: str) -> dict[str, str]:
    flags = dict(each.removeprefix("--").partition("=")[::2] for each in instruction.flags)
    if unknown := flags.keys() - set(supported):
        raise EmberboxError(f"{instruction.name} --{min(unknown)} is not supported")
    return flags


@dataclass
class StageBuilder:
    image: str
    variables: Variables
    steps: list[Json] = field(default_factory=list)
    shell: list[str] = field(default_factory=lambda: ["/bin/sh", "-c"])
    probe: Json | None = None
    has_cmd: bool = False

    def child(self) -> Self:
        return replace(self, variables=self.variables.copy(), steps=list(self.steps), has_cmd=False)

    def take(
        self, instruction: DockerfileInstruction, inputs: Inputs, stage_of: Callable[[str], str]
    ) -> None:
        name = (
            f"line {instruction.start_line}: {shortened(' '.join(instruction.original.split()), _NAME_LIMIT)}"
        )
        self.steps += [each | {"name": name} for each in self._steps_of(instruction, inputs, stage_of)]

    def _steps_of(
        self, instruction: DockerfileInstruction, inputs: Inputs, stage_of: Callable[[str], str]
    ) -> list[Json]:
        name, arguments = instruction.name, instruction.args
        if name in _WITHOUT_EFFECT:
            return []
        if not (arguments or (instruction.json and name in ("CMD", "ENTRYPOINT"))):
            raise EmberboxError(f"{name} is not supported, or lacks its arguments")
        if name not in ("RUN", "COPY", "ADD", "HEALTHCHECK"):
            flags_of(instruction)
        match name:
            case "RUN":
                return [self._run(instruction, inputs.secrets)]
            case "COPY" | "ADD":
                return self._copy(instruction, inputs.sources, stage_of)
            case "ENV":
                return self._env(dict(zip(arguments[::3], arguments[1::3], strict=True)))
            case "ARG":
                return [step for each in arguments for step in self._arg(each, inputs)]
            case "USER" | "WORKDIR":
                word = self.variables.word(arguments[0])
                return [{"user" if name == "USER" else "workingDir": word.text} | _expansion(word)]
            case "CMD":
                self.has_cmd = True
                return [{"cmd": self._argv(arguments, instruction.json)}]
            case "ENTRYPOINT":
                # As in Docker, it drops a CMD that came from the image.
                return [{"entrypoint": self._argv(arguments, instruction.json)}] + [{"cmd": []}] * (
                    not self.has_cmd
                )
            case "SHELL" if instruction.json:
                self.shell = arguments
            case "HEALTHCHECK":
                self.probe = self._probe(instruction)
            case _:
                raise EmberboxError(f"this {name} is not supported")
        return []

    def _argv(self, arguments: list[str], is_json: bool) -> list[str]:
        return arguments if is_json else [*self.shell, " ".join(arguments)]

    def _run(self, instruction: DockerfileInstruction, secrets: Mapping[str, str]) -> Json:
        if flags_of(instruction, "mount", "network").get("network", "default") != "default":
            raise EmberboxError("RUN --network is not supported")
        *shell, script = self._argv(instruction.args, instruction.json)
        if instruction.heredocs and parse_heredoc(script.strip()):
            script = _content(instruction.heredocs[0])
            shell = _AS_A_PROGRAM if script.startswith("#!") else shell
        else:
            script += "".join(f"\n{each.content}{each.name}" for each in instruction.heredocs)
        mounts = [each.removeprefix("--mount=") for each in instruction.flags if each.startswith("--mount=")]
        lent = [secret for each in mounts if (secret := self._mount(each, secrets))]
        return (
            {"run": script}
            | ({} if shell == ["/bin/sh", "-c"] else {"shell": shell})
            | ({"secrets": lent} if lent else {})
        )

    def _mount(self, text: str, secrets: Mapping[str, str]) -> Json | None:
        """A cache mount only saves time, so a step does without it."""
        options = _mount_options(self.variables.unset_as_empty(text))
        if (kind := options.get("type", "bind")) == "cache" and "from" not in options:
            return None
        if kind != "secret":
            raise EmberboxError(f"RUN --mount=type={kind} is not supported: use COPY")
        options = _mount_options(self.variables.known(text))
        if unknown := options.keys() - {"type", "id", "target", "env", "required"}:
            raise EmberboxError(
                f"a secret's option {min(unknown)} is not supported: only the step's user can read it"
            )
        if not posixpath.isabs(path := options.get("target", "")) and path:
            raise EmberboxError("give a secret's target as an absolute path")
        id = options.get("id") or posixpath.basename(path)
        if id not in secrets:
            if options.get("required", "false").lower() not in ("false", "f", "0"):
                raise EmberboxError(f"it needs the secret {id}: give --secret {id}=SECRET/KEY")
            return None
        name, _, key = secrets[id].partition("/")
        places = {
            "env": options.get("env"),
            "path": path or (None if "env" in options else f"/run/secrets/{id}"),
        }
        return {"secretKeyRef": {"name": name, "key": key or id}} | {k: v for k, v in places.items() if v}

    def _copy(
        self, instruction: DockerfileInstruction, sources: Sources, stage_of: Callable[[str], str]
    ) -> list[Json]:
        is_add, (*given, destination) = instruction.name == "ADD", instruction.args
        flags = flags_of(instruction, "chown", "chmod", "link", "checksum" if is_add else "from")
        heredocs, copies = {each.name: each for each in instruction.heredocs}, list[Json]()
        for raw in given:
            if heredocs and (marker := parse_heredoc(raw)):
                text = _content(heredoc := heredocs[marker.name])
                copies.append(
                    sources.text(heredoc.name, self.variables.in_heredoc(text) if heredoc.expand else text)
                )
                continue
            source = self.variables.known(raw)
            if "from" in flags:
                copies.append(
                    {"stage": stage_of(self.variables.known(flags["from"])), "from": pattern_of(source)}
                )
            elif is_add and is_url(source):
                copies.append(
                    sources.url(source, flags.get("checksum") and self.variables.known(flags["checksum"]))
                )
            elif "checksum" in flags:
                raise EmberboxError("--checksum is only for a URL")
            else:
                copies += sources.local(source, is_add)
        words = {"to": self.variables.word(destination)}
        if not given or (len(given) > 1 and posixpath.basename(words["to"].text) not in ("", ".")):
            raise EmberboxError(
                "give sources and a destination. With several sources, it must end in a slash"
            )
        if "chown" in flags:
            words["owner"] = self.variables.word(flags["chown"])
        expansion = _expansion(*words.values())
        fields = {name: word.for_node(bool(expansion)) for name, word in words.items()}
        if "chmod" in flags:
            fields["mode"] = self.variables.known(flags["chmod"])
            if not re.fullmatch("0?[0-7]{3,4}", fields["mode"]):
                raise EmberboxError("give --chmod in octal, such as 755")
        return [{"copy": each | fields} | expansion for each in copies]

    def _env(self, raw: dict[str, str]) -> list[Json]:
        """A value sees the variables from before the instruction, so one that the node expands goes first."""
        words = {self.variables.known(name): self.variables.word(value) for name, value in raw.items()}
        uses = {
            name: self.variables.named_in(word.text) if word.needs else () for name, word in words.items()
        }
        readers = {name: [each for each in words if each != name and name in uses[each]] for name in words}
        try:
            order = list(TopologicalSorter(readers).static_order())
        except CycleError:
            raise EmberboxError("these variables depend on each other: set them with an ENV each") from None
        for name, word in words.items():
            self.variables.set(name, word)
        return [
            {"env": {"name": name, "value": words[name].text}} | _expansion(words[name]) for name in order
        ]

    def _arg(self, declaration: str, inputs: Inputs) -> list[Json]:
        name, has_default, default = declaration.partition("=")
        value = inputs.args.get(name, None if has_default else inputs.outer_args.get(name))
        if value is None and not has_default:
            self.variables.values.setdefault(name, None)
            return []
        self.variables.set(name, word := self.variables.word(default) if value is None else Word(value))
        return [{"arg": {"name": name, "value": word.text}} | _expansion(word)]

    def _probe(self, instruction: DockerfileInstruction) -> Json | None:
        flags = flags_of(instruction, "interval", "timeout", "start-period", "start-interval", "retries")
        kind, *command = instruction.args
        if kind.upper() == "NONE":
            return None
        if kind.upper() != "CMD" or not command:
            raise EmberboxError("write HEALTHCHECK CMD COMMAND, or HEALTHCHECK NONE")
        seconds = math.ceil(to_timedelta(flags.get("timeout", "30s")).total_seconds())
        return {
            "exec": {"command": self._argv(command, instruction.json)},
            "timeoutSeconds": min(seconds, _LONGEST_PROBE),
        }


def _mount_options(text: str) -> dict[str, str]:
    pairs = (each.partition("=")[::2] for each in text.split(","))
    return {_MOUNT_SYNONYMS.get(name.lower(), name.lower()): value for name, value in pairs}


def _expansion(*words: Word) -> Json:
    return {"expand": True} if any(each.needs for each in words) else {}


def _content(heredoc: DockerfileHeredoc) -> str:
    return chomp_heredoc_content(heredoc.content) if heredoc.chomp else heredoc.content
