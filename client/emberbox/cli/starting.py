"""`start`, `connect`, `fork` and `checkpoint`."""

import os
from http import HTTPStatus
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
    client_for,
    command,
    pairs,
    print_stderr,
)
from emberbox.cli.printing import Json
from emberbox.config import DEFAULT_TTL, Config
from emberbox.errors import ApiError, EmberboxError
from emberbox_api.names import Kind

if TYPE_CHECKING:
    from emberbox.resources.client import ResourceClient

_SHELL = "if command -v bash >/dev/null; then exec bash; else exec sh; fi"


@command("start")
async def start(
    config: Config,
    name: Name,
    main: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="The main command.")
    ] = None,
    image: Annotated[str | None, typer.Option(metavar="REF", help="The image to boot.")] = None,
    origin: Annotated[
        str | None, typer.Option("--from", metavar="CHECKPOINT", help="The Checkpoint.")
    ] = None,
    cpu: Annotated[int | None, typer.Option(help="Virtual CPUs.")] = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="RAM, such as 1Gi.")] = None,
    disk: Annotated[str | None, typer.Option(metavar="SIZE", help="Writable space, such as 8Gi.")] = None,
    env: Env = None,
    credential: options.Credentials = None,
    no_credentials: options.NoCredentials = False,
    volume: Annotated[
        list[str] | None, typer.Option(metavar="PATH=NAME[:ro]", help="Mount a SandboxVolume.")
    ] = None,
    user: User = None,
    workdir: Workdir = None,
    restart: Annotated[
        str | None, typer.Option(metavar="POLICY", help="For the command: Never, OnFailure or Always.")
    ] = None,
    ttl: Ttl = None,
    labels: Labels = None,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Open no shell.")] = False,
    output: Output = None,
    dry: Dry = DryRun.NONE,
) -> int:
    """Create a sandbox, or start one that exists, and open a shell.

    A new one is paused once it has not been used for 300 s. With --ttl it is paused that long after each
    start, unless a shell is attached. --ttl 0 gives it no ttl."""
    from emberbox.resources import manifests

    if image and origin:
        raise EmberboxError("give --image or --from, and not both")
    body = manifests.sandbox(
        name,
        {
            "image": image,
            "checkpoint": origin,
            "cpu": cpu,
            "memory": memory,
            "disk": disk,
            "command": main,
            "env": pairs("--env", env),
            "credentials": options.credentials(credential, no_credentials),
            "volumes": pairs("--volume", volume, "PATH=NAME"),
            "user": user,
            "working_dir": workdir,
            "ttl": DEFAULT_TTL if ttl is None else ttl,
            "labels": pairs("--label", labels),
            "spec": manifests.without_empty(restartPolicy=restart),
        },
    )
    if dry is DryRun.CLIENT:
        if not (image or origin):
            raise EmberboxError("a manifest needs --image or --from")
        body["metadata"] |= {"namespace": config.namespace} if config.namespace else {}
    else:
        client = await client_for(config)
        body, is_new = await _create_or_change(client, body, ttl, dry is DryRun.SERVER)
        if dry is DryRun.NONE:
            body = await _wake(client, body, None if is_new else ttl)
    if detach or output or dry is not DryRun.NONE or not config.wait:
        printing.outcomes([body], "running", output, dry, bool(config.wait))
        return 0
    return await _shell(config, name, None)


@command("connect", "cn")
async def connect(config: Config, name: Name, user: User = None) -> int:
    """Open a shell in a sandbox, and resume it first if it is paused. It gets at least 300 s."""
    client = await client_for(config)
    body = await client.get(Kind.SANDBOX, name)
    if body["spec"]["state"] == "Stopped":
        raise EmberboxError(f"Sandbox {name} is Stopped: `kubectl sandbox start {name}` boots it")
    await _wake(client, body, at_least=DEFAULT_TTL)
    return await _shell(config, name, user, DEFAULT_TTL)


