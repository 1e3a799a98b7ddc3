"""Puts the operator together: changes become keys on one queue, and each key goes to its kind's reconciler.

Everything runs on one event loop. Reconciles of different keys interleave only where they await.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import closing

import aiohttp
from prometheus_client import REGISTRY
from pydantic import ValidationError

from emberbox_api import telemetry
from emberbox_api.kube import Json, Kube, KubeError
from emberbox_api.names import ORPHAN_KIND, Kind
from emberbox_api.schema import describe
from emberbox_api.status import Reason
from emberbox_node.client import AgentCallError
from emberbox_operator import metrics
from emberbox_operator.agents.authorities import Authorities
from emberbox_operator.agents.guards import Guards
from emberbox_operator.agents.registry import NodeRegistry
from emberbox_operator.bucket import upkeep
from emberbox_operator.bucket.catalog import Catalog
from emberbox_operator.controllers.checkpoint.reconciler import CheckpointReconciler
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.controllers.common.objects import is_settled, uid_in
from emberbox_operator.controllers.node import images, unclaimed
from emberbox_operator.controllers.node import reconciler as node
from emberbox_operator.controllers.orphan import reconciler as orphan
from emberbox_operator.controllers.sandbox.reconciler import SandboxReconciler
from emberbox_operator.controllers.sandboxset.reconciler import SandboxSetReconciler
from emberbox_operator.controllers.volume.reconciler import VolumeReconciler
from emberbox_operator.options import Options
from emberbox_operator.runtime.cache import Cache
from emberbox_operator.runtime.errors import ReconcileError, RetryError
from emberbox_operator.runtime.events import Recorder
from emberbox_operator.runtime.informer import Informer
from emberbox_operator.runtime.keys import (
    IMAGES,
    NAMESPACE,
    NODE,
    UNCLAIMED,
    Key,
    key_of_body,
    namespace_key,
    node_key,
)
from emberbox_operator.runtime.queue import WorkQueue
from emberbox_operator.runtime.secrets import BoundSecrets
from emberbox_operator.runtime.writer import Writer
from emberbox_operator.scheduling.limits import Limits
from emberbox_operator.scheduling.quota import Quotas
from emberbox_operator.scheduling.turns import Turns

_WORKERS = 32
_RECONCILERS: dict[str, Callable[[Context, Key], Awaitable[None]]] = {
    Kind.SANDBOX: SandboxReconciler.reconcile,
    Kind.CHECKPOINT: CheckpointReconciler.reconcile,
    Kind.SANDBOX_SET: SandboxSetReconciler.reconcile,
    Kind.VOLUME: VolumeReconciler.reconcile,
    NODE: node.reconcile,
    IMAGES: images.reconcile,
    UNCLAIMED: unclaimed.reconcile,
    ORPHAN_KIND: orphan.reconcile,
}


class Manager:
    def __init__(
        self, kube: Kube, informer: Informer, agents: aiohttp.ClientSession, limits: Limits, options: Options
    ) -> None:
        queue: WorkQueue[Key] = WorkQueue()
        cache = Cache(informer.index, queue.add)
        nodes = NodeRegistry(kube, cache, agents, queue)
        self._informer = informer
        self._ctx = Context(
            kube=kube,
            cache=cache,
            queue=queue,
            writer=Writer(kube, cache),
            events=Recorder(kube, is_busy=lambda: queue.depth() > 0),
            nodes=nodes,
            guards=Guards(kube, options, on_change=nodes.notify),
            secrets=BoundSecrets(kube, cache),
            authorities=Authorities(kube, options.namespace, self._root_key),
            move_turns=Turns(options.moves_per_node, queue.add),
            quotas=Quotas(cache),
            default_limits=limits,
            options=options,
            catalog=Catalog(options.bucket, cache, queue.add) if options.bucket else None,
        )

    async def run(self) -> None:
        """With the Lease held. Agents are connected to only now, so that no report predates a status."""
        ctx = self._ctx
        with closing(ctx.nodes):
            self._take_over()
            await self._informer.catch_up()
            metrics.QUEUE_DEPTH.set_function(ctx.queue.depth)
            REGISTRY.register(metrics.StateCollector(lambda: ctx.cache.all_of(Kind.SANDBOX), self._agents_up))
            await asyncio.gather(
                self._serve_queue(),
                self._keep_bucket(),
                ctx.events.run(),
                ctx.guards.follow(),
                ctx.secrets.run(),
                ctx.nodes.addresses.follow_api_server(ctx.kube),
            )

    def _take_over(self) -> None:
        """All that the informer has is reconciled once. What was left unfinished goes first."""
        ctx, self._informer.on_change = self._ctx, self._on_change
        for key in ctx.cache.index.names():
            if not (body := ctx.cache.get(key)):
                continue
            if key.kind in (Kind.SANDBOX, Kind.CHECKPOINT):
                ctx.nodes.track(key, uid_in(body))
                (ctx.queue.add_to_backlog if is_settled(body) else ctx.queue.add)(key)
            else:
                self._on_change(body, is_deleted=False)

    def _on_change(self, body: Json, is_deleted: bool) -> None:
        key = key_of_body(body)
        if key.kind == NODE:
            self._ctx.nodes.on_node_event(key.name)
        elif key.kind == NAMESPACE:
            self._ctx.cache.notify(key)
        elif key.kind == ORPHAN_KIND:
            orphan.on_change(self._ctx, body, is_deleted)
        else:
            if is_deleted:
                self._ctx.quotas.release(key.namespace, body["metadata"]["uid"])
                self._ctx.move_turns.release(key)
                self._ctx.needed_at.pop(key, None)
                self._ctx.backlog.pop(key, None)
            self._ctx.cache.enqueue_affected(body)

    async def _serve_queue(self) -> None:
        await self._ctx.nodes.addresses.is_complete.wait()
        await self._ctx.queue.run(self._reconcile, _WORKERS)

    async def _keep_bucket(self) -> None:
        ctx = self._ctx
        if not ctx.catalog:
            return await upkeep.withdraw_report(ctx.kube, ctx.options.namespace)
        metrics.BUCKET_BACKLOG.set_function(lambda: len(ctx.backlog))
        metrics.BUCKET_BACKLOG_AGE.set_function(
            lambda: time.time() - min(ctx.backlog.values(), default=time.time())
        )
        # No backup of objects brings this UID back in another cluster.
        system = ctx.cache.get(namespace_key("kube-system")) or {"metadata": {"uid": ""}}
        return await upkeep.Upkeep(
            ctx.catalog, ctx.kube, ctx.options.namespace, system["metadata"]["uid"]
        ).run()

    async def _reconcile(self, key: Key) -> None:
        """Reconcile one key. The queue tries it again if this raises."""
        telemetry.set_log_subject(*(node_key(key.namespace) if key.kind == UNCLAIMED else key))
        self._ctx.cache.unsubscribe(key)
        with metrics.RECONCILES.time(), metrics.RECONCILE_ERRORS.count_exceptions():
            try:
                await _RECONCILERS[key.kind](self._ctx, key)
            except ReconcileError as error:
                if isinstance(error, RetryError):
                    raise
            except ValidationError as error:
                raise RetryError(message=f"cannot read it, or what it names: {describe(error)}") from error
            except (KubeError, AgentCallError) as error:
                raise RetryError(message=str(error)) from error

    def _root_key(self) -> bytes | None:
        if not (catalog := self._ctx.catalog):
            return None
        if not (root := next(iter(catalog.keyring.roots.values()), None)):
            raise RetryError(Reason.BUCKET_UNAVAILABLE, "The broker's key waits for the bucket.")
        return root

    def _agents_up(self) -> dict[str, bool]:
        return {name: agent.up for name, agent in self._ctx.nodes.agents.items()}
