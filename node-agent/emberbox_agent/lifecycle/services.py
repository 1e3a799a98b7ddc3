"""The parts of a node that sandboxes and pins work with."""

import asyncio
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from emberbox_agent.images.puller import ImagePuller
from emberbox_agent.network.uplink import Network
from emberbox_agent.settings import Settings
from emberbox_agent.store import extents, records, volume
from emberbox_agent.store.blobs import Blobs
from emberbox_agent.store.checkpoints import Checkpoint, Checkpoints
from emberbox_agent.store.layout import Layout
from emberbox_agent.store.manifest import Runtime
from emberbox_agent.store.verified import VerifiedFiles
from emberbox_agent.vmm import host, runtime
from emberbox_agent.vmm.host import Host
from emberbox_agent.vmm.launcher import Launcher
from emberbox_node.wire import ClusterAddresses

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Services:
    settings: Settings
    host: Host
    layout: Layout
    verified: VerifiedFiles
    gc_lock: asyncio.Lock
    """Held to add or take up an image, and to collect."""
    blobs: Blobs
    checkpoints: Checkpoints
    images: ImagePuller
    network: Network
    launcher: Launcher
    runtime: Runtime
    initramfs: Path
    diff_snapshots: bool

    @classmethod
    async def open(cls, settings: Settings) -> Self:
        host.require_virtualisation()
        volume.lock(settings.data)
        layout = Layout(await volume.mount_store(settings.data, settings.pool_gib))
        layout.create()
        verified, gc_lock = VerifiedFiles(), asyncio.Lock()
        blobs = Blobs(layout, verified)
        initramfs = layout.scratch / "initramfs"
        runtime.write_initramfs(settings, initramfs)
        if not (exact_holes := extents.has_exact_holes(layout.scratch)):
            log.warning("%s does not keep holes by page: every capture writes all memory", layout.root)
        network = Network(settings)
        network.cluster = (
            records.load(ClusterAddresses, layout.cluster_addresses) or ClusterAddresses()
        ).ranges
        network.install()
        return cls(
            settings=settings,
            host=Host.read(settings.machine_id),
            layout=layout,
            verified=verified,
            gc_lock=gc_lock,
            blobs=blobs,
            checkpoints=Checkpoints(layout, verified),
            images=ImagePuller(settings, layout, blobs, gc_lock),
            network=network,
            launcher=Launcher(settings, layout, blobs, verified, network),
            runtime=await runtime.install(settings, blobs),
            initramfs=initramfs,
            diff_snapshots=exact_holes and not settings.full_snapshots,
        )

    def verify(self, checkpoint: Checkpoint) -> None:
        """With all its files, and all that it holds in the store."""
        for name in (*checkpoint.whole_files, *checkpoint.chunked_files):
            checkpoint.verified(name)
        for blob in checkpoint.manifest.blobs:
            self.blobs.verified_path(blob)
