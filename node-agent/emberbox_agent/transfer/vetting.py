"""Checks a manifest from another node before anything is done with it. That node may be hostile."""

import hashlib
from collections.abc import Collection, Iterator
from pathlib import Path

from emberbox_agent.errors import CorruptError, StalledError
from emberbox_agent.settings import Settings
from emberbox_agent.store import records
from emberbox_agent.store.assembly import STATE_LIMIT
from emberbox_agent.store.blobs import Blobs
from emberbox_agent.store.checkpoint import MANIFEST, chunked_files
from emberbox_agent.store.chunks import CHUNK, ENTRY
from emberbox_agent.store.manifest import Manifest
from emberbox_agent.store.records import UnreadableError
from emberbox_api.sizes import MIB
from emberbox_api.status import Reason

_BLOB_NAMES = ("rootfs", "firecracker", "jailer", "vmlinux")


def parse(content: bytes, id: str, node: str, namespace: str, settings: Settings) -> Manifest:
    if hashlib.sha256(content).hexdigest() != id:
        raise CorruptError(f"The manifest from {node} does not match the checkpoint's id.")
    try:
        manifest = records.decode(Manifest, content, Path(MANIFEST))
    except UnreadableError as error:
        raise CorruptError(f"The manifest from {node} is damaged, or of a later release.") from error
    if fault := next(_faults(manifest, namespace, settings.images.max_size), None):
        raise CorruptError(f"The checkpoint from {node} is refused, since {fault}.")
    return manifest


def require_trusted_programs(manifest: Manifest, blobs: Blobs, trusted: Collection[str]) -> None:
    """The jailer runs as root. The guest's kernel needs no trust, since a restore never loads that file."""
    if not (runtime := manifest.runtime):
        return
    # A file has a program's name in the store only if this node has installed it, or has trusted it before.
    foreign = [each for each in (runtime.firecracker, runtime.jailer) if not blobs.path(each).exists()]
    entries = [f"{each.name}@sha256:{each.sha256}" for each in foreign]
    if untrusted := [each for each in entries if each not in trusted]:
        raise StalledError(
            Reason.UNTRUSTED_PROGRAM,
            f"Its memory needs {' and '.join(untrusted)}, which this node does not know. If you have"
            " installed that on another node, add it to the node agent's transfers.trustedPrograms.",
        )


def _faults(manifest: Manifest, namespace: str, blob_limit: int) -> Iterator[str]:
    size, memory = manifest.machine.size, manifest.memory
    if manifest.namespace != namespace:
        yield "it belongs to another namespace"
    if len({bool(each) for each in (memory, manifest.state, manifest.runtime, manifest.compatibility)}) > 1:
        yield "it has only a part of what memory needs"
    if min(size.cpu, size.memory_mib, size.disk_mib) < 1 or manifest.chunk_bytes != CHUNK:
        yield "its sizes are impossible"
    if manifest.disk.length != size.disk_mib * MIB or (memory and memory.length != size.memory_mib * MIB):
        yield "its files do not have the machine's size"
    lengths = {name: each.length for name, each in manifest.volumes.items()}
    volumes = manifest.machine.volumes
    if lengths != {each.file: each.size_mib * MIB for each in volumes} or len(lengths) != len(volumes):
        yield "its volumes are not the machine's"
    if manifest.state and not 0 < manifest.state.length <= STATE_LIMIT:
        yield f"its state has {manifest.state.length} bytes"
    for name, each in chunked_files(manifest).items():
        if each.table.length % ENTRY.size or not 0 <= each.table.length // ENTRY.size <= each.length // CHUNK:
            yield f"the table of its {name} has {each.table.length} bytes"
    for blob, name in zip(manifest.blobs, _BLOB_NAMES, strict=False):
        if blob.name != name:
            yield f"its {name} is named as a {blob.name}"
        if not 0 < blob.length <= blob_limit:
            yield f"its {name} has {blob.length} bytes, and images.maxSize allows {blob_limit}"
