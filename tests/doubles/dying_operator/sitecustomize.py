"""With this directory on its PYTHONPATH, an operator dies right after its first write or order."""

import os

from emberbox_api.kube import Kube
from emberbox_node.bucket.client import Bucket
from emberbox_node.client import AgentClient

request, put = Kube.request, Bucket.put


async def request_then_die(kube, method, *arguments):
    answer = await request(kube, method, *arguments)
    return os._exit(9) if method == "PATCH" and "/configmaps/" not in arguments[0] else answer


def put_then_die(bucket, path, content):
    put(bucket, path, content)
    if "/heads/" in path:
        os._exit(9)


def then_die(call):
    async def dying(*arguments):
        await call(*arguments)
        os._exit(9)

    return dying


Kube.request, Bucket.put = request_then_die, put_then_die
for name in ("put", "put_ticket", "evict"):
    setattr(AgentClient, name, then_die(getattr(AgentClient, name)))
