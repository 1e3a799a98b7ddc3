"""From the steps of E2B's `Template` to ours. All of it is pure."""

import hashlib
import re
import shlex
from http import HTTPStatus
from typing import Annotated, Literal

from pydantic import Field

from emberbox import e2b_templates
from emberbox_api.kube import Json
from emberbox_api.schema import Text, shortened
from emberbox_api.steps import STEP_LIMIT
from emberbox_gateway.e2b.requests import Request
from emberbox_gateway.errors import HttpError

# A login shell, as on E2B. Its profile may replace PATH, so the step's own is put back in front.
_SHELL = ["sh", "-c", r'exec "$(command -v bash || echo sh)" -l -c "PATH=\$1:\$PATH; shift; $0" sh "$PATH"']
_ACCOUNT = re.compile("[a-zA-Z_][-.a-zA-Z0-9_]{0,31}")
_WAIT_FOR_PORT = re.compile(r"\bss -H?tuln (sport = |\| grep ):(\d{1,5})\b")
_ARITY = {"RUN": (1, 2), "COPY": (2, 4), "WORKDIR": (1, 1), "USER": (1, 2), "ENV": (2, 512), "ARG": (2, 512)}


class _Step(Request):
    type: Literal["RUN", "COPY", "ENV", "ARG", "WORKDIR", "USER"]
    args: list[Text] = Field(default_factory=list)
    files_hash: Annotated[str, Field(max_length=128)] = ""
    force: bool = False
    force_upload: bool = False


class Definition(Request):
    unsupported = ("fromImageRegistry",)

    from_image: str | None = None
    from_template: str | None = None
    force: bool = False
    steps: Annotated[list[_Step], Field(max_length=STEP_LIMIT)] = Field(default_factory=list)
    start_cmd: Text | None = None
    ready_cmd: Text | None = None


def context_name(scope: str, *claim: str) -> str:
    """A client's hash is only its claim, so it means something only in that very namespace."""
    return f"e2b:{hashlib.sha256(repr((scope, *claim)).encode()).hexdigest()}"


def to_template(definition: Definition, parent: Json, scope: str) -> tuple[Json, list[int]]:
    """Return `parent` with the definition's steps added, and the origin of each step."""
    inherited = [{name: value for name, value in each.items() if name != "cache"} for each in parent["steps"]]
    steps, origins = inherited, [0] * len(inherited)
    for number, step in enumerate(definition.steps, 1):
        least, most = _ARITY[step.type]
        if not least <= len(step.args) <= most or (most > 4 and len(step.args) % 2):
            raise HttpError(
                HTTPStatus.BAD_REQUEST, f"Step {number}, {step.type}, has the wrong number of arguments."
            )
        added = _translated(step, steps, scope)
        added[0] |= {"cache": False} if step.force else {}
        steps, origins = steps + added, origins + [number] * len(added)
    if definition.force:
        steps[0] |= {"cache": False}
    template = parent | {"steps": steps}
    if definition.start_cmd:
        # Only the build has its variables, as on E2B, and the start command is the build's last part.
        exports = "".join(_export(each) for each in steps if "arg" in each)
        template |= {"command": [*_SHELL, exports + definition.start_cmd], "waitFor": "sleep 20"}
    if ready := definition.ready_cmd:
        template["waitFor"] = _ready_script(ready, steps)
    return template, origins


def _translated(step: _Step, earlier: list[Json], scope: str) -> list[Json]:
    first, second, third, fourth = [*step.args, "", "", ""][:4]
    name = {"name": shortened(f"{step.type} {' '.join(first.split())}", 100)}
    user = next((each["user"] for each in reversed(earlier) if "user" in each and "run" not in each), "root")
    match step.type:
        case "RUN":
            return [name | {"run": first, "shell": _SHELL} | ({"user": second} if second else {})]
        case "COPY":
            copy = {
                "context": context_name(scope, step.files_hash),
                "from": first,
                "to": second,
                "owner": third or user,
            }
            return [name | {"copy": copy | ({"mode": fourth} if fourth else {})}]
        case "WORKDIR":
            return [name | {"workingDir": first}]
        case "USER":
            is_new = _ACCOUNT.fullmatch(first) and first not in ("root", e2b_templates.USER)
            # Until a template names a directory, that is the user's home.
            goes_home = _ACCOUNT.fullmatch(first) and not any(
                "workingDir" in each and "name" in each for each in earlier
            )
            home = {"workingDir": "/root" if first == "root" else f"/home/{first}"}
            return [
                *[e2b_templates.add_account(first)] * bool(is_new),
                name | {"user": first},
                *[home] * bool(goes_home),
            ]
    pairs = zip(step.args[::2], step.args[1::2], strict=True)
    return [
        {"name": f"ENV {key}"[:100], "arg": {"name": key, "value": _quoted(value)}, "expand": True}
        for key, value in pairs
    ]


def _quoted(value: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'


def _export(step: Json) -> str:
    name, value = step["arg"]["name"], step["arg"].get("value", "")
    if not (step.get("expand") and re.fullmatch("[a-zA-Z_][a-zA-Z0-9_]*", name)):
        return ""
    # A step expands variables and runs nothing, so neither may the shell.
    return f"export {name}=" + re.sub(r"`|\$(?![{a-zA-Z_])", r"\\\g<0>", value) + "\n"


def _ready_script(command: str, steps: list[Json]) -> str:
    if port := _WAIT_FOR_PORT.search(command):
        # Few images have `ss`. 0A is a TCP socket that listens, and 07 any of UDP.
        fallback = f"grep -qsE ':{int(port[2]):04X} 0+:0000 0[A7]' /proc/net/tcp* /proc/net/udp*"
        command = f"if command -v ss; then {command}\nelse {fallback}; fi"
    return shlex.join([*_SHELL, "".join(_export(each) for each in steps if "arg" in each) + command])
