"""Making a checkpoint from what a VMM wrote, at a cost that follows what changed.

The VMM can still write to its own files, so everything is first copied to files that only root can change,
and hashed from there.
"""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from emberbox_agent.errors import AgentError, CorruptError
from emberbox_agent.store import chunks, durable, extents, records, usage
from emberbox_agent.store.blobs import Artifact
from emberbox_agent.store.checkpoint import DISK, MANIFEST, MEMORY, STATE, Checkpoint, table_name
from emberbox_agent.store.chunks import LocalFile
from emberbox_agent.store.manifest import CheckpointRef, ChunkedArtifact, Manifest, Provenance
from emberbox_api.sizes import MIB
from emberbox_api.status import Reason
from emberbox_api.stored import Digests, StoredCheckpoint

STATE_LIMIT = 16 * MIB
_SMALLEST_HOLE = MIB
"""Smaller ones would only fragment the file."""


@dataclass(frozen=True)
class Base:
    """The verified memory, disk or volume of an earlier checkpoint."""

    path: Path
    table: chunks.Table

    @classmethod
    def of(cls, checkpoint: Checkpoint, name: str) -> Self:
        return cls(checkpoint.verified_path(name), checkpoint.table(name))


@dataclass(frozen=True)
class Snapshot:
    """Descriptors of the two files that the VMM wrote."""

    state: int
    memory: int
    is_diff: bool


def stage_drives(staged: Path, drives: Mapping[str, Path]) -> None:
    """Clone the disk and any volumes. Only this needs the guest frozen, so `assemble` flushes them."""
    staged.mkdir(mode=0o700)
    for name, path in drives.items():
        with durable.opened(path) as source, durable.opened(staged / name, os.O_RDWR | os.O_CREAT) as target:
            extents.clone(source, target)


def assemble(
    staged: Path, snapshot: Snapshot | None, bases: Mapping[str, Base], provenance: Provenance
) -> CheckpointRef:
    """Complete the staged directory and flush its files. A Diff is relative to the memory's base."""
    machine, with_memory = provenance.machine, dict[str, Any]()
    if snapshot:
        with_memory = {
            "snapshot_type": "Diff" if snapshot.is_diff else "Full",
            "state": _copy_state(snapshot.state, staged / STATE),
            "memory": _merge_memory(
                snapshot, bases.get(MEMORY), staged / MEMORY, machine.size.memory_mib * MIB
            ),
        }
    manifest = Manifest(
        **dict(provenance),
        **with_memory,
        chunk_bytes=chunks.CHUNK,
        disk=_hash_drive(bases.get(DISK), staged / DISK),
        volumes={
            each.file: _hash_drive(bases.get(each.file), staged / each.file) for each in machine.volumes
        },
    )
    return reference(staged, manifest, _write(staged / MANIFEST, records.encode(manifest)))


def reference(directory: Path, manifest: Manifest, written: Artifact) -> CheckpointRef:
    summary = StoredCheckpoint(
        id=written.sha256,
        bytes=usage.allocated(directory),
        digests=Digests(
            state=f"sha256:{manifest.state.sha256}" if manifest.state else None,
            memory=f"sha256:{manifest.memory.table.sha256}" if manifest.memory else None,
            disk=f"sha256:{manifest.disk.table.sha256}",
        ),
        compatibility=manifest.compatibility,
    )
    machine = manifest.machine
    return CheckpointRef(
        summary=summary, manifest=written, size=machine.size, attached=machine.attached or None
    )


def _copy_state(source: int, path: Path) -> Artifact:
    content = os.pread(source, STATE_LIMIT + 1, 0)
    if not 0 < len(content) <= STATE_LIMIT:
        raise AgentError(Reason.CAPTURE_FAILED, f"Firecracker wrote a state file of {len(content)} bytes")
    return _write(path, content)


def _merge_memory(snapshot: Snapshot, base: Base | None, path: Path, length: int) -> ChunkedArtifact:
    if (written := os.fstat(snapshot.memory).st_size) != length:
        raise AgentError(Reason.CAPTURE_FAILED, f"Firecracker wrote {written} bytes of memory, not {length}")
    find_changes = extents.data_ranges if snapshot.is_diff else chunks.nonzero_ranges
    changes = list(find_changes(snapshot.memory, length))
    touched = chunks.touched_by(changes)
    with durable.created(path, durable.READ_ONLY) as target:
        if base:
            with durable.opened(base.path) as old:
                # A new digest over a damaged chunk would hide the damage.
                offset = chunks.first_wrong(base.table, LocalFile(old), touched - chunks.covered_by(changes))
                if offset is not None:
                    raise CorruptError(f"{base.path} does not match its digest in the chunk at byte {offset}")
                extents.clone(old, target)
        os.ftruncate(target, length)
        extents.copy_ranges(snapshot.memory, target, changes)
        table = chunks.rehashed(base.table if base else {}, LocalFile(target), touched)
        # What the guest has freed comes as zeros.
        zeros = chunks.ranges_of(touched - table.keys())
        extents.punch(target, (each for each in zeros if each[1] - each[0] >= _SMALLEST_HOLE))
        return _write_table(table, path, length)


def _hash_drive(base: Base | None, path: Path) -> ChunkedArtifact:
    with durable.opened(path) as new:
        os.fchmod(new, durable.READ_ONLY)
        os.fsync(new)
        if base and base.path.stat().st_size == os.fstat(new).st_size:
            with durable.opened(base.path) as old:
                table, changed = base.table, chunks.touched_by(extents.changed_ranges(old, new))
        else:
            table, changed = {}, chunks.allocated(new)
        return _write_table(chunks.rehashed(table, LocalFile(new), changed), path, os.fstat(new).st_size)


def _write_table(table: chunks.Table, artifact: Path, length: int) -> ChunkedArtifact:
    path = artifact.with_name(table_name(artifact.name))
    return ChunkedArtifact(length=length, table=_write(path, chunks.encode(table)))


def _write(path: Path, content: bytes) -> Artifact:
    durable.write_new(path, content, durable.READ_ONLY)
    return Artifact(length=len(content), sha256=hashlib.sha256(content).hexdigest())
