"""Commands about processes in a sandbox."""

import signal
import sys
from contextlib import nullcontext
from typing import Annotated

import typer

import emberbox
from emberbox.cli import printing
from emberbox.cli.options import (
    Env,
    Format,
    Name,
    Output,
    User,
    Workdir,
    client_for,
    command,
    pairs,
    print_stderr,
)
from emberbox.config import Config
from emberbox.errors import EmberboxError

ProcessId = Annotated[str, typer.Argument(metavar="ID", help="As `exec -d` and `ps` print it.")]
Stdin = Annotated[bool, typer.Option("--stdin", "-i", help="Pass stdin to the command.")]

# The guest is Linux, whatever this machine is.
_SIGNALS = {
    "HUP": 1,
    "INT": 2,
    "QUIT": 3,
    "KILL": 9,
    "USR1": 10,
    "USR2": 12,
    "TERM": 15,
    "CONT": 18,
    "STOP": 19,
}


@command("exec")
async def execute(
    config: Config,
    name: Name,
    argv: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="The program and its arguments.")
    ],
    stdin: Stdin = False,
    tty: Annotated[bool, typer.Option("--tty", "-t", help="Give the command a terminal.")] = False,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Leave it running, and print its id.")
    ] = False,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Kill it and its children after this time; exit 124."),
    ] = None,
    user: User = None,
    env: Env = None,
    workdir: Workdir = None,
) -> int:
    """Run a command in a sandbox, and exit with its status."""
    from emberbox.cli import terminal
    from emberbox.resources import deadlines

    sandbox, size = emberbox.AsyncSandbox(name, config), terminal.size() if tty else None
    process = await (sandbox.spawn if detach else sandbox.exec)(
        argv, stdin=stdin, terminal=size, timeout=timeout, user=user, env=pairs("--env", env), cwd=workdir
    )
    if detach:
        print(process.id)
        return 0
    awake = deadlines.keep_awake(await client_for(config), name, print_stderr) if tty else nullcontext()
    async with process, awake:
        result = await terminal.join(process, stdin)
    if result.timed_out:
        print_stderr(f"error: the command was killed after {timeout:g} s")
    return result.exit_code


@command("ps", without=("wait",))
async def list_processes(config: Config, name: Name, output: Output = None) -> None:
    """List the commands that `exec` has started in a sandbox."""
    from emberbox.output import printable

    found = await emberbox.AsyncSandbox(name, config).processes()
    if output is Format.NAME:
        print(*(f"{each.id}\n" for each in found), sep="", end="")
    elif output:
        printing.data([each.to_json() for each in found], output)
    else:
        states = ["running" if each.exit_code is None else f"exited {each.exit_code}" for each in found]
        rows = [
            (each.id, str(each.pid), state, printable(each.command))
            for each, state in zip(found, states, strict=True)
        ]
        printing.table(("ID", "PID", "STATE", "COMMAND"), rows)
        if not rows and sys.stderr.isatty():
            print_stderr(f"`exec` has started none. For all processes: kubectl sandbox exec {name} -- ps")


@command("attach")
async def attach(config: Config, name: Name, id: ProcessId, stdin: Stdin = False) -> int:
    """Attach to a command, and exit with its status. Ctrl-C detaches, or Ctrl-] with -i on a terminal."""
    from emberbox.cli import terminal

    async with emberbox.AsyncSandbox(name, config).process(id) as process:
        return (await terminal.join(process, stdin, may_detach=True)).exit_code


@command("kill", without=("wait",))
async def kill(
    config: Config,
    name: Name,
    id: ProcessId,
    sent: Annotated[str, typer.Option("--signal", "-s", help="A name or a number.")] = signal.SIGKILL.name,
) -> None:
    """Send a signal to a command. SIGKILL also reaches every process that it started."""
    number = int(sent) if sent.isdecimal() else _SIGNALS.get(sent.upper().removeprefix("SIG"))
    if number is None:
        raise EmberboxError(f"give a signal's number, or one of {', '.join(_SIGNALS)}")
    await emberbox.AsyncSandbox(name, config).process(id).kill(number)


@command("logs")
async def logs(
    config: Config,
    name: Name,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing until the command ends.")
    ] = False,
    console: Annotated[bool, typer.Option("--console", help="Show the VM's serial console.")] = False,
    network: Annotated[
        bool, typer.Option("--network", help="Show refused traffic and brokered requests.")
    ] = False,
    previous: Annotated[
        bool, typer.Option("--previous", "-p", help="Show the run before the last restart.")
    ] = False,
) -> None:
    """Show the output of a sandbox's command."""
    from emberbox.cli import terminal

    sandbox = emberbox.AsyncSandbox(name, config)
    async with await sandbox.logs(
        follow=follow, console=console, network=network, previous=previous
    ) as output:
        await terminal.join(output, stdin=False)
