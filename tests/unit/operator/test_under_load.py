"""A cluster that never comes to rest holds up neither the operator's start nor its Events."""

import asyncio
import itertools
from types import SimpleNamespace

from emberbox_operator.runtime import events, informer
from emberbox_operator.runtime.index import Index


def test_it_starts_although_each_list_has_an_object_that_is_gone_before_it_is_watched(monkeypatch):
    monkeypatch.setattr(informer, "_POLL_SECONDS", 0)
    index, numbers = Index(), itertools.count()
    lasting = {"kind": "Node", "metadata": {"name": "lasting", "uid": "lasting"}}

    async def pages(*_, **__):
        yield {"items": [lasting, {"metadata": {"uid": f"fleeting-{next(numbers)}"}}]}

    async def story():
        filled = asyncio.create_task(informer.wait_for_sync(SimpleNamespace(pages=pages), index))
        assert not (await asyncio.wait([filled], timeout=0.1))[0]
        index.put(lasting)
        await asyncio.wait_for(filled, 30)

    asyncio.run(story())


def test_events_give_way_together_and_not_one_by_one(monkeypatch):
    monkeypatch.setattr(events, "_LONGEST_DELAY", 0.3)

    async def story():
        sent = asyncio.Queue()
        kube = SimpleNamespace(request=lambda _method, _path, event: sent.put(event["message"]))
        recorder = events.Recorder(kube, is_busy=lambda: True)
        for number in range(1000):
            recorder.record_for_node("node", events.Event("Warning", "Orphaned", str(number)))
        running = asyncio.create_task(recorder.run())
        async with asyncio.timeout(30):
            assert [int(await sent.get()) for _ in range(1000)] == list(range(1000))
        running.cancel()

    asyncio.run(story())
