"""The options that commands share, and the decorator that registers a command.

Every module of commands is imported at each start, also for `--help` and for completion. So they import
asyncio, aiohttp and the models inside the function that needs them.
"""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Coroutine
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from emberbox.config import Config
from emberbox.credentials import FLAG_FORM, Credential
from emberbox.errors import EmberboxError

if TYPE_CHECKING:
    from emberbox.resources.client import ResourceClient

app = typer.Typer(
    help="Work with Emberbox sandboxes. `kubectl apply` and `kubectl get sandboxes` do the rest.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class Format(StrEnum):
    JSON = "json"
    YAML = "yaml"
    NAME = "name"


class DryRun(StrEnum):
    NONE = "none"
    CLIENT = "client"
    SERVER = "server"


def strip_kind(name: str) -> str:
    """Accept `sandbox/NAME`, which is what `kubectl get -o name` prints."""
    return re.sub(r"^(sbx|sandbox(es)?)(\.emberbox\.dev)?/", "", name)


Name = Annotated[str, typer.Argument(metavar="NAME", callback=strip_kind, help="The sandbox.")]
Names = Annotated[list[str] | None, typer.Argument(metavar="NAME...", help="The sandboxes.")]
Selector = Annotated[str | None, typer.Option("--selector", "-l", help="Select by labels, such as job=7.")]
AllNamespaces = Annotated[bool, typer.Option("--all-namespaces", "-A", help="In every namespace.")]
Output = Annotated[Format | None, typer.Option("--output", "-o", help="Print the result in this form.")]
Dry = Annotated[
    DryRun, typer.Option("--dry-run", help="Change nothing. With server, the API server checks it.")
]
Durable = Annotated[bool, typer.Option("--durable", help="Also wait until the bucket has it.")]
Env = Annotated[list[str] | None, typer.Option("--env", "-e", metavar="NAME=VALUE", help="Set a variable.")]
Credentials = Annotated[
    list[str] | None,
    typer.Option(
        "--credential", metavar="FIELDS", help=f"Let it use a Secret that it cannot read: {FLAG_FORM}."
    ),
]
NoCredentials = Annotated[bool, typer.Option("--no-credentials", help="Inherit none from the source.")]
Labels = Annotated[list[str] | None, typer.Option("--label", metavar="KEY=VALUE", help="Set a label.")]
User = Annotated[str | None, typer.Option("--user", "-u", help="The guest's user, as NAME or UID[:GROUP].")]
Ttl = Annotated[
    int | None, typer.Option("--ttl", "--timeout", min=0, metavar="SECONDS", help="Time until it expires.")
]
Workdir = Annotated[str | None, typer.Option("--workdir", "-w", help="The working directory.")]

_CONFIG_OPTIONS: dict[str, Any] = {
    "wait": Annotated[
        float, typer.Option("--wait", min=0, metavar="SECONDS", help="How long to wait. 0 does not wait.")
    ],
    "namespace": Annotated[
        str | None, typer.Option("--namespace", "-n", help="The namespace, if not the context's.")
    ],
    "context": Annotated[str | None, typer.Option(help="The kubeconfig context.")],
    "kubeconfig": Annotated[str | None, typer.Option(help="The kubeconfig file.")],
}

_Action = Callable[..., Coroutine[Any, Any, int | None]]


def command(name: str, *aliases: str, without: tuple[str, ...] = ()) -> Callable[[_Action], _Action]:
    """Register an async function as a command. It gets a `Config` first, and may return an exit status."""
    flags = [flag for flag in _CONFIG_OPTIONS if flag not in without]

    def register(action: _Action) -> _Action:
        @functools.wraps(action)
        def run(**given: Any) -> None:
            import asyncio

            config = Config(**{flag: given.pop(flag) for flag in flags}, on_progress=print_stderr)
            raise typer.Exit(asyncio.run(action(config, **given)) or 0)

        keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
        parameters = [*inspect.signature(action).parameters.values()][1:]
        parameters += [
            keyword(flag, default=getattr(Config, flag), annotation=_CONFIG_OPTIONS[flag]) for flag in flags
        ]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        app.command(name, epilog=f"Also called {', '.join(aliases)}." if aliases else None)(run)
        for alias in aliases:
            app.command(alias, hidden=True)(run)
        return action

    return register


async def client_for(config: Config) -> "ResourceClient":
    from emberbox.resources.client import ResourceClient

    return await ResourceClient.connect(config)


def print_stderr(message: str) -> None:
    """Print anything that is not a result. A terminal may be in raw mode, and need a carriage return."""
    print(message, file=sys.stderr, end="\r\n" if sys.stderr.isatty() else "\n")


def pairs(flag: str, given: list[str] | None, form: str = "NAME=VALUE") -> dict[str, str]:
    if any("=" not in each for each in given or ()):
        raise EmberboxError(f"each {flag} needs the form {form}")
    return dict(each.partition("=")[::2] for each in given or ())


def credentials(given: list[str] | None, inherits_none: bool) -> list[Credential] | None:
    if given and inherits_none:
        raise EmberboxError("give --credential or --no-credentials, and not both")
    return list(map(Credential.from_flag, given or ())) if given or inherits_none else None


def raise_if_any(errors: list[str]) -> None:
    if errors:
        raise EmberboxError("; ".join(errors))
