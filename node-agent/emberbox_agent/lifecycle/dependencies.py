"""The parts of a node that workers use."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from emberbox_agent.images.puller import ImagePuller
from emberbox_agent.network.uplink import Network
from emberbox_agent.settings import Settings
from emberbox_agent.store import extents, records, volume
from emberbox_agent.store.manifest import Runtime
from emberbox_agent.store.store import Store
from emberbox_agent.vmm import host, runtime
from emberbox_agent.vmm.host import Host
from emberbox_agent.vmm.launcher import Launcher
from emberbox_node.wire import ClusterAddresses

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dependencies:
    settings: Settings
    host: Host
    store: Store
    images: ImagePuller
    network: Network
    launcher: Launcher
    runtime: Runtime
    """What a cold boot uses. A restore uses its checkpoint's."""
    initramfs: Path
    diff_snapshots: bool

    @classmethod
    async def open(cls, settings: Settings) -> Self:
        host.require_virtualisation()
        volume.lock(settings.data)
        store = Store(await volume.mount_store(settings.data, settings.pool_gib))
        layout = store.layout
        initramfs = layout.scratch / "initramfs"
        runtime.write_initramfs(settings, initramfs)
        if not (exact_holes := extents.has_exact_holes(layout.scratch)):
            log.warning("%s does not keep holes by page: every capture writes all memory", layout.root)
        network = Network(settings)
        if cluster := records.load(ClusterAddresses, layout.cluster_addresses):
            network.cluster = cluster.ranges
        network.install()
        return cls(
            settings=settings,
            host=Host.read(settings.machine_id),
            store=store,
            images=ImagePuller(settings, layout, store.blobs, store.gc_lock),
            network=network,
            launcher=Launcher(settings, store, network),
            runtime=await runtime.install(settings, store.blobs),
            initramfs=initramfs,
            diff_snapshots=exact_holes and not settings.full_snapshots,
        )
