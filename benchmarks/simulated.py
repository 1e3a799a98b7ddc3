"""Any number of agents behind one port. Each says at once that a sandbox runs, and has no VM.

Usage: python -m benchmarks.simulated IDENTITY PORT
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from aiohttp import web

from emberbox_node import tls
from emberbox_node.wire import NODE_HEADER, Feature

_SIZE = {"cpu": 1, "memoryMib": 512, "diskMib": 4096}
_RUNNING = {
    **dict.fromkeys(("hasContent", "settled", "hasVm"), True),
    "phase": "Running",
    "imageDigest": "sha256:" + "0" * 64,
    "size": _SIZE,
    "load": _SIZE,
    "network": {"egress": {"allowInternetAccess": True}, "ingress": {}},
}


class Node:
    def __init__(self) -> None:
        self.sandboxes: dict[str, Any] = {}
        self.watchers: set[web.WebSocketResponse] = set()

    async def report(self, **news: object) -> None:
        capacity = {name: 1000 * value for name, value in _SIZE.items()}
        for watcher in list(self.watchers):
            await watcher.send_str(json.dumps(news | {"capacity": capacity, "features": [Feature.STAMPS]}))


nodes: defaultdict[str, Node] = defaultdict(Node)


async def watch(request: web.Request) -> web.WebSocketResponse:
    node, socket = nodes[request.headers[NODE_HEADER]], web.WebSocketResponse(compress=False)
    await socket.prepare(request)
    node.watchers = {socket}
    await node.report(sandboxes=list(node.sandboxes.values()))
    async for _ in socket:
        pass
    node.watchers.discard(socket)
    return socket


async def put(request: web.Request) -> web.Response:
    node, desired = nodes[request.headers[NODE_HEADER]], await request.json()
    node.sandboxes[desired["uid"]] = desired | _RUNNING
    await node.report(sandboxes=[desired | _RUNNING])
    return web.json_response({})


async def delete(request: web.Request) -> web.Response:
    node, uid = nodes[request.headers[NODE_HEADER]], request.match_info["uid"]
    if node.sandboxes.pop(uid, None):
        await node.report(removed=[uid])
    return web.json_response({"gone": True})


if __name__ == "__main__":
    app = web.Application()
    app.add_routes(
        [
            web.get("/v1/watch", watch),
            web.put("/v1/sandboxes/{uid}", put),
            web.delete("/v1/objects/{uid}", delete),
        ]
    )
    context = tls.server_context(Path(sys.argv[1]))
    web.run_app(
        app, host="127.0.0.1", port=int(sys.argv[2]), ssl_context=context, access_log=None, shutdown_timeout=0
    )
