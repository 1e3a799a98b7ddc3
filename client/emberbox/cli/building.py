"""`build`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from emberbox.cli import options, printing
from emberbox.cli.options import DryRun, Output, client_for, command, pairs, print_stderr
from emberbox.config import Config
from emberbox_api.names import Kind

if TYPE_CHECKING:
    from emberbox_api.steps import LogEntry


@command("build", without=("wait",))
async def build(
    config: Config,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The Checkpoint to make or to replace.")],
    directory: Annotated[Path, typer.Argument(metavar="DIRECTORY", help="What COPY and ADD read from.")],
    file: Annotated[Path | None, typer.Option("--file", "-f", help="If not DIRECTORY/Dockerfile.")] = None,
    build_arg: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Set an ARG.")] = None,
    secret: Annotated[
        list[str] | None, typer.Option(metavar="ID=SECRET/KEY", help="For RUN --mount=type=secret,id=ID.")
    ] = None,
    pull_secret: Annotated[
        list[str] | None, typer.Option(metavar="SECRET", help="A registry's login.")
    ] = None,
    credential: options.Credentials = None,
    target: Annotated[str | None, typer.Option(metavar="STAGE", help="Build this stage.")] = None,
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Run every step again.")] = False,
    cpu: Annotated[int | None, typer.Option(help="Virtual CPUs.")] = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="RAM, such as 1Gi.")] = None,
    disk: Annotated[str | None, typer.Option(metavar="SIZE", help="Writable space, such as 8Gi.")] = None,
    output: Output = None,
) -> None:
    """Build a Dockerfile into a warm Checkpoint. Ctrl-C cancels the build."""
    from dataclasses import replace

    from emberbox.checkpoint import AsyncCheckpoint
    from emberbox.resources import manifests

    def show(entry: "LogEntry") -> None:
        print_stderr("    " * entry.is_output + entry.text)

    def show_wait(message: str) -> None:
        """The log already names each step."""
        if not message.endswith((" is running.", ": Capturing")) and not re.search(
            r"Building it in \S+$", message
        ):
            print_stderr(message)

    logins = manifests.without_empty(imagePullSecrets=[{"name": each} for each in pull_secret or ()])
    await AsyncCheckpoint.build(
        name,
        directory,
        config=replace(config, on_progress=show_wait),
        file=file,
        args=pairs("--build-arg", build_arg),
        secrets=pairs("--secret", secret, "ID=SECRET/KEY"),
        target=target,
        cache=not no_cache,
        cpu=cpu,
        memory=memory,
        disk=disk,
        template=logins | manifests.credentials(options.credentials(credential, False)),
        on_log=show,
    )
    body = await (await client_for(config)).get(Kind.CHECKPOINT, name)
    printing.outcomes([body], "built", output, DryRun.NONE, True)
