"""`top` and `version`."""

from enum import StrEnum
from typing import Annotated

import typer

from emberbox.cli import nodes, options, printing
from emberbox.cli.options import AllNamespaces, Selector, client_for, command, print_stderr
from emberbox.config import Config
from emberbox.errors import EmberboxError
from emberbox_api.names import Kind


class Measure(StrEnum):
    CPU = "cpu"
    MEMORY = "memory"


SortBy = Annotated[Measure | None, typer.Option(help="Put the largest first.")]


@command("top", without=("wait",))
async def top(
    config: Config,
    names: options.Names = None,
    of_nodes: Annotated[bool, typer.Option("--nodes", help="Show nodes, and not sandboxes.")] = False,
    selector: Selector = None,
    all_namespaces: AllNamespaces = False,
    sort_by: SortBy = None,
) -> None:
    """Show the CPU, memory and disk that running sandboxes use."""
    if names in (["node"], ["nodes"]) and not of_nodes:
        print_stderr("For nodes, give --nodes.")
    if of_nodes and (selector or all_namespaces):
        raise EmberboxError("--nodes takes names, and neither -l nor -A")
    if of_nodes:
        return await _show_nodes(config, names, sort_by)
    from emberbox_api.sizes import from_bytes

    client = await client_for(config)
    named = [await client.get(Kind.SANDBOX, options.strip_kind(each)) for each in names or ()]
    bodies = named or await client.list(Kind.SANDBOX, selector, all_namespaces)
    running = {each["metadata"]["uid"]: each for each in bodies if each["status"].get("phase") == "Running"}
    places = {(each["metadata"]["namespace"], each["status"]["nodeName"]) for each in running.values()}
    answers, errors = await nodes.call(
        config, {f"{space} on {node}": f"namespaces/{space}/usage/{node}" for space, node in places}
    )
    used = {each["uid"]: each for answer in answers.values() for each in answer["sandboxes"]}
    rows = [
        (
            *(body["metadata"]["namespace"], body["metadata"]["name"], f"{each['milliCpu']}m"),
            *(from_bytes(each["memoryBytes"]), from_bytes(each["diskBytes"]), body["status"]["nodeName"]),
        )
        for uid, each in _sorted({uid: used[uid] for uid in running if uid in used}, sort_by)
        for body in [running[uid]]
    ]
    first = 0 if all_namespaces else 1
    printing.table(
        ("NAMESPACE", "NAME", "CPU", "MEMORY", "DISK", "NODE")[first:], [row[first:] for row in rows]
    )
    if not running:
        print_stderr("No running sandboxes found.")
    return options.raise_if_any(errors)


async def _show_nodes(config: Config, names: list[str] | None, sort_by: Measure | None) -> None:
    from emberbox_api.sizes import from_bytes, from_mib

    answers, errors = await nodes.call_nodes(config, names, "GET", "usage")
    rows = [
        (
            *(node, str(each["vms"]), f"{each['milliCpu']}m", f"{each['claimedCpu']}/{each['totalCpu']}"),
            from_bytes(each["memoryBytes"]),
            f"{from_mib(each['claimedMemoryMib'])}/{from_mib(each['totalMemoryMib'])}",
            from_bytes(each["freeStoreBytes"]),
            str(each["warmGuests"]),
        )
        for node, each in _sorted(answers, sort_by)
    ]
    printing.table(
        ("NODE", "VMS", "CPU", "CPU-CLAIMED", "MEMORY", "MEMORY-CLAIMED", "STORE-FREE", "WARM"), rows
    )
    options.raise_if_any(errors)


def _sorted(usage: dict[str, printing.Json], by: Measure | None) -> list[tuple[str, printing.Json]]:
    field = "milliCpu" if by is Measure.CPU else "memoryBytes"
    return sorted(usage.items(), key=lambda item: -item[1][field] if by else 0)


@command("version", without=("wait",))
async def version(
    config: Config, client: Annotated[bool, typer.Option("--client", help="Do not ask the cluster.")] = False
) -> None:
    """Show the versions of this plugin and of the cluster's Emberbox."""
    from importlib import metadata

    from emberbox import _api

    print("Client Version:", metadata.version("emberbox"), flush=True)
    if not client:
        kube, _ = await _api.connect(config)
        with _api.sdk_errors():
            print(
                "Server Version:", (await kube.request("GET", nodes.ROOT)).get("emberboxVersion", "unknown")
            )
