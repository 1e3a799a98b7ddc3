import asyncio
import itertools
import socket
from contextlib import contextmanager

from emberbox_agent.images import isolation
from emberbox_agent.images.proxy import Proxy


@contextmanager
def no_namespace(_):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        yield isolation.Namespace([], proxy, {})


async def greeting_of_a_new_proxy():
    async with Proxy.serving(set()) as proxy:
        reader, writer = await asyncio.open_connection("127.0.0.1", proxy.url.rpartition(":")[2])
        try:
            writer.write(b"\x05\x01\x00")
            return await asyncio.wait_for(reader.readexactly(2), 10)
        finally:
            writer.close()
            await writer.wait_closed()


def test_a_pull_cancelled_at_any_turn_of_the_loop_does_not_hang_the_next(monkeypatch):
    monkeypatch.setattr(isolation, "namespace", no_namespace)

    async def cancel_at_each_turn():
        served = asyncio.Event()

        async def pull():
            async with Proxy.serving(set()):
                served.set()
                await asyncio.Future()

        for turns in itertools.takewhile(lambda _: not served.is_set(), itertools.count()):
            task = asyncio.create_task(pull())
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            assert await greeting_of_a_new_proxy() == b"\x05\x00"

    asyncio.run(cancel_at_each_turn())
