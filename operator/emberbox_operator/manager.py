"""The operator's parts, put together, and which of them takes each key off the queue."""

import asyncio

import aiohttp
from prometheus_client import REGISTRY
from pydantic import ValidationError

from emberbox_api import telemetry
from emberbox_api.kube import Json, Kube, KubeError
from emberbox_api.names import Kind
from emberbox_api.schema import describe
from emberbox_node.client import AgentCallError
from emberbox_operator import metrics, objects
from emberbox_operator.agents.registry import Fleet
from emberbox_operator.controllers.node import orphans, reconciler
from emberbox_operator.controllers.sandbox.reconciler import Reconciler
from emberbox_operator.controllers.sandbox.run_policy import Warden
from emberbox_operator.controllers.sandbox.secrets import UnresolvedError
from emberbox_operator.controllers.sandboxset.reconciler import Sets
from emberbox_operator.runtime.cache import HELD, View, node_key
from emberbox_operator.runtime.errors import SupersededError
from emberbox_operator.runtime.events import Recorder
from emberbox_operator.runtime.index import Key
from emberbox_operator.runtime.queue import RetryError, WorkQueue
from emberbox_operator.runtime.writer import Writer
from emberbox_operator.scheduling.limits import Limits

_WORKERS = 32


class Controller:
    def __init__(self, kube: Kube, agents: aiohttp.ClientSession, limits: Limits) -> None:
        self._kube = kube
        self._queue: WorkQueue[Key] = WorkQueue()
        self._events = Recorder(kube, is_busy=lambda: self._queue.depth() > 0)
        self.view = View(self._queue.add)
        self.fleet = Fleet(kube, self.view, agents, self._queue.add)
        writer = Writer(kube, self.view, self._events)
        self._warden = Warden(self.view, self.fleet, limits, self._queue.add_at)
        self._reconciler = Reconciler(kube, self.view, self.fleet, writer, self._warden, self._queue.add_at)
        self._sets = Sets(self.view, writer)

    async def run(self) -> None:
        metrics.QUEUE_DEPTH.set_function(self._queue.depth)
        REGISTRY.register(metrics.Census(lambda: self.view.all_of(Kind.SANDBOX), self.fleet.reachability))
        await asyncio.gather(
            self._serve(), self._events.run(), self.fleet.addresses.follow_api_server(self._kube)
        )

    def forget(self, deleted: Json) -> None:
        self._warden.release(deleted["metadata"]["namespace"], deleted["metadata"]["uid"])

    async def _serve(self) -> None:
        await self.fleet.addresses.is_complete.wait()
        await self._queue.run(self._measured, _WORKERS)

    async def _measured(self, key: Key) -> None:
        telemetry.set_log_subject(*(node_key(key.namespace) if key.kind == HELD else key))
        with metrics.RECONCILES.time(), metrics.RECONCILE_ERRORS.count_exceptions():
            await self._work_on(key)

    async def _work_on(self, key: Key) -> None:
        self.view.forget_dependencies(key)
        try:
            if key.kind == HELD:
                link = self.fleet.link(key.namespace)
                await orphans.check(self._kube, self.view, self._events, link, key.name)
            elif key == node_key(key.name):
                if (link := self.fleet.existing_link(key.name)) and link.up:
                    await link.send_addresses()
                await reconciler.update(self._kube, self.view, self.fleet, key.name)
            elif not (body := self.view.get(key)):
                self._queue.add_at(key, None)
                self.fleet.track(key, None)
            elif key.kind == Kind.SANDBOX_SET:
                await self._sets.reconcile(body)
            else:
                await self._reconciler.reconcile(objects.parse(body))
        except SupersededError:
            pass
        except ValidationError as error:
            raise RetryError(f"cannot read it, or what it names: {describe(error)}") from error
        except (KubeError, AgentCallError, UnresolvedError) as error:
            raise RetryError(str(error)) from error
