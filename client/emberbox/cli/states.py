"""Commands that change or delete sandboxes, or move their deadlines."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from emberbox.cli import options, printing
from emberbox.cli.options import Dry, DryRun, Everywhere, Name, Names, Output, Selector, Ttl, command, tell
from emberbox.cli.printing import Json
from emberbox.config import Config
from emberbox.errors import EmberboxError
from emberbox_api.names import Kind

if TYPE_CHECKING:
    from emberbox._objects import Objects

_AT_ONCE = 32
_Seconds = Annotated[int, typer.Argument(min=0, metavar="SECONDS", help="From now.")]
_Act = Callable[["Objects", str], Awaitable[Json]]


def _add_state_command(names: tuple[str, ...], state: str, summary: str) -> None:
    async def change_state(
        config: Config,
        names: Names = None,
        selector: Selector = None,
        everywhere: Everywhere = False,
        output: Output = None,
        dry: Dry = DryRun.NONE,
    ) -> None:
        async def change(objects: "Objects", name: str) -> Json:
            return await objects.wait_until_ready(await objects.patch(name, {"spec": {"state": state}}))

        act = change if dry is DryRun.NONE else _rehearsal(state, dry)
        bodies, errors = await _for_each(config, names, selector, everywhere, act)
        printing.outcomes(bodies, state.lower(), output, dry, bool(config.wait))
        options.conclude(errors)

    change_state.__doc__ = summary
    command(*names)(change_state)


_add_state_command(("pause", "suspend"), "Paused", "Save a sandbox's memory, and free its CPU and RAM.")
_add_state_command(("stop",), "Stopped", "Shut a sandbox down, and keep its disk.")


@command("resume")
async def resume(
    config: Config,
    names: Names = None,
    ttl: Ttl = None,
    selector: Selector = None,
    everywhere: Everywhere = False,
    output: Output = None,
    dry: Dry = DryRun.NONE,
) -> None:
    """Let a paused or expired sandbox go on, or boot a stopped one."""
    from emberbox import _deadlines

    async def resume_one(objects: "Objects", name: str) -> Json:
        return await _deadlines.resume(objects, await objects.get(Kind.SANDBOX, name), ttl)

    act = resume_one if dry is DryRun.NONE else _rehearsal("Running", dry)
    bodies, errors = await _for_each(config, names, selector, everywhere, act)
    printing.outcomes(bodies, "running", output, dry, bool(config.wait))
    options.conclude(errors)


@command("timeout")
async def timeout(config: Config, name: Name, seconds: _Seconds, output: Output = None) -> None:
    """Replace a sandbox's deadline, with a later one or a sooner. It holds even while a command runs."""
    from emberbox import _deadlines
    from emberbox._objects import Objects

    body = await (objects := await Objects.of(config)).get(Kind.SANDBOX, name)
    _report_deadline(await _deadlines.replace(objects, body, seconds), output, config)


@command("refresh")
async def refresh(config: Config, name: Name, seconds: _Seconds, output: Output = None) -> None:
    """Put off a running sandbox's deadline until at least then. Its ttl.idle still applies."""
    from emberbox import _deadlines
    from emberbox._objects import Objects

    body = await (objects := await Objects.of(config)).get(Kind.SANDBOX, name)
    _report_deadline(await _deadlines.extend(objects, body, seconds), output, config)


def _report_deadline(body: Json, output: options.Format | None, config: Config) -> None:
    status, idle = body["status"], body["spec"].get("ttl", {}).get("idle")
    if status.get("phase") == "Terminating" or "expiredAt" in status.get("deadline", {}):
        outcome = "expired"
    else:
        ends = [f"at {status['expiresAt']}"] if "expiresAt" in status else []
        ends += [f"once it has been idle for {idle}"] if idle else []
        outcome = f"expires {', or '.join(ends)}" if ends else "has no deadline"
    printing.outcomes([body], outcome, output, DryRun.NONE, bool(config.wait))


def _rehearsal(state: str, dry: DryRun) -> _Act:
    async def rehearse(objects: "Objects", name: str) -> Json:
        if dry is DryRun.SERVER:
            return await objects.patch(name, {"spec": {"state": state}}, dry_run=True)
        body = await objects.get(Kind.SANDBOX, name)
        return body | {"spec": body["spec"] | {"state": state}}

    return rehearse


@command("delete", "rm")
async def delete(
    config: Config,
    names: Names = None,
    selector: Selector = None,
    everywhere: Everywhere = False,
    output: Output = None,
    dry: Dry = DryRun.NONE,
) -> None:
    """Delete sandboxes, with their memory and disks."""

    async def delete_one(objects: "Objects", name: str) -> Json:
        body = await objects.get(Kind.SANDBOX, name)
        if dry is not DryRun.CLIENT:
            uid = await objects.delete(Kind.SANDBOX, name, body["metadata"]["uid"], dry is DryRun.SERVER)
            if dry is DryRun.NONE:
                await objects.wait_until_gone(Kind.SANDBOX, name, uid)
        return body

    bodies, errors = await _for_each(config, names, selector, everywhere, delete_one)
    printing.outcomes(bodies, "deleted", output, dry, bool(config.wait))
    options.conclude(errors)


async def _for_each(
    config: Config,
    names: list[str] | None,
    selector: str | None,
    everywhere: bool,
    act: _Act,
) -> tuple[list[Json], list[str]]:
    """One that fails does not keep the others from their turn."""
    import asyncio

    from emberbox._objects import Objects

    if bool(names) == bool(selector) or (names and everywhere):
        raise EmberboxError("give either names, or -l SELECTOR with or without -A")
    objects, turns = await Objects.of(config), asyncio.Semaphore(_AT_ONCE)
    targets = [(objects.namespace, name) for name in dict.fromkeys(map(options.bare, names or ()))]
    if selector:
        found = await objects.list(Kind.SANDBOX, selector, everywhere)
        targets = [(each["metadata"]["namespace"], each["metadata"]["name"]) for each in found]
    if not targets:
        tell("No sandbox matches.")

    async def attempt(namespace: str, name: str) -> Json | str:
        try:
            async with turns:
                return await act(await Objects.of(replace(config, namespace=namespace)), name)
        except EmberboxError as error:
            return str(error)

    outcomes = await asyncio.gather(*(attempt(*target) for target in targets))
    return [each for each in outcomes if isinstance(each, dict)], [
        each for each in outcomes if isinstance(each, str)
    ]
