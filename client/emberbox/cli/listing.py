"""`list` and `tree`."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from emberbox.cli import printing
from emberbox.cli.options import (
    AllNamespaces,
    Format,
    Names,
    Output,
    Selector,
    client_for,
    command,
    print_stderr,
    strip_kind,
)
from emberbox.cli.printing import Json
from emberbox.config import Config
from emberbox.errors import EmberboxError
from emberbox_api.names import Kind

_AGE_UNITS = (("d", 86400), ("h", 3600), ("m", 60))


@command("list", "ls", "get", without=("wait",))
async def list_sandboxes(
    config: Config,
    names: Names = None,
    selector: Selector = None,
    all_namespaces: AllNamespaces = False,
    output: Output = None,
) -> None:
    """List sandboxes: a table on a terminal, and JSON in a pipe."""
    if names and (selector or all_namespaces):
        raise EmberboxError("give names, or -l and -A, and not both")
    with _without_system_certificates():
        from emberbox import _api

    kube, namespace = await _api.connect(config)
    if names:
        bodies = [await _api.get_object(kube, Kind.SANDBOX, namespace, strip_kind(each)) for each in names]
    else:
        bodies = await _api.list_objects(kube, Kind.SANDBOX, None if all_namespaces else namespace, selector)
    if output or not sys.stdout.isatty():
        printing.objects(bodies, output or Format.JSON, as_list=not names)
        return
    header = ("NAMESPACE", "NAME", "PHASE", "REASON", "SOURCE", "CPU", "MEMORY", "NODE", "EXPIRES", "AGE")
    first = 0 if all_namespaces else 1
    printing.table(header[first:], [_row(body)[first:] for body in bodies])
    if not bodies:
        print_stderr("No sandboxes found.")


@contextmanager
def _without_system_certificates() -> Iterator[None]:
    """The import of aiohttp parses them all twice, for TLS contexts that our requests do not use."""
    before, os.environ["SSL_CERT_FILE"] = os.environ.get("SSL_CERT_FILE"), os.devnull
    try:
        yield
    finally:
        del os.environ["SSL_CERT_FILE"]
        os.environ.update({} if before is None else {"SSL_CERT_FILE": before})


@command("tree", without=("wait",))
async def tree(config: Config, selector: Selector = None, all_namespaces: AllNamespaces = False) -> None:
    """Draw the tree of forks and Checkpoints."""
    client = await client_for(config)
    kinds = Kind.SANDBOX, Kind.CHECKPOINT
    bodies = [body for kind in kinds for body in await client.list(kind, selector, all_namespaces)]
    for line in tree_lines(bodies, all_namespaces):
        print(line)
    if not bodies:
        print_stderr("No sandboxes found.")


def tree_lines(bodies: list[Json], with_namespace: bool) -> list[str]:
    """Draw the tree without recursion, because forks of forks can go to any depth."""
    bodies = sorted(bodies, key=lambda body: (_created_at(body), _key(body)))
    present = {_key(body): body for body in bodies}
    children: defaultdict[tuple[str, ...] | None, list[Json]] = defaultdict(list)
    parents: dict[tuple[str, ...] | None, tuple[str, ...] | None] = {}
    for body in bodies:
        ancestor = parent = _parent(body, present)
        # Two sandboxes can name each other as their source. Cut such a cycle, to give it a root.
        while ancestor and ancestor != _key(body):
            ancestor = parents.get(ancestor)
        parents[_key(body)] = None if ancestor else parent
        children[parents[_key(body)]].append(body)

    lines, stack = [], [(root, "", "") for root in reversed(children[None])]
    while stack:
        body, branch, trunk = stack.pop()
        namespace, kind, name = _key(body)
        label = name if kind == Kind.SANDBOX else f"checkpoint/{name}"
        ((source_kind, source),) = body["spec"]["source"].items()
        named = f"of {source['image']}" if source_kind == "template" else source
        origin = "" if branch else f", from {source_kind} {named}"
        place = f"{namespace}: " if with_namespace and not branch else ""
        lines.append(f"{place}{branch}{label} ({body['status'].get('phase', 'Pending')}{origin})")
        for index, child in enumerate(reversed(children[_key(body)])):
            fork, below = ("├── ", "│   ") if index else ("└── ", "    ")
            stack.append((child, trunk + fork, trunk + below))
    return lines


def _parent(body: Json, present: dict[tuple[str, ...], Json]) -> tuple[str, ...] | None:
    """Return the source or, if that Checkpoint is gone, the Checkpoint's source. A namesake is neither."""
    namespace, lineage = body["metadata"]["namespace"], body["status"].get("lineage")
    ((kind, name),) = body["spec"]["source"].items()
    key = (namespace, kind.capitalize(), str(name))
    if source := present.get(key):
        if lineage:
            is_the_same = source["metadata"]["uid"] == lineage["parent"]["uid"]
        else:
            is_the_same = body["status"].get("phase") != "Ready" or _created_at(source) <= _created_at(body)
        if is_the_same:
            return key
    if lineage and lineage["parent"]["kind"] == Kind.CHECKPOINT:
        key = (namespace, Kind.SANDBOX, lineage.get("sandbox"))
        return key if key in present and _created_at(present[key]) <= _created_at(body) else None
    return None


def _key(body: Json) -> tuple[str, ...]:
    return body["metadata"]["namespace"], body["kind"], body["metadata"]["name"]


def _created_at(body: Json) -> datetime:
    return datetime.fromisoformat(body["metadata"]["creationTimestamp"])


def _row(body: Json) -> list[str]:
    status = body["status"]
    reason = next((each["reason"] for each in status.get("conditions", ()) if each["type"] == "Ready"), "")
    size = status.get("resources", {})
    seconds = max(0, int((datetime.now(UTC) - _created_at(body)).total_seconds()))
    age = next(
        (f"{seconds // unit}{name}" for name, unit in _AGE_UNITS if seconds >= 2 * unit), f"{seconds}s"
    )
    cells = [status.get("phase"), reason, status.get("source"), size.get("cpu"), size.get("memory")]
    cells = [body["metadata"]["namespace"], body["metadata"]["name"], *cells, status.get("nodeName")]
    cells += [status.get("expiresAt"), age]
    return [str(cell or "") for cell in cells]