@command("fork")
async def fork(
    config: Config,
    name: Name,
    child: Annotated[str | None, typer.Option("--as", metavar="CHILD", help="The name of the copy.")] = None,
    count: Annotated[
        int | None, typer.Option(min=1, max=100, help="Make this many identical copies.")
    ] = None,
    ttl: Annotated[
        int | None, typer.Option(min=0, metavar="SECONDS", help="Their ttl, if not the source's; 0 for none.")
    ] = None,
    credential: options.Credentials = None,
    no_credentials: options.NoCredentials = False,
    labels: Labels = None,
    output: Output = None,
    dry: Dry = DryRun.NONE,
) -> None:
    """Start independent copies of a sandbox. Those of a stopped one boot from its disk."""
    from emberbox.resources import copies

    if bool(child) == bool(count):
        raise EmberboxError("give either --as CHILD or --count N")
    label_values, credentials = pairs("--label", labels), options.credentials(credential, no_credentials)
    parent = None
    if dry is not DryRun.CLIENT:
        parent = await (await client_for(config)).get(Kind.SANDBOX, name)
    children = copies.fork_manifests(
        parent, name, [child] * (count or 1), {"labels": label_values, "ttl": ttl, "credentials": credentials}
    )
    errors: list[str] = []
    if dry is DryRun.SERVER:
        children = [await (await client_for(config)).create(each, dry_run=True) for each in children]
    elif parent:
        outcomes = await copies.fork(
            await client_for(config), parent, children, keep_checkpoint_for_pending=True
        )
        children = [each for each in outcomes if isinstance(each, dict)]
        errors = [str(each) for each in outcomes if isinstance(each, EmberboxError)]
    _print_copies(children, f"forked from {name}", output, dry, config)
    options.raise_if_any(errors)


@command("checkpoint")
async def checkpoint(
    config: Config,
    name: Name,
    called: Annotated[
        str | None, typer.Option("--name", help="Its name. By default, NAME with a suffix.")
    ] = None,
    disk_only: Annotated[
        bool, typer.Option("--disk-only", help="Keep no memory, so that it boots anywhere.")
    ] = False,
    durable: options.Durable = False,
    labels: Labels = None,
    output: Output = None,
    dry: Dry = DryRun.NONE,
) -> None:
    """Keep a sandbox's memory and disk as a Checkpoint."""
    from emberbox.resources import copies, manifests

    body = manifests.checkpoint(called, name, disk_only, pairs("--label", labels))
    if dry is not DryRun.CLIENT:
        client = await client_for(config)
        parent = copies.require_contents(await client.get(Kind.SANDBOX, name), disk_only)
        if dry is DryRun.SERVER:
            body = await client.create(body, dry_run=True)
        else:
            body = await client.wait_until_ready(await copies.create(client, body, parent))
            body = await client.wait_until_durable(body) if durable else body
    _print_copies([body], f"captured from {name}", output, dry, config)


def _print_copies(
    bodies: list[Json], outcome: str, output: options.Format | None, dry: DryRun, config: Config
) -> None:
    from emberbox_api.sandbox import COPIED_CREDENTIALS

    printing.outcomes(bodies, outcome, output, dry, bool(config.wait))
    if bodies and dry is DryRun.NONE:
        print_stderr(COPIED_CREDENTIALS)


async def _create_or_change(
    client: "ResourceClient", wanted: Json, ttl: int | None, dry_run: bool
) -> tuple[Json, bool]:
    """Return the Sandbox, and whether it is new. One that exists keeps its `ttl`."""
    from emberbox.resources import deadlines

    name, spec = wanted["metadata"]["name"], wanted["spec"]
    try:
        present = await client.get(Kind.SANDBOX, name)
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        if "source" not in spec:
            raise EmberboxError(f"there is no Sandbox {name}: give --image or --from to create it") from None
        return await client.create(wanted, dry_run), True
    if spec.get("source", present["spec"]["source"]) != present["spec"]["source"]:
        raise EmberboxError(f"Sandbox {name} exists, with another source: delete it, or choose another name")
    if "env" in spec:
        spec["env"] = [
            *{each["name"]: each for each in (*present["spec"].get("env", ()), *spec["env"])}.values()
        ]
    deadlines.check_resume_ttl(ttl)
    spec.pop("ttl", None)
    patch = {"metadata": wanted["metadata"], "spec": spec | {"state": "Running"}}
    return await client.patch(name, patch, dry_run), False


async def _wake(client: "ResourceClient", written: Json, ttl: int | None = None, at_least: int = 0) -> Json:
    from emberbox.resources import deadlines
    from emberbox_api.status import ConditionType, Status

    body = await deadlines.wake(client, written, ttl, at_least)
    ready = Status.model_validate(body.get("status", {})).condition(ConditionType.READY)
    if ready and ready.message:
        print_stderr(f"{body['metadata']['name']}: {ready.message}")
    return body


async def _shell(config: Config, name: str, user: str | None, at_least: int = 0) -> int:
    from emberbox.cli import terminal
    from emberbox.resources import deadlines

    size = terminal.size() if os.isatty(0) else None
    sandbox = emberbox.AsyncSandbox(name, config)
    async with (
        deadlines.keep_awake(await client_for(config), name, print_stderr, at_least),
        await sandbox.exec(_SHELL, stdin=True, terminal=size, user=user) as shell,
    ):
        return (await terminal.join(shell, stdin=True)).exit_code
