"""Commands that make objects: `start`, `fork` and `checkpoint`. And `connect`."""

import os
from typing import TYPE_CHECKING, Annotated

import typer

import emberbox
from emberbox.cli import options, printing
from emberbox.cli.options import (
    Dry,
    DryRun,
    Env,
    Labels,
    Name,
    Output,
    Ttl,
    User,
    Workdir,
    command,
    pairs,
    tell,
)
from emberbox.cli.printing import Json
from emberbox.config import DEFAULT_TTL, Config
from emberbox.errors import ApiError, EmberboxError
from emberbox_api.names import Kind

if TYPE_CHECKING:
    from emberbox._objects import Objects

_SHELL = "if command -v bash >/dev/null; then exec bash; else exec sh; fi"
_NOT_FOUND = 404


@command("start")
async def start(
    config: Config,
    name: Name,
    main: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="Its spec.command.")
    ] = None,
    image: Annotated[str | None, typer.Option(metavar="REF", help="The image to boot.")] = None,
    origin: Annotated[str | None, typer.Option("--from", metavar="CHECKPOINT", help="Restore this.")] = None,
    cpu: Annotated[int | None, typer.Option(help="Virtual CPUs.")] = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="RAM, such as 1Gi.")] = None,
    disk: Annotated[str | None, typer.Option(metavar="SIZE", help="Writable space, such as 8Gi.")] = None,
    env: Env = None,
    user: User = None,
    workdir: Workdir = None,
    ttl: Ttl = None,
    labels: Labels = None,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Open no shell.")] = False,
    output: Output = None,
    dry: Dry = DryRun.NONE,
) -> int:
    """Create a sandbox, or start one that exists, and open a shell.

    A new one is paused once it has not been used for 300 s. With --ttl it is paused that long after each
    start, unless a shell is attached. --ttl 0 gives it no ttl."""
    from emberbox import _specs
    from emberbox._objects import Objects

    if image and origin:
        raise EmberboxError("give --image or --from, and not both")
    body = _specs.sandbox(
        name,
        {
            "image": image,
            "checkpoint": origin,
            "cpu": cpu,
            "memory": memory,
            "disk": disk,
            "command": main,
            "env": pairs("--env", env),
            "user": user,
            "working_dir": workdir,
            "ttl": DEFAULT_TTL if ttl is None else ttl,
            "labels": pairs("--label", labels),
        },
    )
    if dry is DryRun.CLIENT:
        if not (image or origin):
            raise EmberboxError("a manifest needs --image or --from")
        body["metadata"] |= {"namespace": config.namespace} if config.namespace else {}
    else:
        objects = await Objects.of(config)
        body, is_new = await _create_or_change(objects, body, ttl, dry is DryRun.SERVER)
        if dry is DryRun.NONE:
            body = await _running(objects, body, None if is_new else ttl)
    if detach or output or dry is not DryRun.NONE or not config.wait:
        printing.outcomes([body], "running", output, dry, bool(config.wait))
        return 0
    return await _shell(config, name, None)


@command("connect", "cn")
async def connect(config: Config, name: Name, user: User = None) -> int:
    """Open a shell in a sandbox, and resume it first if it is paused. It is left at least 300 s."""
    from emberbox._objects import Objects

    objects = await Objects.of(config)
    body = await objects.get(Kind.SANDBOX, name)
    if body["spec"]["state"] == "Stopped":
        raise EmberboxError(f"Sandbox {name} is Stopped: `kubectl sandbox start {name}` boots it")
    await _running(objects, body, at_least=DEFAULT_TTL)
    return await _shell(config, name, user, DEFAULT_TTL)


