"""The command `recover`."""

from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from emberbox.cli import options, printing
from emberbox.cli.options import AllNamespaces, client_for, command, print_stderr
from emberbox.config import Config
from emberbox.errors import EmberboxError
from emberbox_api.names import Kind

if TYPE_CHECKING:
    from emberbox.resources.recovery import Recoverable

_CONCURRENCY = 32


@command("recover")
async def recover(
    config: Config,
    names: Annotated[
        list[str] | None, typer.Argument(metavar="NAME...", help="Each a NAME, a KIND/NAME or a UID.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="All that is listed.")] = False,
    discard: Annotated[bool, typer.Option("--discard", help="Delete the data instead.")] = False,
    all_namespaces: AllNamespaces = False,
) -> None:
    """Bring back what has lost its object or its node. With no name, list that."""
    import asyncio

    from emberbox.resources import recovery

    if names and (everything or all_namespaces):
        raise EmberboxError("give either names, or --all with or without -A")
    if discard and not (names or everything):
        raise EmberboxError("say what to discard: give names, or --all")
    client, slots = await client_for(config), asyncio.Semaphore(_CONCURRENCY)
    found = await recovery.find(client, all_namespaces)
    if not found and not names:
        return print_stderr(
            f"Nothing to recover{'' if all_namespaces else f' in namespace {client.namespace}'}."
        )
    if not (names or everything):
        return _print_table(found, all_namespaces)
    chosen = _named(found, names) if names else found
    counts = Counter((each.namespace, str(each)) for each in chosen)

    async def attempt(one: "Recoverable") -> str | None:
        if (count := counts[one.namespace, str(one)]) > 1 and not discard:
            return f"{count} have the name {one}: give the UID of one"
        try:
            async with slots:
                own = await client_for(replace(config, namespace=one.namespace))
                await (recovery.discard(own, one) if discard else recovery.recover(own, one, bool(names)))
        except EmberboxError as error:
            return str(error)
        outcome = "requested" if not client.waits else "discarded" if discard else "recovered"
        print(f"{one.namespace + ' ' if all_namespaces else ''}{one} {outcome}")
        return None

    errors = []
    # A SandboxSet makes its children only when their Checkpoint is back.
    for kind in (Kind.CHECKPOINT, Kind.SANDBOX):
        errors += await asyncio.gather(*(attempt(each) for each in chosen if each.kind is kind))
    return options.raise_if_any(list(dict.fromkeys(filter(None, errors))))


def _named(found: list["Recoverable"], names: list[str]) -> list["Recoverable"]:
    chosen: dict[str, Recoverable] = {}
    for name in names:
        matches = [each for each in found if name in (each.name, str(each), each.uid)]
        if not matches:
            raise EmberboxError(
                f"there is nothing to recover under {name}: `kubectl sandbox recover` lists all"
            )
        if len(kinds := sorted(set(map(str, matches)))) > 1:
            raise EmberboxError(f"{name} can mean two things: give {' or '.join(kinds)}")
        chosen |= {each.uid: each for each in matches}
    return list(chosen.values())


def _print_table(found: list["Recoverable"], with_namespace: bool) -> None:
    rows = [
        (
            each.namespace,
            each.kind,
            each.name,
            each.phase,
            each.node or "bucket",
            f"{each.saved_at:%Y-%m-%dT%H:%M:%SZ}" if each.saved_at else "",
            each.uid,
        )[not with_namespace :]
        for each in found
    ]
    header = ("NAMESPACE", "KIND", "NAME", "STATE", "WHERE", "SAVED", "UID")
    printing.table(header[not with_namespace :], sorted(rows))
