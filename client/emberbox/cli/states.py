"""Commands that pause, stop, resume, move or delete sandboxes, or move their deadlines."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from emberbox.cli import options, printing
from emberbox.cli.options import (
    AllNamespaces,
    Dry,
    DryRun,
    Name,
    Names,
    Output,
    Selector,
    Ttl,
    client_for,
    command,
    print_stderr,
)
from emberbox.cli.printing import Json
from emberbox.config import Config
from emberbox.errors import EmberboxError
from emberbox_api.names import Kind

if TYPE_CHECKING:
    from emberbox.resources.client import ResourceClient

_CONCURRENCY = 32
_Seconds = Annotated[int, typer.Argument(min=0, metavar="SECONDS", help="From now.")]
_Action = Callable[["ResourceClient", str], Awaitable[Json]]


def _add_state_command(names: tuple[str, ...], state: str, summary: str) -> None:
    async def set_state(
        config: Config,
        names: Names = None,
        durable: options.Durable = False,
        selector: Selector = None,
        all_namespaces: AllNamespaces = False,
        output: Output = None,
        dry: Dry = DryRun.NONE,
    ) -> None:
        async def set_one(client: "ResourceClient", name: str) -> Json:
            ready = await client.wait_until_ready(await client.patch_spec(name, state=state))
            return await client.wait_until_durable(ready) if durable else ready

        action = set_one if dry is DryRun.NONE else _dry_run(state, dry)
        await _for_each(config, names, selector, all_namespaces, action, state.lower(), output, dry)

    set_state.__doc__ = summary
    command(*names)(set_state)


_add_state_command(("pause", "suspend"), "Paused", "Save a sandbox's memory, and free its CPU and RAM.")
_add_state_command(("stop",), "Stopped", "Shut a sandbox down, and keep its disk.")


@command("resume")
async def resume(
    config: Config,
    names: Names = None,
    ttl: Ttl = None,
    selector: Selector = None,
    all_namespaces: AllNamespaces = False,
    output: Output = None,
    dry: Dry = DryRun.NONE,
) -> None:
    """Resume a paused or expired sandbox, or boot a stopped one."""
    from emberbox.resources import deadlines

    async def resume_one(client: "ResourceClient", name: str) -> Json:
        return await deadlines.resume(client, await client.get(Kind.SANDBOX, name), ttl)

    action = resume_one if dry is DryRun.NONE else _dry_run("Running", dry)
    await _for_each(config, names, selector, all_namespaces, action, "running", output, dry)


@command("move")
async def move(
    config: Config,
    names: Names = None,
    to: Annotated[
        str | None, typer.Option(metavar="NODE", help="The node. By default, the best other one.")
    ] = None,
    selector: Selector = None,
    all_namespaces: AllNamespaces = False,
    output: Output = None,
) -> None:
    """Move a sandbox to another node. Its processes, id, URLs and deadline stay."""
    from emberbox.resources import moves

    async def move_one(client: "ResourceClient", name: str) -> Json:
        sandbox = await client.get(Kind.SANDBOX, name)
        if to and to == sandbox["status"].get("nodeName"):
            print_stderr(f"{name} is already on {to}.")
        return await moves.move(client, sandbox, to)

    await _for_each(config, names, selector, all_namespaces, move_one, "moved", output, DryRun.NONE)


@command("timeout")
async def timeout(config: Config, name: Name, seconds: _Seconds, output: Output = None) -> None:
    """Set a sandbox's deadline, earlier or later. It applies even while a command runs."""
    from emberbox.resources import deadlines

    body = await (client := await client_for(config)).get(Kind.SANDBOX, name)
    _print_deadline(await deadlines.set_timeout(client, body, seconds), output, config)


@command("refresh")
async def refresh(config: Config, name: Name, seconds: _Seconds, output: Output = None) -> None:
    """Give a running sandbox at least this much time. Its ttl.idle still applies."""
    from emberbox.resources import deadlines

    body = await (client := await client_for(config)).get(Kind.SANDBOX, name)
    _print_deadline(await deadlines.refresh(client, body, seconds), output, config)


