"""With this directory on its PYTHONPATH, an operator dies right after its first write or order."""

import os

from emberbox_api.kube import Kube
from emberbox_node.bucket.client import Bucket
from emberbox_node.client import AgentClient

request, put = Kube.request, Bucket.put


def die(*request):
    print("dying after", *request, flush=True)
    os._exit(9)


async def request_then_die(kube, method, *arguments):
    answer = await request(kube, method, *arguments)
    if method == "PATCH" and "/configmaps/" not in arguments[0]:
        die(method, arguments)
    return answer


def put_then_die(bucket, path, content):
    put(bucket, path, content)
    if "/heads/" in path:
        die("put", path)


def then_die(call):
    async def dying(*arguments):
        await call(*arguments)
        die(call.__name__, arguments[1:])

    return dying


Kube.request, Bucket.put = request_then_die, put_then_die
for name in ("put", "put_ticket", "evict"):
    setattr(AgentClient, name, then_die(getattr(AgentClient, name)))
