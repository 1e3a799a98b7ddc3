"""`history` and `rewind`."""

from typing import Annotated

import typer

from emberbox.cli import printing
from emberbox.cli.options import DryRun, Format, Name, Output, client_for, command, print_stderr
from emberbox.config import Config
from emberbox.errors import EmberboxError
from emberbox_api.names import Kind


@command("history", without=("wait",))
async def history(config: Config, name: Name, output: Output = None) -> None:
    """List the points that a sandbox can be rewound to, the oldest first."""
    points = (await (await client_for(config)).get(Kind.SANDBOX, name))["status"].get("history", [])
    if output is Format.NAME:
        print("".join(f"{each['id']}\n" for each in points), end="")
    elif output:
        printing.data(points, output)
    elif points:
        rows = [(each["id"], each["takenAt"], each["cause"], "yes" * ("durable" in each)) for each in points]
        printing.table(("POINT", "TAKEN", "CAUSE", "DURABLE"), rows)
    else:
        print_stderr(f"{name} has no points. They are taken under spec.history, and before each rewind.")


@command("rewind")
async def rewind(
    config: Config,
    name: Name,
    to: Annotated[str | None, typer.Option(metavar="CHECKPOINT|POINT", help="Where to go back to.")] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Go to the state before the last rewind.")] = False,
    output: Output = None,
) -> None:
    """Take a sandbox back, with its processes. Its id, URLs and network rules stay."""
    from emberbox.resources import rewinds

    if bool(to) == undo:
        raise EmberboxError("give either --to CHECKPOINT|POINT or --undo")
    client = await client_for(config)
    body = await rewinds.rewind(client, await client.get(Kind.SANDBOX, name), to, undo)
    printing.outcomes([body], "rewound", output, DryRun.NONE, client.waits)
