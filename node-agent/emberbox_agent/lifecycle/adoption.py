"""What an agent makes of the store that an earlier one left.

Litter is what a record or a tombstone proves to be nobody's. Anything else without an owner is ambiguous:
it is reported, and neither used nor removed.
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from emberbox_agent.lifecycle.pin import Pin, PinRecord
from emberbox_agent.lifecycle.plan import SandboxRecord
from emberbox_agent.lifecycle.resident import DESIRED_FILE, RECORD_FILE, Neighbours, Resident
from emberbox_agent.lifecycle.sandbox import Sandbox
from emberbox_agent.store import durable, records
from emberbox_agent.store.records import UnreadableError
from emberbox_agent.store.tombstones import Tombstones
from emberbox_agent.vmm.jail import SPARE
from emberbox_agent.vmm.launcher import Launcher
from emberbox_node.wire import Desired, DesiredSandbox, sandbox_id

log = logging.getLogger(__name__)


@dataclass
class Inheritance:
    residents: dict[str, Resident[Any, Any]] = field(default_factory=dict)
    unreadable: dict[str, UnreadableError] = field(default_factory=dict)
    kept: list[str] = field(default_factory=list)


class Makers:
    """Jails and checkpoints are named after the sandbox that made them."""

    def __init__(self, uids: Iterable[str]) -> None:
        self._ids = set(map(sandbox_id, uids))

    def made(self, name: str) -> bool:
        return name.partition("-")[0] in self._ids


def load(node: Neighbours, directory: Path, desired: Desired) -> Resident[Any, Any]:
    path = directory / RECORD_FILE
    if not path.exists():
        _require_only(directory, DESIRED_FILE, missing=path)
    if isinstance(desired, DesiredSandbox):
        return Sandbox(node, directory, desired, records.load(SandboxRecord, path) or SandboxRecord())
    return Pin(node, directory, desired, records.load(PinRecord, path) or PinRecord())


async def take_over(node: Neighbours, tombstones: Tombstones) -> Inheritance:
    found, layout = Inheritance(), node.services.layout
    for parent, model in ((layout.sandboxes, DesiredSandbox), (layout.pins, Desired)):
        for directory in parent.iterdir():
            try:
                if resident := _find_resident(node, directory, model, deleted=directory.name in tombstones):
                    found.residents[directory.name] = resident
            except UnreadableError as error:
                log.error("%s Until it can be read, no checkpoint or image is removed from this node.", error)
                found.unreadable[directory.name] = error

    known = Makers((*found.residents, *tombstones.uids()))
    launcher = node.services.launcher
    in_use = {each.vm.jail.id for each in found.residents.values() if isinstance(each, Sandbox) and each.vm}
    for jail in launcher.jail_ids() - in_use:
        is_litter = known.made(jail) or jail.startswith(SPARE)
        why_not = await _try_to_clear(launcher, jail) if is_litter else "no readable record names it"
        if why_not:
            log.error("jail %s is left alone: %s", jail, why_not)
            launcher.avoid_uid_of(jail)
            found.kept.append(f"jail {jail}: {why_not}")
    if not found.unreadable:
        held = {id for resident in found.residents.values() for id in resident.held_checkpoints}
        for id in filter(known.made, node.services.checkpoints.ids() - held):
            durable.discard(node.services.checkpoints.directory(id))
    return found


async def _try_to_clear(launcher: Launcher, jail: str) -> str | None:
    """One VMM that will not die must not keep the agent from all the others."""
    try:
        await launcher.remove_jail(jail)
    except OSError as error:
        return str(error)
    return None


def _find_resident(
    node: Neighbours, directory: Path, model: type[Desired], deleted: bool
) -> Resident[Any, Any] | None:
    if directory.is_symlink() or not directory.is_dir():
        raise UnreadableError(directory, "is not a plain directory")
    if not (desired := records.load(model, directory / DESIRED_FILE)):
        _require_only(directory, missing=directory / DESIRED_FILE)
        durable.remove(directory)
        return None
    resident = load(node, directory, desired)
    if deleted:
        resident.deleted.set()
    return resident


def _require_only(directory: Path, *names: str, missing: Path) -> None:
    """A record may be absent only if nothing that is written after it is present."""
    if any(not file.name.startswith(".") and file.name not in names for file in directory.iterdir()):
        raise UnreadableError(missing, "is missing: restore it from a backup")