@command("delete", "rm")
async def delete(
    config: Config,
    names: Names = None,
    selector: Selector = None,
    all_namespaces: AllNamespaces = False,
    output: Output = None,
    dry: Dry = DryRun.NONE,
    every: Annotated[bool, typer.Option("--all", help="Every sandbox of the namespace.")] = False,
    ignore_not_found: Annotated[
        bool, typer.Option("--ignore-not-found", help="Skip what is not there.")
    ] = False,
) -> None:
    """Delete sandboxes, with their memory and disks."""

    async def delete_one(client: "ResourceClient", name: str) -> Json:
        body = await client.get(Kind.SANDBOX, name)
        if dry is not DryRun.CLIENT:
            uid = await client.delete(Kind.SANDBOX, name, body["metadata"]["uid"], dry is DryRun.SERVER)
            if dry is DryRun.NONE:
                await client.wait_until_gone(Kind.SANDBOX, name, uid)
        return body

    if every and (names or selector or all_namespaces):
        raise EmberboxError("give --all without names, -l or -A")
    if every or (names and ignore_not_found):
        present = [each["metadata"]["name"] for each in await (await client_for(config)).list(Kind.SANDBOX)]
        if not (names := [each for each in map(options.strip_kind, names or present) if each in present]):
            return
    await _for_each(config, names, selector, all_namespaces, delete_one, "deleted", output, dry)


def _print_deadline(body: Json, output: options.Format | None, config: Config) -> None:
    from emberbox.resources import deadlines

    status, idle = body["status"], body["spec"].get("ttl", {}).get("idle")
    if status.get("phase") == "Terminating" or deadlines.has_expired(body):
        outcome = "expired"
    else:
        ends = [f"at {status['expiresAt']}"] if "expiresAt" in status else []
        ends += [f"once it has been idle for {idle}"] if idle else []
        outcome = f"expires {', or '.join(ends)}" if ends else "has no deadline"
    printing.outcomes([body], outcome, output, DryRun.NONE, bool(config.wait))


def _dry_run(state: str, dry: DryRun) -> _Action:
    async def preview(client: "ResourceClient", name: str) -> Json:
        if dry is DryRun.SERVER:
            return await client.patch_spec(name, dry_run=True, state=state)
        body = await client.get(Kind.SANDBOX, name)
        return body | {"spec": body["spec"] | {"state": state}}

    return preview


async def _for_each(
    config: Config,
    names: list[str] | None,
    selector: str | None,
    all_namespaces: bool,
    action: _Action,
    outcome: str,
    output: options.Format | None,
    dry: DryRun,
) -> None:
    """Act on the selected sandboxes at once, and print the results. One failure does not stop the others."""
    import asyncio

    if bool(names) == bool(selector) or (names and all_namespaces):
        raise EmberboxError("give either names, or -l SELECTOR with or without -A")
    client, slots = await client_for(config), asyncio.Semaphore(_CONCURRENCY)
    targets = [(client.namespace, name) for name in dict.fromkeys(map(options.strip_kind, names or ()))]
    if selector:
        found = await client.list(Kind.SANDBOX, selector, all_namespaces)
        targets = [(each["metadata"]["namespace"], each["metadata"]["name"]) for each in found]
    if not targets:
        print_stderr("No sandbox matches.")

    async def attempt(namespace: str, name: str) -> Json | str:
        try:
            async with slots:
                return await action(await client_for(replace(config, namespace=namespace)), name)
        except EmberboxError as error:
            return str(error)

    results = await asyncio.gather(*(attempt(*target) for target in targets))
    printing.outcomes(
        [each for each in results if isinstance(each, dict)], outcome, output, dry, client.waits
    )
    options.raise_if_any([each for each in results if isinstance(each, str)])
