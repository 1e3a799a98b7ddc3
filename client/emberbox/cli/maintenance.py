"""Commands for administrators: `gc` and `preflight`."""

from typing import TYPE_CHECKING, Annotated

import typer

from emberbox.cli import options, printing
from emberbox.cli.nodes import call_nodes
from emberbox.cli.options import command
from emberbox.config import Config
from emberbox.errors import EmberboxError

if TYPE_CHECKING:
    from emberbox_api.maintenance import HeldMemory, PreflightReport

Nodes = Annotated[list[str] | None, typer.Option("--node", help="A node to ask. By default, all of them.")]


@command("gc", without=("wait", "namespace"))
async def gc(
    config: Config,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would be removed.")] = False,
    orphans: Annotated[bool, typer.Option("--orphans", help="Also delete data that has no object.")] = False,
    nodes: Nodes = None,
) -> None:
    """Remove checkpoints and images that nothing needs."""
    from emberbox_api.maintenance import GcReport, GcRequest
    from emberbox_api.sizes import from_bytes

    answers, errors = await call_nodes(
        config, nodes, "POST", "gc", GcRequest(dry_run=dry_run, orphans=orphans).to_json()
    )
    reports = {node: GcReport.model_validate(answer) for node, answer in answers.items()}
    rows = [
        (node, each.kind, each.name, from_bytes(each.bytes))
        for node, report in reports.items()
        for each in report.removed
    ]
    printing.table(("NODE", "KIND", "NAME", "SIZE"), rows)
    for node, report in reports.items():
        for what in report.kept:
            print(f"{node}: kept {what}")
        if report.refusal:
            errors.append(f"{node} removed nothing: {report.refusal}")
    if reports:
        print(f"{'Would remove' if dry_run else 'Removed'} {len(rows)} in all.")
    options.raise_if_any(errors)


@command("preflight")
async def preflight(
    config: Config,
    nodes: Nodes = None,
    to: Annotated[
        str | None,
        typer.Option(metavar="NODE", help="Instead, try whether memory from each class works there."),
    ] = None,
    image: Annotated[str, typer.Option(metavar="REF", help="The image for that trial.")] = "busybox",
) -> None:
    """List the memory that depends on a node's kernel and CPU."""
    from emberbox_api.maintenance import PreflightReport

    answers, errors = await call_nodes(config, nodes, "GET", "preflight")
    reports = {node: PreflightReport.model_validate(answer) for node, answer in answers.items()}
    if to:
        sources = {report.node_class: node for node, report in reports.items() if node != to}
        return options.raise_if_any(errors + await _try_pairs(config, list(sources.values()), to, image))
    rows = [
        (node, each.kind, each.namespace, each.name, each.phase, each.firecracker, _note(each, report))
        for node, report in reports.items()
        for each in report.held
    ]
    printing.table(("NODE", "KIND", "NAMESPACE", "NAME", "PHASE", "FIRECRACKER", "NOTE"), sorted(rows))
    for node, report in reports.items():
        old = sum(each.firecracker != report.firecracker for each in report.held)
        print(
            f"{node} has kernel {report.host_kernel} and Firecracker {report.firecracker}."
            f" Stranded by a new kernel or CPU: {len(report.held)}. On another Firecracker: {old}."
        )
    return options.raise_if_any(errors)


async def _try_pairs(config: Config, sources: list[str], target: str, image: str) -> list[str]:
    """Return the errors."""
    from emberbox.canary import try_pair

    errors = [] if sources else [f"there is no node but {target} to start a canary on"]
    for source in sources:
        try:
            one, other = await try_pair(config, source, target, image)
        except EmberboxError as error:
            errors.append(f"from {source} to {target}: {error}")
            continue
        print(f"A canary has moved from {source} to {target} with its memory.")
        if one != other:
            print(f'To allow that, add {{from: "{one}", to: "{other}"}} to transfers.classPairs.')
    return errors


def _note(held: "HeldMemory", report: "PreflightReport") -> str:
    if held.differences:
        return f"already stranded: {'; '.join(held.differences)}"
    return "old Firecracker" if held.firecracker != report.firecracker else ""
