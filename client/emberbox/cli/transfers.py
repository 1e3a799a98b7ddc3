"""Commands that move files and reach ports."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from typing import Annotated

import typer

import emberbox
from emberbox.cli import printing
from emberbox.cli.options import Format, Name, Output, command
from emberbox.config import Config
from emberbox.errors import EmberboxError

Remote = Annotated[str, typer.Argument(metavar="REMOTE", help="The path in the sandbox.")]
Local = Annotated[str, typer.Argument(metavar="LOCAL", help="The path on this machine.")]
Owner = Annotated[
    str | None,
    typer.Option("--user", "-u", help="The owner of new files. A relative REMOTE starts at their home."),
]

_LAST_PORT = 65535


@command("upload")
async def upload(config: Config, name: Name, local: Local, remote: Remote, user: Owner = None) -> None:
    """Copy a file or a tree into a sandbox."""
    with _progress(Path(local).stat().st_size if Path(local).is_file() else None) as on_progress:
        await emberbox.AsyncSandbox(name, config).upload(local, remote, user=user, on_progress=on_progress)


@command("download")
async def download(
    config: Config,
    name: Name,
    remote: Remote,
    local: Local = ".",
    force: Annotated[
        bool, typer.Option("--force", help="Replace files, and merge into a directory.")
    ] = False,
    user: Owner = None,
) -> None:
    """Copy a file or a tree out of a sandbox."""
    with _progress(None) as on_progress:
        sandbox = emberbox.AsyncSandbox(name, config)
        await sandbox.download(remote, local, force=force, user=user, on_progress=on_progress)


@command("port-forward")
async def port_forward(
    config: Config,
    name: Name,
    ports: Annotated[
        list[str], typer.Argument(metavar="[LOCAL:]PORT...", help=":PORT picks a free local port.")
    ],
    address: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
) -> None:
    """Forward local ports to a sandbox, until Ctrl-C."""
    import asyncio

    sandbox, wanted = emberbox.AsyncSandbox(name, config), [_ports(each) for each in ports]
    async with AsyncExitStack() as stack:
        for local, remote in wanted:
            forwarding = await stack.enter_async_context(
                await sandbox.forward(remote, local, address=address)
            )
            print(f"Forwarding from {address}:{forwarding.port} -> {remote}", flush=True)
        await asyncio.Event().wait()


@command("url", without=("wait",))
async def url(
    config: Config,
    name: Name,
    port: Annotated[int, typer.Argument(metavar="PORT", min=1, max=_LAST_PORT, help="The guest's port.")],
    path: Annotated[str, typer.Argument(metavar="[PATH]", help="It may have a query.")] = "/",
    output: Output = None,
) -> None:
    """Print the URL of a sandbox's port, with its token unless it is public."""
    from emberbox_api.ingress import CONTROL_PORT, PORT_HEADER, SANDBOX_HEADER, TOKEN_HEADER, TOKEN_PARAMETER

    if output is Format.NAME:
        raise EmberboxError("a URL has no name: use -o json or -o yaml")
    if port == CONTROL_PORT:
        raise EmberboxError(f"the gateway keeps port {port} for itself: use port-forward")
    admission = await emberbox.AsyncSandbox(name, config).admission()
    page, mark, fragment = f"{admission.url(port)}/{path.removeprefix('/')}".partition("#")
    if output:
        headers = {SANDBOX_HEADER: admission.id, PORT_HEADER: str(port), TOKEN_HEADER: admission.token}
        printing.data({"url": page + mark + fragment, **admission.to_json(), "headers": headers}, output)
    else:
        token = (
            "" if admission.public else f"{'&' if '?' in page else '?'}{TOKEN_PARAMETER}={admission.token}"
        )
        print(page + token + mark + fragment)


def _ports(text: str) -> tuple[int, int]:
    if match := re.fullmatch("(?:([0-9]{0,5}):)?([0-9]{1,5})", text):
        local, remote = int(match[2] if match[1] is None else match[1] or 0), int(match[2])
        if local <= _LAST_PORT and 0 < remote <= _LAST_PORT:
            return local, remote
    raise EmberboxError(f"{text!r} is not PORT or LOCAL:PORT, with ports from 1 to {_LAST_PORT}")


@contextmanager
def _progress(total: int | None) -> Iterator[Callable[[int], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

    columns = (BarColumn(), DownloadColumn(binary_units=True), TransferSpeedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=total)
        yield lambda done: bar.update(task, completed=done)
