"""Taking over the store and the VMs that an earlier agent left.

A jail or checkpoint with no owner is removed only if a record or a tombstone proves that it is garbage. Any
other is reported, and neither used nor removed.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from emberbox_agent.lifecycle.checkpoint import CheckpointRecord, CheckpointWorker
from emberbox_agent.lifecycle.sandbox.record import SandboxRecord
from emberbox_agent.lifecycle.sandbox.worker import SandboxWorker
from emberbox_agent.lifecycle.worker import DESIRED_FILE, RECORD_FILE, AnyWorker, NodeContext, R
from emberbox_agent.store import durable, records
from emberbox_agent.store.checkpoints import Checkpoints
from emberbox_agent.store.records import UnreadableError
from emberbox_agent.store.tombstones import Tombstones
from emberbox_agent.vmm.jail import SPARE
from emberbox_agent.vmm.launcher import Launcher
from emberbox_node.wire import Desired, DesiredSandbox, sandbox_id

log = logging.getLogger(__name__)


@dataclass
class Recovered:
    workers: dict[str, AnyWorker] = field(default_factory=dict)
    unreadable: dict[str, UnreadableError] = field(default_factory=dict)
    kept_jails: list[str] = field(default_factory=list)


async def recover(node: NodeContext, tombstones: Tombstones) -> Recovered:
    found, store, launcher = Recovered(), node.deps.store, node.deps.launcher
    for parent, model in ((store.layout.sandboxes, DesiredSandbox), (store.layout.pins, Desired)):
        for directory in parent.iterdir():
            try:
                if desired := _load_desired(directory, model):
                    worker = found.workers[directory.name] = load_worker(node, directory, desired)
                    if tombstones.refuses(directory.name, desired.epoch):
                        worker.deleted.set()
                    if node.deps.bucket and isinstance(worker, SandboxWorker):
                        worker.is_fenced = not (worker.vm and worker.vm.alive)
            except UnreadableError as error:
                log.error(
                    "%s Until it can be read, no checkpoint or image that it may need is removed.", error
                )
                found.unreadable[directory.name] = error
    if found.unreadable:
        store.checkpoints.protect_all()

    known_uids = {*found.workers, *tombstones.uids()}
    known_ids = set(map(sandbox_id, known_uids))
    in_use = {
        each.vm.jail.id for each in found.workers.values() if isinstance(each, SandboxWorker) and each.vm
    }
    for jail in launcher.jail_ids() - in_use:
        is_garbage = jail.startswith(SPARE) or jail.partition("-")[0] in known_ids
        if why_kept := await _try_to_remove(launcher, jail) if is_garbage else "no readable record names it":
            log.error("jail %s is left alone: %s", jail, why_kept)
            launcher.avoid_uid_of(jail)
            found.kept_jails.append(f"jail {jail}: {why_kept}")
    for id in store.checkpoints.unheld():
        if store.checkpoints.is_garbage(id, known_uids):
            # If this fails, the collector tries again.
            with suppress(OSError):
                store.checkpoints.remove(id)
    return found


def load_worker(node: NodeContext, directory: Path, desired: Desired) -> AnyWorker:
    checkpoints = node.deps.store.checkpoints
    if isinstance(desired, DesiredSandbox):
        return SandboxWorker(node, directory, desired, _load_record(directory, SandboxRecord, checkpoints))
    return CheckpointWorker(node, directory, desired, _load_record(directory, CheckpointRecord, checkpoints))


def _load_desired(directory: Path, model: type[Desired]) -> Desired | None:
    if directory.is_symlink() or not directory.is_dir():
        raise UnreadableError(directory, "is not a plain directory")
    if not (desired := records.load(model, directory / DESIRED_FILE)):
        _require_only(directory, missing=directory / DESIRED_FILE)
        durable.remove(directory)
    return desired


def _load_record(directory: Path, model: type[R], checkpoints: Checkpoints) -> R:
    path = directory / RECORD_FILE
    if not (record := records.load(model, path)):
        _require_only(directory, DESIRED_FILE, missing=path)
        return model()
    if record.checkpoint and (migrated := checkpoints.migrate(record.checkpoint)) != record.checkpoint:
        record = record.model_copy(update={"checkpoint": migrated})
        # A full disk must not stop the agent. The next start migrates the record again.
        with suppress(OSError):
            records.save(record, path)
    return record


def _require_only(directory: Path, *names: str, missing: Path) -> None:
    """A file may be missing only if nothing that is written after it is present."""
    if any(not file.name.startswith(".") and file.name not in names for file in directory.iterdir()):
        raise UnreadableError(missing, "is missing: restore it from a backup")


async def _try_to_remove(launcher: Launcher, jail: str) -> str | None:
    """Return why it failed. One VMM that will not die must not keep the agent from all the others."""
    try:
        await launcher.remove_jail(jail)
    except OSError as error:
        return str(error)
    return None
