"""The parts of a node that workers use."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from emberbox_agent.builds.cache import BuildCache
from emberbox_agent.builds.log import BuildLogs
from emberbox_agent.errors import AgentError
from emberbox_agent.images.puller import ImagePuller
from emberbox_agent.network.uplink import Network
from emberbox_agent.settings import Settings
from emberbox_agent.sharing.exchange import ImageExchange
from emberbox_agent.sharing.lenders import Lenders
from emberbox_agent.sharing.offers import Offers
from emberbox_agent.store import extents, records, volume
from emberbox_agent.store.manifest import Runtime
from emberbox_agent.store.store import Store
from emberbox_agent.transfer.blob_uploads import BlobUploads
from emberbox_agent.transfer.bucket_index import Area
from emberbox_agent.transfer.grants import Grants
from emberbox_agent.vmm import host, runtime
from emberbox_agent.vmm.host import Host
from emberbox_agent.vmm.launcher import Launcher
from emberbox_agent.vmm.warm import WarmGuests
from emberbox_api.status import Reason
from emberbox_node.bucket.client import Bucket
from emberbox_node.wire import ClusterAddresses

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dependencies:
    settings: Settings
    host: Host
    store: Store
    images: ImagePuller
    exchange: ImageExchange
    offers: Offers
    blob_uploads: BlobUploads
    builds: BuildCache
    build_logs: BuildLogs
    network: Network
    launcher: Launcher
    warm: WarmGuests
    runtime: Runtime
    """What a cold boot uses. A restore uses its checkpoint's."""
    initramfs: Path
    diff_snapshots: bool
    grants: Grants
    imports: asyncio.Semaphore
    urgent_imports: asyncio.Semaphore
    """For those that a paused guest is waiting for, so that they never queue behind the others."""
    bucket: Bucket | None
    area: Callable[[str, bytes], Area]
    """A namespace's part of the bucket, given its key."""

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
        grants = Grants(store.blobs, settings.transfers.ticket_lifetime)
        bucket = Bucket(settings.bucket) if settings.bucket else None
        area, blob_uploads = partial(_area, bucket, layout.scratch), BlobUploads(store.blobs)
        exchange = ImageExchange(settings, store, grants, Lenders(settings, area))
        return cls(
            settings=settings,
            host=Host.read(settings),
            store=store,
            images=ImagePuller(settings, layout, store.blobs, store.gc_lock),
            exchange=exchange,
            offers=Offers(exchange, blob_uploads),
            blob_uploads=blob_uploads,
            builds=(builds := BuildCache(settings, store)),
            build_logs=BuildLogs(builds),
            network=network,
            launcher=(launcher := Launcher(settings, store, network)),
            warm=WarmGuests(launcher, store.verified),
            runtime=await runtime.install(settings, store.blobs),
            initramfs=initramfs,
            diff_snapshots=exact_holes and not settings.full_snapshots,
            grants=grants,
            imports=asyncio.Semaphore(settings.transfers.at_once),
            urgent_imports=asyncio.Semaphore(settings.transfers.at_once),
            bucket=bucket,
            area=area,
        )


def _area(bucket: Bucket | None, scratch: Path, namespace: str, key: bytes) -> Area:
    if not bucket:
        raise AgentError(Reason.BUCKET_UNAVAILABLE, "Its node agent has no bucket in its settings.")
    return Area(bucket, namespace, key, scratch)
