"""A server can be cancelled at any turn of the loop while it starts."""

import asyncio
import itertools
import socket
from contextlib import asynccontextmanager, contextmanager

from emberbox.forwarding import AsyncForwarding
from emberbox_agent.images import isolation
from emberbox_agent.images.proxy import Proxy
from emberbox_local.ports import Ports, is_listening


async def cancellations(serving):
    """Yield after each, until one comes when the server has started."""
    started = asyncio.Event()

    async def serve():
        async with serving():
            started.set()
            await asyncio.Future()

    for turns in itertools.takewhile(lambda _: not started.is_set(), itertools.count()):
        task = asyncio.create_task(serve())
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        yield


def test_a_cancelled_pull_does_not_hang_the_next(monkeypatch):
    @contextmanager
    def no_namespace(_):
        with socket.create_server(("127.0.0.1", 0)) as proxy:
            yield isolation.Namespace([], proxy, {})

    async def check():
        async for _ in cancellations(lambda: Proxy.serving(set())):
            async with Proxy.serving(set()) as proxy:
                reader, writer = await asyncio.open_connection("127.0.0.1", proxy.url.rpartition(":")[2])
                writer.write(b"\x05\x01\x00")
                assert await asyncio.wait_for(reader.readexactly(2), 10) == b"\x05\x00"
                writer.close()
                await writer.wait_closed()

    monkeypatch.setattr(isolation, "namespace", no_namespace)
    asyncio.run(check())


def test_a_cancelled_forward_gives_up_its_port(tmp_path):
    port = Ports(tmp_path / "ports").claim("forward")

    @asynccontextmanager
    async def forwarding():
        async with await AsyncForwarding(None, print)._listen("127.0.0.1", port):
            yield

    async def check():
        async for _ in cancellations(forwarding):
            assert not is_listening(port)

    asyncio.run(check())
