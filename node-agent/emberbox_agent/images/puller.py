"""Gets a sandbox its image: one read-only EROFS filesystem for each digest, shared by all who may use it.

Each caller proves its own access by requesting the manifest. Callers that want the same digest from the same
repository then share a lock: the first pulls, and the rest find the image stored, or pull with their own
login if the first failed or was cancelled. Callers in other repositories do not wait for that download, so a
slow registry delays only those who use it.
"""

import asyncio
import hashlib
import logging
import secrets
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Protocol
from weakref import WeakValueDictionary

from emberbox_agent.errors import AgentError
from emberbox_agent.images import addresses, logins, oci, progress, rootfs
from emberbox_agent.images.budget import Budget
from emberbox_agent.images.errors import PullError, RateLimitedError
from emberbox_agent.images.manifests import ManifestClient, RegistryCache
from emberbox_agent.images.proxy import Proxy
from emberbox_agent.images.reference import Reference, host_of, is_within
from emberbox_agent.images.registries_conf import RegistriesConf
from emberbox_agent.images.registry import RegistryClient, ResolvedImage
from emberbox_agent.images.store import ImageStore
from emberbox_agent.settings import Settings
from emberbox_agent.store import durable, shared
from emberbox_agent.store.blobs import Blobs
from emberbox_agent.store.layout import Layout
from emberbox_agent.store.manifest import Image
from emberbox_api.sizes import from_bytes
from emberbox_api.status import Reason

log = logging.getLogger(__name__)


@dataclass
class _Pull:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    stage: Callable[[], str] = field(default=lambda: "asking the registry")

    def show(self, stage: str) -> None:
        self.stage = lambda: stage


class Peers(Protocol):
    """The other nodes, which may have converted a large image already."""

    def asked_for(
        self, repository: str, digest: str, is_public: bool | None, on_stage: Callable[[str], None]
    ) -> AbstractAsyncContextManager[Image | None]:
        """Yield the image if one has it. If not, others may wait until the block ends, and then ask us.

        `is_public` is None if the registry has not been asked. Then only a public image will do."""

    async def offer(self, image: Image, table: bytes) -> None: ...


