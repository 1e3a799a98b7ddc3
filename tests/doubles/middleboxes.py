"""What can stand between a client and a real server. All listen on loopback, and lead only there."""

import asyncio
import json
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp
from aiohttp import web
from yarl import URL

from emberbox_api.login import log_in


@contextmanager
def running(box):
    """In a thread of its own, so that the test may block."""
    ready, stop = threading.Event(), threading.Event()

    async def live():
        server = await asyncio.get_running_loop().create_server(await box.protocol(), "127.0.0.1", 0)
        box.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        ready.set()
        await asyncio.to_thread(stop.wait)
        server.close()
        await box.close()

    thread = threading.Thread(target=lambda: asyncio.run(live()))
    thread.start()
    try:
        assert ready.wait(30)
        yield box
    finally:
        stop.set()
        thread.join()


def edited_kubeconfig(source, path, user=None, **cluster):
    content = json.loads(Path(source).read_text())
    content["clusters"][0]["cluster"] |= {name.replace("_", "-"): value for name, value in cluster.items()}
    if user is not None:
        content["users"][0]["user"] = user
    path.write_text(json.dumps(content))
    return str(path)


class ConnectProxy:
    """An HTTP proxy that takes every CONNECT to one port of loopback."""

    def __init__(self, port):
        self.requests = []
        self.refuses = False
        self._port = port

    async def protocol(self):
        return lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader(), self._serve)

    async def close(self):
        pass

    async def _serve(self, reader, writer):
        async def carry(source, target):
            with suppress(OSError, asyncio.CancelledError):
                while data := await source.read(1 << 16):
                    target.write(data)
            target.close()

        self.requests.append((await reader.readuntil(b"\r\n\r\n")).decode())
        if self.refuses:
            writer.write(b"HTTP/1.1 407 Who are you\r\nContent-Length: 0\r\n\r\n")
            writer.close()
            return
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        with suppress(asyncio.CancelledError):
            await asyncio.gather(carry(reader, to_server), carry(from_server, writer))


class Relay:
    """Passes plain HTTP on as the user of a kubeconfig, except what `intercept` has an answer for."""

    def __init__(self, kubeconfig):
        self.intercept = lambda request: None
        self._kubeconfig = str(kubeconfig)
        self._watches = set()

    async def protocol(self):
        self._loop, self._login = asyncio.get_running_loop(), await log_in(self._kubeconfig, None)
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=self._login.tls))
        return web.Server(self._serve, handler_cancellation=True)

    async def close(self):
        await self._session.close()

    def end_watches(self):
        async def end():
            for answer in self._watches:
                answer.close()

        asyncio.run_coroutine_threadsafe(end(), self._loop).result()

    async def _serve(self, request):
        if (answer := self.intercept(request)) is not None:
            return answer
        url = self._login.host + request.raw_path
        if (socket := web.WebSocketResponse()).can_prepare(request):
            await socket.prepare(request)
            await socket.close()
            return socket
        headers = {
            name: request.headers[name] for name in ("Content-Type", "Accept") if name in request.headers
        }
        async with self._session.request(
            request.method, url, headers=headers, data=await request.read() or None
        ) as answer:
            response = web.StreamResponse(status=answer.status, headers={"Content-Type": answer.content_type})
            with suppress(aiohttp.ClientError, ConnectionError):
                if "watch" in request.query:
                    # It may have been on its way as the others were ended.
                    if (late := self.intercept(request)) is not None:
                        return late
                    self._watches.add(answer)
                await response.prepare(request)
                async for piece in answer.content.iter_any():
                    await response.write(piece)
            return response


class Unsteady:
    """Stands before an HTTP server on loopback. It answers 503 while `busy`, and counts that down."""

    def __init__(self, port):
        self.busy = 0
        self._port = port

    async def protocol(self):
        self._session = aiohttp.ClientSession(auto_decompress=False)
        return web.Server(self._serve)

    async def close(self):
        await self._session.close()

    async def _serve(self, request):
        body = await request.content.read()
        if self.busy:
            self.busy -= 1
            return web.Response(status=503, text="<Error><Code>SlowDown</Code></Error>")
        url = URL(f"http://127.0.0.1:{self._port}{request.raw_path}", encoded=True)
        async with self._session.request(
            request.method, url, headers=request.headers, data=body or None
        ) as answer:
            headers = {name: value for name, value in answer.headers.items() if name != "Transfer-Encoding"}
            return web.Response(status=answer.status, headers=headers, body=await answer.read() or None)
