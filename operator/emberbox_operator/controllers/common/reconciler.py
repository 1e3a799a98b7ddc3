"""The base of the reconcilers of Emberbox's kinds."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Generic, TypeVar, cast

from emberbox_api.kube import Json
from emberbox_api.status import Status
from emberbox_operator.controllers.common import conditions
from emberbox_operator.controllers.common.context import Context
from emberbox_operator.runtime.events import Event
from emberbox_operator.runtime.keys import Key, Resource, key_of

T = TypeVar("T", bound=Resource)


class Reconciler(ABC, Generic[T]):
    """An instance is one reconcile of one object. `obj` follows the writes that it makes."""

    model: type[T]

    def __init__(self, ctx: Context, body: Json) -> None:
        self.ctx = ctx
        self.obj = cast(T, self.model.model_validate(body))
        self.key = key_of(self.obj)

    @classmethod
    async def reconcile(cls, ctx: Context, key: Key) -> None:
        if body := ctx.cache.get(key):
            await cls(ctx, body).run()
        else:
            ctx.queue.add_at(key, None)
            ctx.nodes.track(key, None)

    @abstractmethod
    async def run(self) -> None: ...

    def events(self, before: T) -> Iterable[Event]:
        """The kind's own Events for a change of status. Those of the Ready condition are added to them."""
        return ()

    async def write_status(self, status: Status) -> None:
        if status == (before := self.obj).status:
            return
        self.obj = await self.ctx.writer.set_status(before, status)
        for event in (*self.events(before), *conditions.ready_events(before, self.obj)):
            self.ctx.events.record(self.obj, event)