@command("fork")
async def fork(
    config: Config,
    name: Name,
    child: Annotated[str | None, typer.Option("--as", metavar="CHILD", help="The name of the copy.")] = None,
    count: Annotated[int | None, typer.Option(min=1, max=100, help="Make this many, of one moment.")] = None,
    ttl: Annotated[
        int | None, typer.Option(min=0, metavar="SECONDS", help="If not the source's; 0 for none.")
    ] = None,
    labels: Labels = None,
    output: Output = None,
    dry: Dry = DryRun.NONE,
) -> None:
    """Start independent copies of a running or paused sandbox."""
    from emberbox import _copies
    from emberbox._objects import Objects

    if bool(child) == bool(count):
        raise EmberboxError("give either --as CHILD or --count N")
    marks = pairs("--label", labels)
    parent = None
    if dry is not DryRun.CLIENT:
        parent = _copies.source(await (await Objects.of(config)).get(Kind.SANDBOX, name))
    children = _copies.forks(parent, name, [child] * (count or 1), {"labels": marks, "ttl": ttl})
    errors: list[str] = []
    if dry is DryRun.SERVER:
        children = [await (await Objects.of(config)).create(each, dry_run=True) for each in children]
    elif parent:
        outcomes = await _copies.fork(await Objects.of(config), parent, children, keeps_laggards=True)
        children = [each for each in outcomes if isinstance(each, dict)]
        errors = [str(each) for each in outcomes if isinstance(each, EmberboxError)]
    _report_copies(children, f"forked from {name}", output, dry, config)
    options.conclude(errors)


@command("checkpoint")
async def checkpoint(
    config: Config,
    name: Name,
    called: Annotated[str | None, typer.Option("--name", help="If not the sandbox's with a suffix.")] = None,
    labels: Labels = None,
    output: Output = None,
    dry: Dry = DryRun.NONE,
) -> None:
    """Keep a sandbox's memory and disk as a Checkpoint."""
    from emberbox import _copies, _specs
    from emberbox._objects import Objects

    body = _specs.copy(Kind.CHECKPOINT, called, name, pairs("--label", labels))
    if dry is not DryRun.CLIENT:
        parent = _copies.source(await (objects := await Objects.of(config)).get(Kind.SANDBOX, name))
        if dry is DryRun.SERVER:
            body = await objects.create(body, dry_run=True)
        else:
            body = await objects.wait_until_ready(await objects.create(_specs.copying(body, parent)))
    _report_copies([body], f"captured from {name}", output, dry, config)


def _report_copies(
    bodies: list[Json], outcome: str, output: options.Format | None, dry: DryRun, config: Config
) -> None:
    from emberbox_api.sandbox import COPIED_CREDENTIALS

    printing.outcomes(bodies, outcome, output, dry, bool(config.wait))
    if bodies and dry is DryRun.NONE:
        tell(COPIED_CREDENTIALS)


async def _create_or_change(
    objects: "Objects", wanted: Json, ttl: int | None, dry_run: bool
) -> tuple[Json, bool]:
    """Also say whether it is new. One that is not keeps its `ttl`."""
    from emberbox import _deadlines

    name, spec = wanted["metadata"]["name"], wanted["spec"]
    try:
        present = await objects.get(Kind.SANDBOX, name)
    except ApiError as error:
        if error.status != _NOT_FOUND:
            raise
        if "source" not in spec:
            raise EmberboxError(f"there is no Sandbox {name}: give --image or --from to create it") from None
        return await objects.create(wanted, dry_run), True
    if spec.get("source", present["spec"]["source"]) != present["spec"]["source"]:
        raise EmberboxError(f"Sandbox {name} exists, with another source: delete it, or choose another name")
    if "env" in spec:
        spec["env"] = [
            *{each["name"]: each for each in (*present["spec"].get("env", ()), *spec["env"])}.values()
        ]
    _deadlines.require_time(ttl)
    spec.pop("ttl", None)
    patch = {"metadata": wanted["metadata"], "spec": spec | {"state": "Running"}}
    return await objects.patch(name, patch, dry_run), False


async def _running(objects: "Objects", written: Json, ttl: int | None = None, at_least: int = 0) -> Json:
    from emberbox import _deadlines
    from emberbox_api.status import ConditionType, Status

    body = await _deadlines.wake(objects, written, ttl, at_least)
    if (
        ready := Status.model_validate(body.get("status", {})).condition(ConditionType.READY)
    ) and ready.message:
        tell(f"{body['metadata']['name']}: {ready.message}")
    return body


async def _shell(config: Config, name: str, user: str | None, at_least: int = 0) -> int:
    from emberbox import _deadlines
    from emberbox._objects import Objects
    from emberbox.cli import terminal

    size = terminal.size() if os.isatty(0) else None
    sandbox = emberbox.AsyncSandbox(name, config)
    async with (
        _deadlines.kept_awake(await Objects.of(config), name, tell, at_least),
        await sandbox.exec(_SHELL, stdin=True, terminal=size, user=user) as shell,
    ):
        return (await terminal.join(shell, stdin=True)).exit_code
