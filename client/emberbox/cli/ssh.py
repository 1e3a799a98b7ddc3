"""`ssh`."""

import os
import shlex
import shutil
import signal
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

import emberbox
from emberbox.cli.options import Name, User, client_for, command, print_stderr
from emberbox.config import Config
from emberbox.errors import EmberboxError
from emberbox_api.names import Kind

_OWN_USER = "emberbox"


@command("ssh")
async def ssh(
    config: Config,
    name: Name,
    argv: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="Run by a shell.")
    ] = None,
    user: User = None,
    print_config: Annotated[
        bool,
        typer.Option("--print-config", help="Print an entry for ~/.ssh/config."),
    ] = False,
    stdio: Annotated[bool, typer.Option("--stdio", help="Be the SSH server, as a ProxyCommand.")] = False,
) -> None:
    """Log in with ssh. The sandbox needs no sshd, and you need no key.

    For ssh's own flags, scp and editors, use --print-config."""
    if stdio:
        await _serve(config, name)
        return
    login, _, name = name.rpartition("@")
    client = await client_for(config)
    await client.get(Kind.SANDBOX, name)
    host = f"{name}.emberbox" if client.namespace == "default" else f"{name}.{client.namespace}.emberbox"
    options = {
        "ProxyCommand": _proxy_command(config, client.namespace, name),
        "User": login or user or _OWN_USER,
        # The server runs on this machine, behind a pipe, and has a new key each time.
        "StrictHostKeyChecking": "no",
        "UserKnownHostsFile": os.devnull,
        "LogLevel": "ERROR",
        # A shared connection could lead to a namesake in another cluster.
        "ControlPath": "none",
    }
    if not all(each.isprintable() for each in options.values()):
        raise EmberboxError("ssh takes no control character in a user, a context or a path")
    if print_config:
        print(f"Host {host}", *(f"    {key} {value}" for key, value in options.items()), sep="\n")
    elif shutil.which("ssh"):
        flags = [f"-o{key}={value}" for key, value in options.items()]
        os.execvp("ssh", ["ssh", *flags, "--", host, *(argv or ())])
    else:
        raise EmberboxError(f"ssh is not installed: install OpenSSH, or use `kubectl sandbox connect {name}`")


def _proxy_command(config: Config, namespace: str, name: str) -> str:
    """It names all that it needs, since an editor does not have this shell's variables."""
    files = (config.kubeconfig or os.environ.get("KUBECONFIG", "")).split(os.pathsep)
    kubeconfig = os.pathsep.join(str(Path(each).absolute()) for each in files if each)
    words = ["env", f"KUBECONFIG={kubeconfig}"] if kubeconfig else []
    # With -P, no file in the working directory can pose as a module.
    words += [sys.executable, "-P", "-m", "emberbox.cli", "ssh", name, "--stdio", f"--namespace={namespace}"]
    words += [f"--context={config.context}"] if config.context else []
    return shlex.join(words).replace("%", "%%")


async def _serve(config: Config, name: str) -> None:
    from emberbox.resources import deadlines
    from emberbox.ssh import serve
    from emberbox_api.streams import Subresource

    await (sandbox := emberbox.AsyncSandbox(name, config))._probe(Subresource.EXEC)
    # ssh sends this as it leaves, and our commands must still be hung up on.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    ours, theirs = socket.socketpair()
    for source, target in ((sys.stdin.fileno(), theirs.fileno()), (theirs.fileno(), sys.stdout.fileno())):
        threading.Thread(target=_copy, args=(source, target, theirs), daemon=True).start()
    async with deadlines.keep_awake(await client_for(config), name, print_stderr):
        await serve(sandbox, ours, _OWN_USER, print_stderr)


def _copy(source: int, target: int, link: socket.socket) -> None:
    from emberbox.cli.terminal import write_all
    from emberbox_api.streams import DATA_LIMIT

    with suppress(OSError):
        while data := os.read(source, DATA_LIMIT):
            write_all(target, data)
    with suppress(OSError):
        link.shutdown(socket.SHUT_WR)
