"""`kubectl_complete-sandbox`, which kubectl's own completion runs with the words typed so far."""

import asyncio
import sys
from contextlib import suppress
from typing import Any

import typer.main

from emberbox.cli.app import app
from emberbox.cli.options import DryRun, Format, client_for
from emberbox.config import Config
from emberbox.errors import EmberboxError
from emberbox_api.names import Kind

_OFFER_FILES, _NO_FILES = ":0", ":4"
_LOOKUP_SECONDS = 5
_CHOICES: dict[str, list[str]] = {"output": list(Format), "dry": list(DryRun)}


def main() -> None:
    *before, prefix = sys.argv[1:] or [""]
    candidates = _candidates(before, prefix)
    for candidate in candidates or ():
        if candidate.startswith(prefix):
            print(candidate)
    print(_OFFER_FILES if candidates is None else _NO_FILES)


def _candidates(before: list[str], prefix: str) -> list[str] | None:
    group: Any = typer.main.get_command(app)
    if not before:
        return [name for name, command in group.commands.items() if not command.hidden]
    if before[0] not in group.commands or "--" in before:
        return []
    parameters = group.commands[before[0]].params
    flags = {flag: each for each in parameters for flag in each.opts if flag.startswith("-")}
    if prefix.startswith("-"):
        return list(flags)

    given, position, pending = {}, 0, None
    for word in before[1:]:
        flag, equals, value = word.partition("=")
        if pending:
            given[pending.name], pending = word, None
        elif flag in flags and equals:
            given[flags[flag].name] = value
        elif flag in flags:
            pending = None if flags[flag].is_flag else flags[flag]
        elif not word.startswith("-"):
            position += 1
    arguments = [each for each in parameters if each.param_type_name == "argument"]
    wanted = pending or next(
        (each for at, each in enumerate(arguments) if at == position or each.name == "names"), None
    )
    name = wanted.name if wanted else ""
    if kind := {"name": Kind.SANDBOX, "names": Kind.SANDBOX, "origin": Kind.CHECKPOINT}.get(name):
        where: dict[str, Any] = {key: given.get(key) for key in ("namespace", "context", "kubeconfig")}
        return asyncio.run(_names(Config(**where), kind))
    if name in ("local", "kubeconfig"):
        return None
    return _CHOICES.get(name, [])


async def _names(config: Config, kind: Kind) -> list[str]:
    with suppress(EmberboxError, TimeoutError):
        async with asyncio.timeout(_LOOKUP_SECONDS):
            return [body["metadata"]["name"] for body in await (await client_for(config)).list(kind)]
    return []


if __name__ == "__main__":
    main()
