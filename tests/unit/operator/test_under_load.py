"""A cluster that never comes to rest holds up neither the operator's start nor its Events."""

import asyncio
import itertools
import json
from types import SimpleNamespace

import pytest

from emberbox_api.kube import KubeError
from emberbox_operator.runtime import events, informer


def node(uid, version):
    return {"kind": "Node", "metadata": {"name": uid, "uid": uid, "resourceVersion": str(version)}}


def informer_of(list_nodes, *cached):
    async def pages(collection, **_):
        yield {"items": list_nodes() if collection.endswith("/nodes") else None}

    made = informer.Informer(SimpleNamespace(pages=pages))
    for each in cached:
        made.index.put(each)
    return made


def test_it_catches_up_although_each_list_has_an_object_that_is_gone_before_it_is_watched(monkeypatch):
    monkeypatch.setattr(informer, "_POLL_SECONDS", 0)
    numbers = itertools.count(2)
    lagging = informer_of(
        lambda: [node("lasting", version := next(numbers)), node(f"fleeting-{version}", version)],
        *(node("lasting", 1), node("deleted", 1)),
    )

    async def story():
        caught_up = asyncio.create_task(lagging.catch_up())
        assert not (await asyncio.wait([caught_up], timeout=0.1))[0]
        lagging.index.put(node("lasting", 2))
        await asyncio.wait_for(caught_up, 30)

    asyncio.run(story())
    assert lagging.index.uids("Node") == {"lasting"}


def test_it_does_not_wait_for_an_object_that_it_saw_deleted_during_the_list():
    lists = []

    def list_nodes():
        lists.append([node("leaving", 1)])
        watching.index.remove(node("leaving", 2))
        return lists[-1] if len(lists) == 1 else []

    asyncio.run((watching := informer_of(list_nodes, node("leaving", 1))).catch_up())
    assert len(lists) == 1


def test_a_cache_from_before_a_restore_of_etcd_is_never_used():
    with pytest.raises(KubeError, match="ahead of the API server"):
        asyncio.run(informer_of(lambda: [node("a", 1)], node("a", 2)).catch_up())


def test_an_object_of_any_depth_is_cached_whole():
    body = json.loads('{"a": [' * 400 + "1" + "]}" * 400)
    assert json.dumps(informer._with_shared_keys(body)) == json.dumps(body)


def test_events_give_way_together_and_not_one_by_one(monkeypatch):
    monkeypatch.setattr(events, "_LONGEST_DELAY", 0.3)

    async def story():
        sent = asyncio.Queue()
        kube = SimpleNamespace(request=lambda _method, _path, event: sent.put(event["message"]))
        recorder = events.Recorder(kube, is_busy=lambda: True)
        for number in range(1000):
            recorder.record_for_node("node", events.Event("Normal", "Running", str(number)))
        running = asyncio.create_task(recorder.run())
        async with asyncio.timeout(30):
            assert [int(await sent.get()) for _ in range(1000)] == list(range(1000))
        running.cancel()

    asyncio.run(story())


def test_a_backlog_that_is_full_of_starts_neither_drops_nor_delays_a_warning(monkeypatch):
    monkeypatch.setattr(events, "_BACKLOG_LIMIT", 2)

    async def story():
        sent = asyncio.Queue()
        kube = SimpleNamespace(request=lambda _method, _path, event: sent.put(event["message"]))
        recorder = events.Recorder(kube, is_busy=lambda: not has_warned)
        has_warned = False
        running = asyncio.create_task(recorder.run())
        for type, message in [
            *(("Normal", each) for each in ("a", "b", "c", "dropped")),
            ("Warning", "lost"),
        ]:
            recorder.record_for_node("node", events.Event(type, "Reason", message))
            # The sender takes the first, and waits with it.
            await asyncio.sleep(0.01)
        async with asyncio.timeout(20):
            assert await sent.get() == "lost"
            has_warned = True
            assert [await sent.get() for _ in range(3)] == ["a", "b", "c"]
            recorder.record_for_node("node", events.Event("Normal", "Reason", "later"))
            assert await sent.get() == "later"
        running.cancel()

    asyncio.run(story())