class ImagePuller:
    def __init__(self, settings: Settings, layout: Layout, blobs: Blobs, gc_lock: asyncio.Lock) -> None:
        self._settings = settings
        self._scratch, self._blobs = layout.scratch, layout.blobs
        self._images = ImageStore(layout, blobs, gc_lock)
        self._cache = RegistryCache()
        self._pulls: WeakValueDictionary[tuple[str, str], _Pull] = WeakValueDictionary()
        self._builds: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def get(
        self,
        reference: str,
        docker_configs: Sequence[bytes] = (),
        on_progress: Callable[[str], None] = lambda _: None,
        peers: Peers | None = None,
    ) -> Image:
        """Return the image, pulling it if needed. Safe to cancel.

        `docker_configs` are the contents of `.dockerconfigjson` Secrets."""
        limit = self._settings.timeouts.pull
        try:
            async with asyncio.timeout(limit):
                return await self._get(
                    Reference.parse(reference),
                    docker_configs,
                    lambda stage: on_progress(f"Pulling {reference}: {stage}"),
                    peers,
                )
        except RateLimitedError as error:
            failure, wait = _pull_failed(reference, str(error)), error.until - datetime.now(UTC)
            # A retry before the limit ends sends nothing, unless a Secret has a new login.
            failure.retry_after = min(max(wait.total_seconds(), 0), self._settings.timeouts.longest_retry)
            raise failure from error
        except PullError as error:
            raise _pull_failed(reference, str(error)) from error
        except TimeoutError as error:
            raise _pull_failed(reference, f"it took more than {limit:g} s") from error

    async def _get(
        self,
        reference: Reference,
        docker_configs: Sequence[bytes],
        on_stage: Callable[[str], None],
        peers: Peers | None,
    ) -> Image:
        repository, limits = reference.repository, self._settings.images
        self._require_allowed(repository)
        if reference.digest and (image := await self._images.get_public(repository, reference.digest)):
            return image
        pull = _Pull()
        if reference.digest and peers:
            with progress.reporting(lambda: pull.stage(), on_stage):
                async with peers.asked_for(repository, reference.digest, None, pull.show) as image:
                    if image:
                        return image
        conf = await asyncio.to_thread(RegistriesConf, self._settings.registries_conf)
        candidates = await asyncio.to_thread(
            logins.matching, docker_configs, repository, conf.locations(repository)
        )
        trusted = {*conf.hosts, *limits.internal_hosts, *map(host_of, limits.allowed_registries)}
        pull = _Pull()
        with progress.reporting(lambda: pull.stage(), on_stage):
            async with (
                Proxy.serving(addresses.endpoints(trusted), limits.proxy_resolves) as proxy,
                ManifestClient.through(proxy, self._cache) as manifests,
            ):
                registry = RegistryClient(conf, proxy, manifests, self._cache)
                resolved = await registry.resolve(reference, candidates)
                pull = self._pulls.setdefault((repository, resolved.digest), pull)
                async with pull.lock:
                    image = await self._images.get_authorized(repository, resolved.digest, not resolved.login)
                    return image or await self._pull(registry, resolved, pull, peers)

    def _require_allowed(self, repository: str) -> None:
        allowed = self._settings.images.allowed_registries
        if allowed and not any(is_within(repository, prefix) for prefix in allowed):
            raise PullError(f"this node allows images only from {', '.join(allowed)}, and not {repository}")

    async def _pull(
        self, registry: RegistryClient, resolved: ResolvedImage, pull: _Pull, peers: Peers | None
    ) -> Image:
        origin = (resolved.repository, resolved.digest, not resolved.login)
        for ready in self._settings.images.preloaded:
            if await asyncio.to_thread(oci.digest_in, ready) == resolved.digest:
                pull.show("copying it from the node's own disk")
                async with self._builds.setdefault(resolved.digest, asyncio.Lock()):
                    image = await self._images.add_repository(*origin)
                    return image or await self._images.add(
                        *origin, ready / "rootfs.erofs", oci.Configuration.read(ready)
                    )
        for_platform, manifest = await registry.for_this_platform(resolved)
        size = manifest.download_bytes
        if not peers or size < self._settings.images.share_from:
            return await self._convert(registry, for_platform, size, origin, pull, None)
        async with peers.asked_for(*origin, pull.show) as image:
            return image or await self._convert(registry, for_platform, size, origin, pull, peers)

    async def _convert(
        self,
        registry: RegistryClient,
        source: ResolvedImage,
        size: int,
        origin: tuple[str, str, bool],
        pull: _Pull,
        peers: Peers | None,
    ) -> Image:
        scratch = self._scratch / f"pull-{secrets.token_hex(8)}"
        layout, erofs = scratch / "oci", scratch / "rootfs"
        scratch.mkdir(mode=0o700)
        try:
            layout.mkdir()
            budget, start = Budget(self._settings, layout), registry.proxy.received
            budget.require_size(size)
            pull.stage = lambda: _fraction(registry.proxy.received - start, size)
            await registry.download(source, layout, budget.watch)
            configuration = await asyncio.to_thread(oci.Configuration.read, layout)
            pull.show("unpacking")
            async with self._builds.setdefault(origin[1], asyncio.Lock()):
                if image := await self._images.add_repository(*origin):
                    return image
                await rootfs.build(self._settings, layout, erofs, self._blobs)
                log.info("converted %s@%s", *origin[:2])
                if not peers:
                    return await self._images.add(*origin, erofs, configuration)
                table = await asyncio.to_thread(shared.table_of, erofs)
                image = await self._images.add(
                    *origin, erofs, configuration, hashlib.sha256(table).hexdigest()
                )
                await peers.offer(image, table)
                return image
        finally:
            await asyncio.to_thread(durable.discard, scratch)


def _fraction(received: int, total: int) -> str:
    # Headers and TLS are counted too.
    return f"{from_bytes(min(received, total))} of {from_bytes(total)}"


def _pull_failed(reference: str, why: str) -> AgentError:
    return AgentError(Reason.IMAGE_PULL_FAILED, f"Cannot pull {reference}: {why}")
